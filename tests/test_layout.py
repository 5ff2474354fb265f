"""Imports point one way, and what is optional stays unloaded."""

import ast
import graphlib
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGE = Path(__file__).parents[1] / "proxy/epd_proxy"
# Each may import from those before it.
LAYERS = [
    "errors",
    "fit",
    "config",
    "telemetry",
    "wire",
    "store",
    "tenants",
    "scheduling",
    "fleet",
    "connectors",
    "revisions",
    "pipeline",
    "cluster",
    "front",
]
MAY_IMPORT = {name: set(LAYERS[: index + 1]) for index, name in enumerate(LAYERS)} | {
    "wire": {"errors", "config", "wire"},
    "checking": {*LAYERS[:-1], "checking", "loadgen"},
    "planning": {*LAYERS[:-1], "loadgen", "testing", "planning"},
    "workers": {"errors", "config", "wire", "workers"},
    "testing": {"testing"},  # a judge of the rest
}
ONLY_IMPORTER = dict.fromkeys(("torch", "transformers", "sglang"), "workers") | {
    "httptools": "fleet"
}


def imports(folder):
    files = [PACKAGE / f"{folder}.py"] if folder == "errors" else (PACKAGE / folder).rglob("*.py")
    return [name for file in files for name in imports_of(file)]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(PACKAGE.parent).parts[: -node.level]
            module = ".".join(filter(None, [*package, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def declared():
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text())["project"]
    groups = {"": project["dependencies"], **project["optional-dependencies"]}
    return {group: list(map(Requirement, needs)) for group, needs in groups.items()}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    ours = {name.split(".")[1] for name in imports(folder) if name.startswith("epd_proxy.")}
    assert ours <= MAY_IMPORT[folder]


def test_the_core_has_no_event_loop_and_no_clock():
    assert not {name.split(".")[0] for name in imports("wire")} & {"asyncio", "aiohttp", "time"}


@pytest.mark.parametrize("folder", sorted(p.name for p in PACKAGE.glob("[a-z]*") if p.is_dir()))
def test_heavy_libraries_keep_to_one_folder(folder):
    assert {ONLY_IMPORTER.get(name.split(".")[0], folder) for name in imports(folder)} == {folder}


@pytest.mark.parametrize("folder", ["fleet", "pipeline", "telemetry", "wire"])
def test_no_modules_import_each_other_in_a_circle(folder):
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in (PACKAGE / folder).rglob("*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports_of(file)}
        for module, file in files.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= files.keys()


@pytest.mark.parametrize(
    "module",
    ["pipeline/plan", "pipeline/recovery", "fleet/suspicion", "scheduling/*"],
)
def test_decisions_have_no_event_loop_clock_or_chance(module):
    used = {name.split(".")[0] for f in PACKAGE.glob(f"{module}.py") for name in imports_of(f)}
    assert used
    assert not used & {"asyncio", "aiohttp", "time", "random", "os"}


def test_msgspec_is_only_for_clients_bodies():
    users = [file.name for file in PACKAGE.rglob("*.py") if "msgspec" in imports_of(file)]
    assert users == ["body.py"]


def test_every_library_that_is_imported_is_declared():
    names = {
        canonicalize_name(need.name)
        for group, needs in declared().items()
        for need in needs
        if group != "dev"
    }
    libraries = {name.split(".")[0] for file in PACKAGE.rglob("*.py") for name in imports_of(file)}
    # The plugin is imported only by pytest itself.
    libraries -= {*sys.stdlib_module_names, "epd_proxy", "pytest", "pytest_asyncio"}
    libraries -= {"sglang", "starlette"}  # That worker is installed into SGLang's environment.
    sources = packages_distributions()
    missing = {lib for lib in libraries if names.isdisjoint(map(canonicalize_name, sources[lib]))}
    assert not missing


def test_the_lock_file_meets_every_requirement():
    lines = (PACKAGE.parents[1] / "requirements.lock").read_text().splitlines()
    locked = dict(line.split(" ;")[0].split("==") for line in lines if not line.startswith("#"))
    for need in (need for needs in declared().values() for need in needs):
        assert need.name == "epd-proxy" or locked[canonicalize_name(need.name)] in need.specifier
