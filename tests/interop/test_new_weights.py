"""The documented change of weights, at the same model path, so that only the answers differ."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from tests.interop.parts import b64, image, picture
from tests.interop.rig import ask, check_live, only, setting, through_proxy, user
from tests.interop.test_apis import message, respond, same

pytestmark = only("weights")
PICTURES = [picture((224, 224))]


async def chat(api, pictures):
    answer = await ask(api, user(image(f"data:image/png;base64,{b64(pictures[0])}")))
    return answer.text, answer.logprobs


def rig(*words):
    variables = os.environ | {"MODEL": Path(setting("EPD_MODEL_DIR")).name}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([setting("EPD_RIG"), *words], env=variables, check=True)


def change_the_vision_tower():
    from safetensors.numpy import load_file, save_file

    file = Path(setting("EPD_MODEL_DIR"), "model.safetensors")
    weights = {name: -each if "merger" in name else each for name, each in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})


@pytest.mark.parametrize("pools", ["E+PD"], indirect=True)
@pytest.mark.timeout(900)
async def test_new_weights_need_a_new_folder(pools, plain, tmp_path):
    async def wrong_apis():
        async with through_proxy(pools) as proxy:  # Each has a new cache_epoch.
            apis = (chat, respond, message)
            return [f for f in apis if not same(await f(proxy, PICTURES), await f(plain, PICTURES))]

    assert await wrong_apis() == []
    assert check_live(tmp_path, pools)[0] == 0

    rig("down")
    change_the_vision_tower()
    await asyncio.to_thread(rig, "up", "enc", "pd", "mono")
    assert await wrong_apis() == [message]
    status, output = check_live(tmp_path, pools)
    assert (status, "other weights" in output) == (1, True), output

    rig("down")
    store = Path(setting("EPD_STORE_DIR"))
    store.rename(store.with_name(f"{store.name}-{tmp_path.parent.name}"))
    await asyncio.to_thread(rig, "up", "enc", "pd", "mono")
    assert await wrong_apis() == []
    assert check_live(tmp_path, pools)[0] == 0
