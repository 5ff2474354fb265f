import pytest

from tests.interop.rig import client, setting, through_proxy


@pytest.fixture(params=["E+PD", "E+P+D"])
def pools(request):
    """Worker URLs by role."""
    pools = {"encode": [url.strip() for url in setting("EPD_ENCODER_URLS").split(",")]}
    if request.param == "E+PD":
        return pools | {"decode": [setting("EPD_PREFILL_DECODE_URL")]}
    return pools | {"prefill": [setting("EPD_PREFILL_URL")], "decode": [setting("EPD_DECODE_URL")]}


@pytest.fixture
async def plain():
    """One ordinary server, whose answer is the right one."""
    async with client(setting("EPD_PLAIN_URL")) as api:
        yield api


@pytest.fixture
def metadata_format():
    return "auto"


@pytest.fixture
async def proxy(pools, metadata_format):
    async with through_proxy(pools, metadata_format) as api:
        yield api
