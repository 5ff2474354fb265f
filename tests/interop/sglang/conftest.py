import pytest

from tests.interop.rig import client
from tests.interop.sglang.servers import LAYOUTS, pools_of, sglang_proxy, url


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def pools(layout):
    return pools_of(LAYOUTS[layout])


@pytest.fixture
async def plain():
    async with client(url("mono")) as api:
        yield api


@pytest.fixture
async def proxy(pools):
    async with sglang_proxy(pools) as api:
        yield api
