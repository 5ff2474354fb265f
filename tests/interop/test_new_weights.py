"""New weights and media options at the same path, under steady traffic and default settings."""

import asyncio
import json
import os
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anthropic
import openai
import pytest

import epd_proxy
from tests.interop.parts import b64, image, picture
from tests.interop.rig import ask, check_live, client, only, setting, user
from tests.interop.test_apis import message, post, respond, same
from tests.recording import recording
from tests.support import client_of, configured, until

pytestmark = [only("weights"), pytest.mark.timeout(3000)]
PICTURES = [picture((224, 224)) for _ in range(2)]
ROLES = {
    "enc": "EPD_ENCODER_URLS",
    "pd": "EPD_PREFILL_DECODE_URL",
    "p": "EPD_PREFILL_URL",
    "d": "EPD_DECODE_URL",
}


async def chat(api, pictures):
    answer = await ask(api, user(image(f"data:image/png;base64,{b64(pictures[0])}")))
    return answer.text, answer.logprobs


CASES = [(api, data) for api in (chat, respond, message) for data in PICTURES]


def layouts():
    enc, pd, p, d = ([setting(name)] for name in ROLES.values())
    return [{"encode": enc, "decode": pd}, {"encode": enc, "prefill": p, "decode": d}]


async def restart(*roles):
    variables = os.environ | {"MODEL": Path(setting("EPD_MODEL_DIR")).name}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [setting("EPD_RIG"), "up", *roles]
    await asyncio.to_thread(subprocess.run, command, env=variables, check=True)


def swap_weights():
    """Both halves change, so that any mixture gives a third answer. Twice is a rollback."""
    from safetensors.numpy import load_file, save_file

    file = Path(setting("EPD_MODEL_DIR"), "model.safetensors")
    changed = ("merger.linear_fc1", "self_attn.v_proj")
    weights = {k: -v if any(map(k.count, changed)) else v for k, v in load_file(file).items()}
    save_file(weights, draft := file.with_suffix(".new"), metadata={"format": "pt"})
    draft.replace(file)


def swap_max_pixels():
    file = Path(setting("EPD_MODEL_DIR"), "processor_config.json")
    settings = json.loads(file.read_text())
    size = settings["image_processor"]["size"]
    size["longest_edge"] = {65536: 16384, 16384: 65536}[size["longest_edge"]]
    file.write_text(json.dumps(settings))


async def answers(api):
    return [await call(api, [data]) for call, data in CASES]


@asynccontextmanager
async def proxies():
    async with AsyncExitStack() as stack:
        apis = []
        for pools in layouts():
            fleet = {stage: {"workers": urls} for stage, urls in pools.items()}
            proxy = epd_proxy.Proxy(configured({"fleets": {"real": fleet}}))
            url = (await stack.enter_async_context(proxy)).url
            apis.append(await stack.enter_async_context(client(url)))
            apis[-1].admin = await stack.enter_async_context(client_of(url))
        yield apis


async def revisions(api):
    workers = (await api.admin.get("/status?data")).json["workers"]
    return [row["revision"] if row["state"] != "ejected" else "down" for row in workers]


async def settled(apis):
    async def is_settled():
        await asyncio.sleep(0.5)
        return not {"down", "unknown"} & {each for api in apis for each in await revisions(api)}

    await until(is_settled, 120)


async def keep_asking(api, served):
    while True:
        for number, (call, data) in enumerate(CASES):
            try:
                served.append((number, await call(api, [data])))
            except (openai.APIError, anthropic.APIError):  # No stage has a spare worker.
                served.append((number, None))
            await asyncio.sleep(0.5)


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (swap_weights, [ROLES]),
        (swap_weights, [["enc"], ["pd", "p"], ["d"]]),
        (swap_weights, [["d"], ["pd", "p"], ["enc"]]),
        (swap_max_pixels, [ROLES]),
        (swap_max_pixels, [["enc"], ["pd", "p"], ["d"]]),
        (swap_max_pixels, [["d"], ["pd", "p"], ["enc"]]),
    ],
    ids=[
        f"{a}, {b}" for a in ("weights", "max_pixels") for b in ("at once", "in order", "reversed")
    ],
)
async def test_every_answer_is_of_the_old_model_or_of_the_new(plain, tmp_path, change, steps):
    old, served = await answers(plain), []
    async with proxies() as apis:
        for api in apis:
            assert all(map(same, await answers(api), old))
        change()
        await restart("mono")
        new = await answers(plain)
        assert not any(map(same, old, new))
        traffic = [asyncio.create_task(keep_asking(api, served)) for api in apis]
        try:
            for roles in steps:
                await restart(*roles)
                await settled(apis)
                count = len(served)
                await until(lambda: len(served) > count + 4 * len(CASES), 300)  # noqa: B023
                # Every worker is up just now, so no request may fail and no engine may have died.
                assert all(answer for _, answer in served[count + len(apis) :])
                if roles is not steps[-1]:
                    assert "differs" in await revisions(apis[1])
                    status, output = await asyncio.to_thread(check_live, tmp_path, layouts()[1])
                    assert (status, "it differs from" in output) == (1, True), output
        finally:
            for task in traffic:
                task.cancel()
        kinds = Counter(
            "old" if same(answer, old[at]) else "new" if same(answer, new[at]) else "wrong"
            for at, answer in served
            if answer
        )
        print(dict(kinds))
        assert not kinds["wrong"]
        async with proxies() as restarted:
            await settled(restarted)
            for api in apis + restarted:
                with recording() as hops:
                    assert all(map(same, await answers(api), new))
                assert "image_embeds" in json.dumps(hops)
                assert set(await revisions(api)) == {"verified"}
    assert (await asyncio.to_thread(check_live, tmp_path, layouts()[1]))[0] == 0


async def test_ten_restarts_with_the_same_weights_rename_nothing(plain):
    def stored():
        return {each.name for each in Path(setting("EPD_STORE_DIR")).glob("uuid:*")}

    body = {"messages": user(image()), "max_tokens": 1}
    async with proxies() as apis:
        await settled(apis)
        await post(apis[0], "/v1/chat/completions", body)
        before = stored()
        for _ in range(10):
            await restart("enc", "pd")
            await settled(apis)
            with recording() as hops:
                assert (await post(apis[0], "/v1/chat/completions", body))[0] == 200
            assert [hop["url"] for hop in hops] == layouts()[0]["decode"]
    assert all("epd-probe-" in name and "kept" not in name for name in stored() - before)
