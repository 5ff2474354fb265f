"""The manual's links lead somewhere, and its first commands work."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from epd_proxy import load_config
from tests.deploy.cluster import free_ports, needs_cluster, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def in_a_shell(script, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "start_new_session": True}
    with open(folder / "output", "w+") as output:
        shell = subprocess.Popen(["bash", "-ec", script], stdout=output, stderr=output, **options)
        try:
            status = shell.wait(100)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    text = (folder / "output").read_text()
    assert status == 0, text
    return text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in PAGES[2:]}


def test_the_first_guide_works(tmp_path):
    """Its first block installs the package, which `test_installed.py` tries."""
    ports = dict(zip(("8000", "8001", "8002", "8003"), free_ports(4), strict=True))
    script = "".join(blocks("docs/getting-started.md", "sh")[1:])
    output = in_a_shell(re.sub("800[0-3]", lambda port: str(ports[port[0]]), script), tmp_path)
    for words in ('"chat.completion"', '"request_id":"my-first-request"', '"empty":true'):
        assert words in output


def test_the_readmes_demo_and_configuration_work(tmp_path):
    """`scripts/demo` only installs the package, and then runs this command."""
    assert "scripts/demo" in blocks("README.md", "sh")[0]
    assert "simulated" in in_a_shell("epd-proxy demo", tmp_path)
    (tmp_path / "proxy.yaml").write_text(*blocks("README.md", "yaml"))
    assert load_config(tmp_path / "proxy.yaml").fleets["qwen"].encode


@needs_cluster
@pytest.mark.parametrize("page", ["README.md", "docs/deploying.md"])
def test_the_helm_command_gives_a_split_fleet(page, monkeypatch):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    monkeypatch.chdir(ROOT)
    _, _, *words = shlex.split(re.search("(?m)^helm install .*", text)[0], comments=True)
    assert '"qwen-encode"' in run("helm", "template", *words)
