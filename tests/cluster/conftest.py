import pytest

from tests.cluster.servers import PROGRAM, StateServer


@pytest.fixture
async def servers(tmp_path_factory):
    """Starts real ones, and kills them at the end."""
    if PROGRAM is None:
        pytest.skip("needs valkey-server or redis-server")
    started = []

    async def start(*flags, port=None):
        started.append(server := StateServer(tmp_path_factory.mktemp("s"), flags, port))
        await server.start()
        return server

    yield start
    for server in started:
        server.kill()


@pytest.fixture
async def state(servers):
    return await servers()
