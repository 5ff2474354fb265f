"""Unreadable tensors are the client's error, found before any worker is called."""

import base64
import io
import os
import pickle
import random
import zipfile

import numpy
import pytest
import torch
from aiohttp import web

from epd_proxy.wire import client_tensors
from tests.support import CHAT, chat, fleet_of, proxy_for, scripted


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return file.getvalue()


def rezipped(change, compression=zipfile.ZIP_STORED):
    file, source = io.BytesIO(), zipfile.ZipFile(io.BytesIO(GOOD))
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name in source.namelist():
            if (content := change(name, source.read(name))) is not None:
                archive.writestr(name, content)
    return file.getvalue()


def with_pickle(pickled):
    return rezipped(lambda name, content: pickled if name.endswith("pkl") else content)


def hide_a_call(name, content):
    return content.replace(b"ccollections\nOrderedDict\n", b"cbuiltins\nbytearray\n")


class Runs:
    def __reduce__(self):
        return os.putenv, ("NEVER", "run")


def text(payload):
    return base64.b64encode(payload).decode()


GOOD = saved(torch.ones(3, 4))
BAD = {
    "not base64": ("!!!!", "base64"),
    "empty": ("", "base64"),
    "a number": (5, "base64"),
    "one byte": (text(b"x"), "not a tensor"),
    "random": (text(random.Random(0).randbytes(3000)), "not a tensor"),
    "text": (text(b"hello world"), "not a tensor"),
    "bare pickle": (text(pickle.dumps([1])), "not a tensor"),
    "truncated": (text(GOOD[:-40]), "cut short"),
    "no tensor": (text(rezipped(lambda name, c: None if name.endswith("pkl") else c)), "no tensor"),
    "a dict": (text(saved({"a": torch.ones(1)})), "something other"),
    "a call": (text(saved(Runs())), "something other"),
    "a call beside it": (text(rezipped(hide_a_call)), "something other"),
    "a long name": (
        text(with_pickle(b"\x80\x02cm\n" + b"\x01" * 900 + b"\n)R.")),
        "702 characters cut",
    ),
    "short data": (
        text(rezipped(lambda name, c: c[:8] if name.endswith("/0") else c)),
        "claims more",
    ),
    "expanded": (text(saved(torch.ones(1).expand(10**6, 10**6))), "claims more"),
    "compressed": (text(rezipped(lambda name, c: c, zipfile.ZIP_DEFLATED)), "compressed"),
    "sparse": (text(saved(torch.eye(3).to_sparse())), "to_dense"),
    "legacy": (text(saved(torch.eye(3), _use_new_zipfile_serialization=False)), "torch.save("),
    "short npy": (text(npy(numpy.ones((9, 9)))[:-8]), ""),
    "object npy": (text(npy(numpy.array([{}]))), ""),
}
MEDIA_FIELDS = ["image_embeds", "video_embeds", "audio_embeds"]


def requests_with(value, field):
    if field in MEDIA_FIELDS:
        return [(chat({"type": field, field: v}), CHAT) for v in (value, {"k\x00" * 99: value})]
    return [
        (chat({"type": field, "data": value}), CHAT),
        ({"messages": [{"role": "assistant", "reasoning": {"type": field, "data": value}}]}, CHAT),
        ({field: value}, "/v1/completions"),
        ({field: [text(GOOD), value]}, "/v1/completions"),
    ]


@pytest.fixture
async def client():
    async def decoder(request):
        client.forwarded.append(await request.text())
        return web.json_response({})

    async with (
        scripted(decoder) as url,
        proxy_for(fleet_of(decode=url) | {"media": {"client_embeds": "allow"}}) as client,
    ):
        client.forwarded = []
        yield client


async def assert_refused(client, value, field, cause):
    for body, path in requests_with(value, field):
        reply = await client.post(body, path)
        assert (reply.status, reply.error["param"]) == (400, field)
        assert cause in reply.error["message"]
        assert len(reply.raw) < 500
    assert not client.forwarded


@pytest.mark.parametrize("field", ["prompt_embeds", *MEDIA_FIELDS])
async def test_unreadable_tensors_are_refused_all_alike(client, field):
    for value, cause in BAD.values():
        await assert_refused(client, value, field, cause)


async def test_prompt_embeds_need_two_dimensions_of_floats(client):
    for tensor in (torch.ones(4), torch.ones(2, 3, 4), torch.tensor(1.0)):
        await assert_refused(client, text(saved(tensor)), "prompt_embeds", "2 dimensions")
    await assert_refused(client, text(saved(torch.ones(2, 2).long())), "prompt_embeds", "floating")


@pytest.mark.parametrize("field", ["prompt_embeds", *MEDIA_FIELDS])
async def test_dense_tensors_pass_unchanged(client, field):
    kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]
    big = torch.rand(40, 50)
    tensors = [big.to(kind) for kind in kinds] + [big.t(), big[3:9, ::2], big[None]]
    payloads = [*map(saved, tensors), saved(torch.nn.Parameter(big))]
    arrays = [numpy.ones((2, 3), "f2"), numpy.ones((2, 3), order="F"), numpy.arange(3)]
    if field in ("image_embeds", "video_embeds"):
        payloads += [*map(npy, arrays), saved(torch.tensor([1, 4, 4]))]
    else:
        await assert_refused(client, text(npy(arrays[0])), field, "torch.save")
    for payload in payloads:
        for body, path in requests_with(text(payload), field):
            assert (await client.post(body, path)).status == 200
            assert text(payload) in client.forwarded[-1]


@pytest.mark.parametrize(
    "values", ["[true]", '["1"]', "[[1]]", "[NaN]", "[1e999]", f"[{2**63}]", "[]"]
)
async def test_metadata_is_flat_finite_and_within_int64(client, values):
    template = '{"messages":[{"content":[{"uuid":"u","image_embeds":{"grid":%s}}]}]}'
    reply = await client.post((template % values).encode())
    assert (reply.status, reply.error["param"]) == (400, "image_embeds")
    assert (await client.post((template % "[1,2.0]").encode())).status == 200
    assert '"grid":[1,2.0]' in client.forwarded[0]


@pytest.mark.parametrize(("fault", "status"), [(ZeroDivisionError, 500), (MemoryError, 429)])
async def test_our_own_failure_is_not_called_the_clients(client, monkeypatch, fault, status):
    def fail(*args, **options):
        raise fault

    monkeypatch.setattr(client_tensors, "inspect_tensor", fail)
    assert (await client.post({"prompt_embeds": text(GOOD)}, "/v1/completions")).status == status
