"""`epd-proxy worker --engine sglang`, started with the plain server's own flags and environment."""

import asyncio
import base64
import io
import os
import signal
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import epd_proxy
from tests.interop.parts import b64, image, picture
from tests.interop.rig import ask, listener, only, setting, user
from tests.interop.sglang.servers import GREEDY, SHOWN, close, generate, post, sglang_proxy, url

pytestmark = [only("sglang"), pytest.mark.timeout(400)]
START, PAD, END = 259, 261, 260  # The tiny model's tokens round a picture.
BEFORE, AFTER = [50, 68, 68], [30, 13]  # "See" and "?."
EMBEDDING = {"format": "precomputed_embedding", "pixel_values": None, "pad_value": None}
ROWS, COLUMNS = 2, 4  # Of the picture, in tokens.


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    plain, folder = listener(url("mono")), tmp_path_factory.mktemp("worker")
    python, *flags = plain.cmdline()
    flags = flags[flags.index("--device") :]
    command = [
        python,
        "-m",
        "epd_proxy",
        "worker",
        "--engine",
        "sglang",
        "--served-model-name",
        "m",
    ]
    environment = plain.environ() | {
        "PYTHONPATH": str(Path(epd_proxy.__file__).parents[1]),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
    }
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*command, "--model", setting("EPD_MODEL_DIR"), "--", *flags],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            ready = next((line for line in process.stdout if line.startswith("Serving at")), None)
            assert ready, (folder / "log").read_text()[-3000:]
            yield ready.split()[-1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
async def proxy(worker):
    async with sglang_proxy({"decode": [worker]}) as api:
        yield api


def saved(tensor):
    import torch

    torch.save(tensor.contiguous().clone(), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def prepared():
    """A new picture as a plain request, and all that a caller can work out about it."""
    from transformers import Qwen2VLImageProcessorPil

    data = picture((32 * COLUMNS, 32 * ROWS))
    processor = Qwen2VLImageProcessorPil.from_pretrained(setting("EPD_MODEL_DIR"))
    made = processor(Image.open(io.BytesIO(data)), return_tensors="pt")
    first, count = len(BEFORE) + 1, ROWS * COLUMNS
    ids = [*BEFORE, START, *[PAD] * count, END, *AFTER]
    grid = [(0, row, column) for row in range(ROWS) for column in range(COLUMNS)]
    rest = range(first + COLUMNS, first + COLUMNS + 1 + len(AFTER))
    positions = [[*range(first), *(first + at[axis] for at in grid), *rest] for axis in range(3)]
    entry = {
        "format": "processor_output",
        "modality": "image",
        "pixel_values": saved(made["pixel_values"]),
        "image_grid_thw": made["image_grid_thw"].tolist(),
        "hash": int.from_bytes(os.urandom(8)),
        "pad_value": 1_000_001,
        "offsets": [[first, first + count - 1]],
        "mrope_positions": positions,
        "mrope_position_delta": rest.stop - len(ids),
    }
    raw = {"text": f"See{SHOWN}?.", "image_data": f"data:image/png;base64,{b64(data)}"}
    return raw, ids, entry, made


def asked(ids, entry, **changes):
    return {"input_ids": ids, "image_data": [entry | changes]}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_processors_output_gives_the_plain_answer(proxy, stream):
    raw, ids, entry, _ = prepared()
    ours = await generate(proxy.proxy.url, asked(ids, entry) | {"stream": stream})
    assert ours == close(await generate(url("mono"), raw))


def as_embedding(entry, made):
    import torch
    from transformers import AutoModel

    tower = AutoModel.from_pretrained(setting("EPD_MODEL_DIR"), dtype=torch.float32).visual
    with torch.no_grad():
        seen = tower(made["pixel_values"], grid_thw=made["image_grid_thw"])
    feature = saved(torch.cat([seen.pooler_output, *seen.deepstack_features], dim=1))
    return entry | {**EMBEDDING, "feature": feature}


async def test_embeddings_give_the_plain_answer_among_other_requests(proxy, worker):
    cases, bodies = [prepared() for _ in range(4)], []
    for raw, ids, entry, made in cases:
        bodies += [asked(ids, as_embedding(entry, made)), asked(ids, entry), raw]
    # While the engine is busy with this long prompt, the others gather for one batch.
    busy = generate(worker, {"input_ids": [*os.urandom(900)]})
    _, *answers = await asyncio.gather(busy, *(generate(proxy.proxy.url, body) for body in bodies))
    right = [close(await generate(url("mono"), raw)) for raw, *_ in cases]
    assert answers == [each for each in right for _ in range(3)]


async def test_two_pictures_share_one_entry(proxy):
    import torch

    (first, ids, entry, made), (second, _, _, more) = prepared(), prepared()
    both = {
        "format": "processor_output",
        "pixel_values": saved(torch.cat([made["pixel_values"], more["pixel_values"]])),
        "image_grid_thw": entry["image_grid_thw"] * 2,
    }
    raw = {"text": first["text"] * 2, "image_data": [first["image_data"], second["image_data"]]}
    ours = await generate(proxy.proxy.url, asked(ids * 2, both))
    assert ours == close(await generate(url("mono"), raw))


async def test_the_callers_positions_and_offsets_are_used(proxy):
    """Each value is first left out, which changes nothing, and then made wrong."""
    _, ids, entry, _ = prepared()

    def answer(**changes):
        # The prefix cache must not answer for the engine.
        body = asked(ids, entry, **changes) | {"cache_salt": os.urandom(8).hex()}
        return generate(proxy.proxy.url, body)

    right, [[first, last]] = close(await answer()), entry["offsets"]
    assert await answer(offsets=None, mrope_positions=None, mrope_position_delta=None) == right
    assert await answer(mrope_positions=[list(range(len(ids)))] * 3) != right
    assert await answer(mrope_position_delta=40) != right
    assert await answer(offsets=[[first - 1, last - 1]]) != right


async def test_the_hash_keys_the_cache_beside_the_content(proxy):
    """SGLang 1.0.1 hashes the tensor as well, and derives the pad value from both."""
    _, ids, entry, _ = prepared()

    async def is_cached(**changes):
        reply = await post(proxy.proxy.url, "/generate", asked(ids, entry, **changes) | GREEDY)
        return reply.json["meta_info"]["cached_tokens"] == len(ids) - 1

    assert [await is_cached(), await is_cached()] == [False, True]
    assert not await is_cached(hash=entry["hash"] ^ 1)
    assert not await is_cached(pixel_values=prepared()[2]["pixel_values"])
    assert await is_cached(pad_value=1_000_002)


async def test_input_that_does_not_fit_is_a_400_and_the_engine_lives(proxy, plain):
    import torch

    _, ids, entry, made = prepared()
    pixels = made["pixel_values"]
    for changes in [
        {"pixel_values": "AAAA"},
        {"pixel_values": None},
        {"pixel_values": saved(pixels[:-4])},
        {"pixel_values": saved(pixels[:, :-1])},
        {"pixel_values": saved(pixels.flatten())},
        {"image_grid_thw": None},
        {"image_grid_thw": [[1, 8, 8]]},
        {"image_grid_thw": [[1, 1, 32]]},
        {"image_grid_thw": [[-1, -4, 8]]},
        {"offsets": [[4, 5]]},
        {"mrope_position_delta": 10**9},
        {"mrope_positions": [[10**9] * len(ids)] * 3},
        {"padded_input_ids": ids},
        EMBEDDING,
        EMBEDDING | {"feature": saved(torch.full((8, 256), torch.nan))},
        *(EMBEDDING | {"feature": saved(torch.zeros(shape))} for shape in ((8, 7), (3, 256), (8,))),
    ]:
        reply = await post(proxy.proxy.url, "/generate", asked(ids, entry, **changes) | GREEDY)
        assert reply.status == 400, (str(changes)[:200], reply.raw)
    # These are odd but sound, so they may be answered.
    for changes in [
        *({"pixel_values": saved(pixels.to(kind))} for kind in (torch.float64, torch.bfloat16)),
        EMBEDDING | {"feature": saved(torch.zeros(8, 256, dtype=torch.float16))},
        {"pad_value": -(2**70)},
        {"mrope_position_delta": 1000},
        {"mrope_position_delta": -len(ids)},
    ]:
        reply = await post(proxy.proxy.url, "/generate", asked(ids, entry, **changes) | GREEDY)
        assert reply.status < 500, (str(changes)[:200], reply.raw)
    assert await ask(proxy, messages := user(image())) == await ask(plain, messages)
