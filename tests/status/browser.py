"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import itertools
import os
import shutil
import signal
from contextlib import asynccontextmanager, suppress

import aiohttp

from tests.support import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Page:
    def __init__(self, socket):
        self._socket, self._ids, self._events = socket, itertools.count(), []

    async def call(self, method, **params):
        number = next(self._ids)
        await self._socket.send_json({"id": number, "method": method, "params": params})
        while (message := await self._socket.receive_json()).get("id") != number:
            self._events.append(message)
        return message.get("result", {})  # none while a navigation replaces the document

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    async def value(self, script):
        reply = await self.call("Runtime.evaluate", expression=script, returnByValue=True)
        return reply.get("result", {}).get("value")

    async def texts(self, selector):
        script = f"[...document.querySelectorAll({selector!r})].map(each => each.innerText)"
        return [" ".join(text.split()) for text in await self.value(script) or ()]

    async def click(self, selector):
        await self.value(f"document.querySelector({selector!r}).click()")

    async def press(self, key):
        code = {"Tab": 9, "Enter": 13, "Escape": 27}[key]
        for kind in ("keyDown", "keyUp"):
            text = "\r" if key == "Enter" else ""
            await self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, text=text
            )

    async def shows(self, selector, text):
        async def is_there():
            return any(text in each for each in await self.texts(selector))

        try:
            await until(is_there, 60)
        except AssertionError:
            raise AssertionError(f"{selector} shows {await self.texts(selector)}") from None


@asynccontextmanager
async def open_page(profile):
    process = await asyncio.create_subprocess_exec(
        *(CHROMIUM, *_FLAGS, f"--user-data-dir={profile}", "about:blank"),
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        file = profile / "DevToolsActivePort"
        await until(lambda: file.exists() and "\n" in file.read_text(), 60)
        async with aiohttp.ClientSession() as session:
            async with session.put(f"http://127.0.0.1:{file.read_text().split()[0]}/json/new") as r:
                address = (await r.json())["webSocketDebuggerUrl"]
            async with session.ws_connect(address) as socket:
                page = Page(socket)
                for domain in ("Network", "Runtime", "Log"):
                    await page.call(f"{domain}.enable")
                yield page
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
