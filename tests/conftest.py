import pytest
import uvloop

pytest.register_assert_rewrite("tests.support")


def pytest_asyncio_loop_factories(config, item):
    # The loop that `epd-proxy serve` runs on.
    return {"uvloop": uvloop.new_event_loop}
