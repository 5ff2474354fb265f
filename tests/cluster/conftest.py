import shutil
import socket
import subprocess

import pytest

from tests.support import until

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class StateServer:
    """A real one, on a socket file of its own. It stores nothing on disk."""

    def __init__(self, folder):
        self.path = str(folder / "s")
        self.settings = {"state": {"url": f"unix://{self.path}"}}

    async def start(self):
        flags = ["--port", "0", "--unixsocket", self.path, "--save", ""]
        self.process = subprocess.Popen([PROGRAM, *flags], stdout=subprocess.DEVNULL)
        await until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.path) == 0


@pytest.fixture
async def state(tmp_path_factory):
    if PROGRAM is None:
        pytest.skip("needs valkey-server or redis-server")
    server = StateServer(tmp_path_factory.mktemp("s"))
    await server.start()
    yield server
    server.kill()
