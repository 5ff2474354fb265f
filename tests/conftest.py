import asyncio
import logging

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


@pytest.fixture(autouse=True)
def _log_level():
    """Commands set it for their process, which would hide the log from the tests that follow."""
    yield
    logging.getLogger("epd_proxy").setLevel(logging.NOTSET)
