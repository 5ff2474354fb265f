import asyncio

import pytest
import uvloop

pytest.register_assert_rewrite("tests.support")


def pytest_asyncio_loop_factories(config, item):
    # The loop that `epd-proxy serve` runs on.
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=[uvloop.new_event_loop, asyncio.new_event_loop], ids=["uvloop", "asyncio"])
def run(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.run
