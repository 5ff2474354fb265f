"""The `epd_fleet` fixture. pytest loads this in every run, so the rest is imported on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .fleet import SimulatedFleet


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "epd_fleet(**options): options of the epd_fleet fixture")


@pytest.fixture
def epd_fleet(request: pytest.FixtureRequest) -> Iterator["SimulatedFleet"]:
    """A running SimulatedFleet; `@pytest.mark.epd_fleet(encoders=2)` sets its options."""
    import asyncio
    import threading

    from .fleet import SimulatedFleet

    marker = request.node.get_closest_marker("epd_fleet")
    fleet = SimulatedFleet(*marker.args, **marker.kwargs) if marker else SimulatedFleet()
    # The fleet runs in its own thread, so blocking tests can use it and no async plugin is needed.
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="epd-fleet", daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(fleet.__aenter__(), loop).result()
        asyncio.run_coroutine_threadsafe(fleet.__aexit__(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
