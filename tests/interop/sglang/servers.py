"""The real SGLang servers in EPD_SGLANG_URLS, which has a line of "ROLE URL" for each."""

import os

import pytest
from yarl import URL

from tests.interop.rig import through_proxy
from tests.support import client_of

URLS = dict(line.split() for line in os.environ.get("EPD_SGLANG_URLS", "").splitlines() if line)
LAYOUTS = {
    "plain": {"decode": "mono"},
    "E+PD": {"decode": "lang"},
    "P+D": {"prefill": "p", "decode": "d"},
    "E+P+D": {"prefill": "lang-p", "decode": "d"},
    "our E+PD": {"encode": "enc enc2", "decode": "handoff"},
    "our E+P+D": {"encode": "enc", "prefill": "handoff-p", "decode": "d"},
}
SHOWN = "<|vision_start|><|image_pad|><|vision_end|>"
GREEDY = {"sampling_params": {"temperature": 0, "max_new_tokens": 8}, "return_logprob": True}


def url(role):
    return URLS.get(role) or pytest.skip(f"no SGLang server has the role {role}")


def pools_of(layout):
    pools = {stage: [*map(url, roles.split())] for stage, roles in layout.items()}
    if "prefill" in pools:
        # The Rust frontend keeps its rooms on its own port.
        step = 0 if layout["prefill"] == "handoff-p" else 10
        pools["prefill"] = [
            {"url": each, "bootstrap_port": URL(each).port + step} for each in pools["prefill"]
        ]
    return pools


def sglang_proxy(pools, general=None, **settings):
    general = {"probes": {"timeout": 10}, "media": {"client_embeds": "allow"}, **(general or {})}
    return through_proxy(pools, general=general, engine="sglang", **settings)


async def post(root, path, body):
    async with client_of(root) as client:
        return await client.post({"model": "m", **body}, path)


async def generate(root, body):
    """The tokens and then their log probabilities, since a few tokens can agree by chance."""
    reply = await post(root, "/generate", {**GREEDY, **body})
    assert reply.status == 200, reply.raw
    last = reply.events[-1] if reply.is_stream else reply.json
    logprobs = [each[0] for each in last["meta_info"]["output_token_logprobs"]]
    assert len(logprobs) == len(last["output_ids"]) > 0
    return last["output_ids"] + logprobs


def close(values):
    return pytest.approx(values, abs=2e-3)
