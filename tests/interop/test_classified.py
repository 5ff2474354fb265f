"""A new release of an engine must not open a hole. These fail with the names that it has added."""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import aiohttp
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from epd_proxy.config.flags import add_serve_flags
from epd_proxy.wire.grpc.messages import GenerateRequest, GenerateResponse
from epd_proxy.wire.sanitise import INTERNAL_KEYS
from tests.interop import surface
from tests.interop.rig import setting
from tests.support import rig

TABLE = tomllib.loads(Path(__file__).with_name("classified.toml").read_text())


def classified(engine):
    """The proxy drops its internal keys whatever the engine, but only from a request itself."""
    lists = TABLE[engine]
    own = " ".join(lists[kind] for kind in ("guarded", "passed")).split()
    nested = " ".join(lists[kind] for kind in ("guarded_nested", "passed_nested")).split()
    return {*INTERNAL_KEYS, *own, *(f"nested.{name}" for name in nested)}


@pytest.fixture
def vllm():
    return Path(setting("EPD_VLLM_PROTO")).parents[2]


@pytest.fixture
def sglang():
    return next(Path(setting("EPD_SGLANG_HOME")).glob("venv/lib/*/site-packages/sglang/srt"))


async def unclassified(paths, refused):
    """Each route is either served or refused for a reason."""
    async with rig() as (client, _):

        async def status(path):
            url = client.url + re.sub(r"\{[\w:]+\}", "a", path)
            async with aiohttp.request("OPTIONS", url) as reply:
                return reply.status

        return {path for path in paths if await status(path) != (404 if path in refused else 204)}


def test_vllms_request_fields(vllm):
    fields = surface.vllm_fields(vllm / "vllm")
    assert {"cache_salt", "nested.kwargs_data"} <= fields
    assert fields - classified("vllm") == set()


def test_the_request_fields_of_vllms_rust_frontend(vllm):
    fields = surface.vllm_rust_fields(vllm)
    assert {"cache_salt", "nested.image_url"} <= fields
    assert fields - classified("vllm") - set(TABLE["vllm"]["of_refused_routes"].split()) == set()


def test_sglangs_request_fields(sglang):
    fields = surface.sglang_fields(sglang)
    assert {"bootstrap_room", "nested.content_hash"} <= fields
    assert fields - classified("sglang") == set()


async def test_vllms_routes(vllm):
    paths = surface.routes_in(vllm.glob("vllm/entrypoints/**/*.py"))
    rust = (vllm / "rust/src/server/src/routes.rs").read_text()
    paths |= set(re.findall(r'\.route\(\s*"([^"]+)"', rust))
    manual = (Path(__file__).parents[2] / "docs/apis.md").read_text()
    refused = set(re.findall(r"`(/[^`]*)`", manual.partition("## Routes that are refused")[2]))
    assert ("/v1/realtime" in paths, await unclassified(paths, refused)) == (True, set())


async def test_sglangs_routes(sglang):
    paths = surface.routes_in([sglang / "entrypoints/http_server.py"])
    found = await unclassified(paths, TABLE["sglang"]["refused_routes"].split())
    assert ("/generate" in paths, found) == (True, set())


def test_the_example_proxys_flags(vllm):
    (script,) = vllm.glob("examples/**/disagg_epd_proxy.py")
    given = re.findall(r'add_argument\(\s*f?"(--[^"]+)"', script.read_text())
    flags = {each.format(modality=kind) for each in given for kind in ("image", "audio", "video")}
    add_serve_flags(parser := argparse.ArgumentParser())
    ours = set(re.findall(r"--[\w-]+", parser.format_help()))
    assert ("--port" in flags, flags - ours) == (True, set())


def test_vllms_grpc_fields(vllm, tmp_path):
    flags = [f"-I{vllm}/rust/proto", f"--descriptor_set_out={tmp_path}/out", "inference.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], check=True)
    (file,) = FileDescriptorSet.FromString((tmp_path / "out").read_bytes()).file
    types = {f".vllm.{each.name}": each for each in file.message_type}
    types |= {f"{name}.{n.name}": n for name, each in types.items() for n in each.nested_type}

    def lacking(name, ours):
        for field in types[name].field:
            known = ours.fields_by_number.get(field.number)
            if known is not None and field.name == "kv_hints":  # It is dropped unread.
                continue
            is_erased = known and field.proto3_optional and not known.has_presence
            if known is None or known.type not in (field.type, known.TYPE_INT32) or is_erased:
                yield f"{name}.{field.name} = {field.number}"
            elif field.type_name in types:
                yield from lacking(field.type_name, known.message_type)

    roots = (GenerateRequest.DESCRIPTOR, GenerateResponse.DESCRIPTOR)
    assert {each for root in roots for each in lacking(f".vllm.{root.name}", root)} == set()
    assert [method.name for method in file.service[0].method] == ["Generate", "GenerateStream"]
