"""epd-proxy demo --model: a real encoder and decoder, each in its own process, behind the proxy."""

import asyncio
import contextlib
import json
import signal
import sys
import tempfile
from collections.abc import AsyncIterator

import aiohttp
import orjson

from epd_proxy.commands.worker import READY, require_extra
from epd_proxy.config import load_config
from epd_proxy.errors import ConfigError
from epd_proxy.front.lifecycle.embedded import Proxy
from epd_proxy.wire.body import Json

_START_SECONDS = 3600  # This includes downloading the model.
_STOP_SECONDS = 10
_ANSWER_SECONDS = 900


@contextlib.asynccontextmanager
async def real_fleet(model: str, options: Json | None, port: int) -> AsyncIterator[str]:
    """Starts both workers and the proxy, and yields the proxy's URL."""
    require_extra()
    # SIGTERM cancels this task so that cleanup runs. Otherwise the workers would keep running.
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    if options is None:
        # SmolVLM splits a picture into up to 17 tiles, which takes minutes on a small CPU.
        options = {"do_image_splitting": False} if "smolvlm" in model.lower() else {}
    async with contextlib.AsyncExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(prefix="epd-store-"))
        flags = [f"--model={model}", f"--store={store}", "--served-model-name=m"]
        flags.append(f"--mm-processor-kwargs={json.dumps(options)}")
        # The workers start one after the other, so the model downloads once and errors show once.
        pools = {
            role: {"workers": [await stack.enter_async_context(_worker(role, flags))]}
            for role in ("encode", "decode")
        }
        config = load_config(
            {"listen": {"host": "127.0.0.1", "port": port}, "fleets": {"m": pools}}
        )
        yield (await stack.enter_async_context(Proxy(config))).url


async def stream_answer(url: str, chat: Json) -> bool:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = orjson.dumps(chat | options | {"temperature": 0, "max_tokens": 64})
    payload = aiohttp.BytesPayload(body, content_type="application/json")
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS)) as session,
        session.post(f"{url}/v1/chat/completions", data=payload) as response,
    ):
        if not response.ok:
            show_event(await response.json())
            return False
        async for line in response.content:
            if line.startswith(b"data: {") and show_event(orjson.loads(line[6:])) is None:
                return False
    return True


def show_event(event: Json) -> str | None:
    """Prints the event and returns its text, or None if the event is an error."""
    if "error" in event:
        print(f"\nThe request failed: {event['error']['message']}")
        return None
    text = "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    print(text, end="", flush=True)
    if usage := event.get("usage"):
        print(f"\n\n{usage['prompt_tokens']} tokens in, {usage['completion_tokens']} out.")
    return text


@contextlib.asynccontextmanager
async def _worker(role: str, flags: list[str]) -> AsyncIterator[str]:
    print(f"Starting the {role}r...", flush=True)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "epd_proxy", "worker", f"--role={role}", *flags),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield await _ready(process, role)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()


async def _ready(process: asyncio.subprocess.Process, role: str) -> str:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while process.stdout and (line := (await process.stdout.readline()).decode()):
                if line.startswith(READY):
                    return line.removeprefix(READY).strip()
    raise ConfigError(f"the {role}r did not start")
