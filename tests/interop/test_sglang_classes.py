"""What the proxy sends to SGLang is accepted by SGLang's own request classes.

EPD_SGLANG_PYTHON names an interpreter that can import `sglang`. No server is started.
"""

import json
import subprocess

import pytest

from tests.interop.rig import setting
from tests.proxy.test_sglang import BODIES, EMBEDS, rig
from tests.support import calls

CHECK = """
import json, sys
from pydantic import TypeAdapter
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.managers.io_struct import GenerateReqInput

CLASSES = {
    "/v1/chat/completions": TypeAdapter(ChatCompletionRequest),
    "/v1/completions": TypeAdapter(CompletionRequest),
    "/generate": TypeAdapter(GenerateReqInput),
}
for path, body in json.load(sys.stdin):
    request = CLASSES[path].validate_python(body)
    for key in ("bootstrap_host", "bootstrap_port", "bootstrap_room"):
        assert getattr(request, key) == body[key], (path, key)
    if path == "/generate":
        if "input_ids" in body:
            assert request.image_data == body["image_data"], request.image_data
        request.normalize_batch_and_arguments()
        assert request.is_single and request.contains_mm_input()
"""


@pytest.mark.timeout(600)  # the first import of sglang can take minutes
async def test_our_bodies_are_accepted():
    python = setting("EPD_SGLANG_PYTHON")
    async with rig(EMBEDS, prefills=1) as (client, workers):
        for path, body in BODIES:
            for stream in (False, True):
                assert (await client.post(body | {"stream": stream}, path)).status == 200
    sent = [(r.path, r.body) for r in calls([*workers.prefills, *workers.decoders])]
    subprocess.run([python, "-c", CHECK], input=json.dumps(sent), text=True, check=True)
