"""Through the proxy, the two workers answer as the whole model does."""

import asyncio
import json
import shutil

import pytest
from PIL import Image

from epd_proxy.workers.checkpoint import Checkpoint
from tests.interop.breaks import assert_resumed
from tests.support import CHAT, chat
from tests.workers import tiny
from tests.workers.rig import SMOLVLM, Whole, answer, fleet, greedy, noise, pair, part, thorough

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COLOUR = "What colour is this picture? Answer in one word."
RED, BLUE = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (64, 96), "blue")


@pytest.fixture(scope="module")
def whole(qwen):
    return Whole(qwen)


@pytest.mark.parametrize("metadata_format", ["json", "base64", "raw"])
@pytest.mark.parametrize("seeds", [[], [1], [1, 2], [2, 1, 2]], ids=str)
async def test_qwen_equals_generate(workers, whole, seeds, metadata_format):
    pictures = [noise(seed, (84 * seed, 140)) for seed in seeds]
    expected = whole.generate(pictures)
    async with fleet(workers, metadata_format) as client:
        for fields in ({}, STREAM):
            assert answer(await client.post(greedy(*map(part, pictures), **fields))) == expected


async def test_requests_that_take_turns_do_not_mix(workers, whole):
    pictures = [noise(seed, (28 * seed, 112)) for seed in range(1, 7)]
    async with fleet(workers) as client:
        replies = await asyncio.gather(*(client.post(greedy(part(one))) for one in pictures))
    assert [answer(reply) for reply in replies] == [whole.generate([one]) for one in pictures]
    assert len({tuple(answer(reply)["tokens"]) for reply in replies}) == len(pictures)


async def test_a_sharded_checkpoint_with_tied_weights(tmp_path):
    model = tiny.build(tmp_path, tied=True, shard_size="200KB")
    async with fleet(pair(model, tmp_path / "store")) as client:
        reply = await client.post(greedy(part(noise(1))))
    assert answer(reply) == Whole(model).generate([noise(1)])


async def test_a_store_that_was_wiped_fills_again(workers, whole, store):
    async with fleet(workers) as client:
        for _ in range(2):
            assert answer(await client.post(greedy(part(noise(3))))) == whole.generate([noise(3)])
            shutil.rmtree(store)


@pytest.fixture
def small_smolvlm(tmp_path):
    """The real weights on tiles of 256 pixels, which take a fifth of the time of 512."""
    checkpoint = Checkpoint(SMOLVLM)
    checkpoint.shards()
    for file in checkpoint.folder.iterdir():
        if file.name != "processor_config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    return tmp_path


@pytest.mark.timeout(600)  # may download the model
async def test_smolvlm_goes_on_with_a_broken_stream(small_smolvlm, tmp_path):
    options = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}
    async with fleet(pair(small_smolvlm, tmp_path / "s", mm_processor_kwargs=options)) as client:
        pools = {"encode": [client.encoder], "decode": [client.decoder]}
        for parts in ([part(RED)], []):
            body = chat(*parts, temperature=0, max_tokens=6, **STREAM)
            assert (await assert_resumed(pools, client.url, CHAT, body, 2))["text"]


@pytest.mark.timeout(600)  # may download the model
async def test_smolvlm_equals_generate_and_names_colours(small_smolvlm):
    edge = {"longest_edge": 256}
    options = {"do_image_splitting": False, "size": edge, "max_image_size": edge}
    workers = pair(small_smolvlm, small_smolvlm / "store", mm_processor_kwargs=options)
    whole = Whole(small_smolvlm, **options)
    loaded = [
        sum(one.numel() for one in worker.model.module.parameters() if not one.is_meta) // 10**6
        for worker in workers
    ]
    assert loaded == [93, 162]
    cases = [(both, whole.generate(both, COLOUR, 4)) for both in ([RED], [RED, BLUE])]
    for metadata_format, fields in (("json", {}), ("base64", STREAM)):
        async with fleet(workers, metadata_format) as client:
            for pictures, expected in cases:
                body = greedy(*map(part, pictures), text=COLOUR, max_tokens=4, **fields)
                assert answer(await client.post(body)) == expected
    async with fleet(workers) as client:
        blue = await client.post(greedy(part(BLUE), text=COLOUR, max_tokens=4))
    assert "red" in cases[0][1]["text"].lower()
    assert "blue" in blue.text.lower()


@pytest.mark.timeout(600)
async def test_smolvlm_with_a_picture_split_into_tiles(small_smolvlm):
    options = {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 256}}
    workers = pair(small_smolvlm, small_smolvlm / "store", mm_processor_kwargs=options)
    picture = noise(1, (200, 90))
    async with fleet(workers) as client:
        reply = await client.post(greedy(part(picture), max_tokens=4))
    assert answer(reply) == Whole(small_smolvlm, **options).generate([picture], max_tokens=4)
    assert answer(reply)["usage"][0] > 3 * 16  # two tiles and the whole picture


@thorough
async def test_a_compiled_tower_gives_the_same_answer(qwen, whole, tmp_path):
    async with fleet(pair(qwen, tmp_path, compile=True)) as client:
        for picture in (noise(1), noise(2, (140, 196))):
            assert answer(await client.post(greedy(part(picture)))) == whole.generate([picture])
