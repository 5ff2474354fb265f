"""`epd-proxy worker` and `epd-proxy demo --model`."""

import subprocess
import sys

import pytest

from epd_proxy.cli import main
from tests.workers.rig import SMOLVLM, noise, thorough


def demo(*words):
    command = [sys.executable, "-m", "epd_proxy", "demo", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("words", [["worker", "--role=encode", "--store=s"], ["demo"]])
def test_without_the_extra_one_line_says_how_to_install_it(words, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main([*words, "--model=m"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "pip install 'epd-proxy[workers]'" in line


def test_a_missing_folder_is_one_line(tmp_path, capsys):
    assert main(["worker", "--role=encode", f"--store={tmp_path}", f"--model={tmp_path}/no"]) == 2
    assert capsys.readouterr().err == f"epd-proxy: cannot load {tmp_path}/no: no such folder\n"


def test_the_demo_starts_both_workers_and_streams(qwen, tmp_path):
    noise(1).save(tmp_path / "a.png")
    done = demo("--model", qwen, "--image", tmp_path / "a.png")
    assert done.returncode == 0, done.stderr
    assert "tokens in" in done.stdout
    assert "skipped visual" in done.stderr


@thorough
def test_the_demo_describes_a_photograph(request):
    photograph = request.config.rootpath / "tests/interop/media/astronaut.jpg"
    done = demo("--model", SMOLVLM, "--image", photograph)
    assert any(word in done.stdout.lower() for word in ("astronaut", "woman", "space")), done


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--engine=sglang"], "SGLang is not installed here"),
        (["--engine=sglang", "--dtype=float16"], "SGLang's own flags go after --"),
        (["--", "--tp", "2"], "--tp: further flags need --engine sglang"),
        ([], "--role and --store are required"),
    ],
)
def test_flags_of_the_other_engine_are_one_line(words, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sglang", None)
    assert main(["worker", "--model=m", *words]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
