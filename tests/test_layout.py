"""Imports point one way, and what is optional stays unloaded."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "proxy/epd_proxy"
# Each may import from those before it.
LAYERS = ["errors", "config", "telemetry", "wire", "fleet", "pipeline", "front"]
MAY_IMPORT = {name: set(LAYERS[: index + 1]) for index, name in enumerate(LAYERS)} | {
    "wire": {"errors", "config", "wire"},
    "checking": {*LAYERS[:-1], "checking", "loadgen"},
    "workers": {"errors", "config", "wire", "workers"},
    "testing": {"testing"},  # a judge of the rest
}
ONLY_IMPORTER = {"torch": "workers", "transformers": "workers", "httptools": "fleet"}


def imports(folder):
    files = [PACKAGE / f"{folder}.py"] if folder == "errors" else (PACKAGE / folder).rglob("*.py")
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = file.relative_to(PACKAGE.parent).parts[: -node.level]
                module = ".".join(filter(None, [*package, node.module]))
                yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    ours = {name.split(".")[1] for name in imports(folder) if name.startswith("epd_proxy.")}
    assert ours <= MAY_IMPORT[folder]


def test_the_core_has_no_event_loop_and_no_clock():
    assert not {name.split(".")[0] for name in imports("wire")} & {"asyncio", "aiohttp", "time"}


@pytest.mark.parametrize("folder", sorted(p.name for p in PACKAGE.glob("[a-z]*") if p.is_dir()))
def test_heavy_libraries_keep_to_one_folder(folder):
    assert {ONLY_IMPORTER.get(name.split(".")[0], folder) for name in imports(folder)} == {folder}
