"""/status in a real browser. It is one test, since starting the browser is most of the cost."""

import pytest
from yarl import URL

from tests.deploy.browser import CHROMIUM, open_page
from tests.support import chat, image, rig

MARKUP = "<img/src=x/onerror=alert(1)><b>bold</b>"
SETTINGS = {"auth": {"admin_key": "secret"}, "probes": {"interval": 0.1, "timeout": 30}}


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
async def test_the_page_follows_the_fleet(tmp_path):
    async with (
        open_page(tmp_path) as page,
        rig(SETTINGS, encoders=2, prefills=1, decoders=2) as (client, workers),
    ):
        for _ in range(4):
            await client.post(chat(image()), headers={"X-Request-Id": MARKUP})
        for path in ("/status", "/status?data"):
            assert (await client.get(path)).status == 401
        url = URL(client.url).with_user("anyone").with_password("secret") / "status"
        await page.call("Page.navigate", url=str(url))
        await page.shows("#state", "Live")

        pools = ["Encode 2 of 2 up", "Prefill 1 of 1 up", "Decode 2 of 2 up"]
        assert await page.texts(".pool > .row") == pools
        assert {"Requests 4", "Media reused 75%"} <= set(await page.texts("#figures .card"))
        assert await page.texts("#recent td:nth-child(2)") == [MARKUP] * 4
        assert not await page.texts("#recent img, #recent b")

        select = "getSelection().selectAllChildren(document.querySelector('.id'))"
        await page.call("Runtime.evaluate", expression=select)
        await workers.decoders[0].stop()
        await page.shows(".worker", f"{workers.decoders[0].url} ✕ down")
        await page.shows(".pool", "Decode 1 of 2 up")
        await page.shows("#state", "list paused")

        asked = [URL(each["request"]["url"]) for each in page.events("Network.requestWillBeSent")]
        places = {(each.host, each.port, each.path) for each in asked if each.scheme != "data"}
        assert places == {(url.host, url.port, "/status")}
        assert not page.events("Runtime.exceptionThrown")
        # The page's own policy would block an outside asset, and say so here.
        assert "security" not in [e["entry"]["source"] for e in page.events("Log.entryAdded")]

        await page.call("Network.setBlockedURLs", urls=["*"])
        await page.shows("#state", "Out of date")
