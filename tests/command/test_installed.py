"""The command as a user gets it: installed outside the checkout, with no extras."""

import json
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", home, check=True)
    run(home / "bin/pip", "wheel", "--no-deps", "-w", home, ROOT, check=True)
    run(home / "bin/pip", "install", *home.glob("*.whl"), check=True)
    return home


def test_the_demo_runs_from_a_wheel_without_torch(installed):
    assert run(installed / "bin/python", "-c", "import torch").returncode
    Image.new("RGB", (300, 200), "red").save(installed / "my photo.jpg")
    done = run(installed / "bin/epd-proxy", "demo", "--image", "my photo.jpg", cwd=installed)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in ("simulated", "image/jpeg", "image_embeds", "%"))


def test_the_demo_keeps_serving_and_its_command_lines_work(installed):
    command = [installed / "bin/epd-proxy", "demo", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=installed) as demo:
        try:
            words = shlex.split(next(line for line in demo.stdout if line.startswith("curl")))
            headers = dict([words[3].split(": ")])
            with urllib.request.urlopen(
                urllib.request.Request(words[1], words[5].encode(), headers)
            ) as reply:
                assert json.load(reply)["choices"][0]["message"]["content"]
            bench, kill = next(demo.stdout), next(demo.stdout)
            run(kill, shell=True, check=True)
            assert next(demo.stdout).endswith("is dead\n")
            result = json.loads(run(*shlex.split(bench), "--requests=20", "--json").stdout)
            assert (result["completed"], result["failed"]) == (20, 0)
        finally:
            demo.terminate()
    assert demo.returncode == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["serve", "-c", "bad.yaml"], "line 1"),
        (["demo", "--image", "no.png"], "No such file"),
        (["demo", "--mm-processor-kwargs", "{}"], "needs --model"),
    ],
)
def test_a_mistake_is_one_line_and_no_traceback(installed, words, expected):
    (installed / "bad.yaml").write_text("fleet: {}")
    done = run(installed / "bin/epd-proxy", *words, cwd=installed)
    assert done.returncode == 2
    assert expected in done.stderr
    assert len(done.stderr.splitlines()) == 1
