import pytest

from epd_proxy.revisions.probe import Probe
from tests.interop.rig import KIND, client, setting, through_proxy


def pytest_collection_modifyitems(items):
    """CI runs each case with `auto`, and in the other formats one picture and the store's proof."""
    items.sort(key=lambda item: "killed" in item.name)  # The others need those workers.
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_everyday = "photograph" in item.name or item.path.name != "test_answers.py"
        is_repeat = params.get("metadata_format", "auto") != "auto" or (
            params.get("pools") == "E+P+D" and ("part" in params or "role" in params)
        )
        # What a field does to a hand-off shows only with all three stages.
        is_milder = (
            item.path.name in ("test_fields.py", "test_routes.py") and params.get("pools") == "E+PD"
        )
        if is_milder or (is_repeat and not is_everyday):
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True, scope="session")
def _sizes_are_measured_once():
    """Nearly every test starts a proxy, and each would send every worker the large pictures."""
    known, measure = {}, Probe._measure

    async def remembered(probe, worker, model, counts, context):
        key = (worker.url, *worker.start_times, *counts)
        if key not in known:
            known[key] = await measure(probe, worker, model, counts, context)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        if KIND != "weights":
            patch.setattr(Probe, "_measure", remembered)
        yield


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
