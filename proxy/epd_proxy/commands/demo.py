"""epd-proxy demo"""

import argparse
import asyncio
import itertools
import json
import logging
import mimetypes
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import aiohttp
import pybase64
import uvloop

from epd_proxy.commands.model_demo import real_fleet, show_event, stream_answer
from epd_proxy.commands.values import json_object
from epd_proxy.config import load_config
from epd_proxy.errors import ConfigError
from epd_proxy.front.lifecycle.embedded import Proxy
from epd_proxy.testing import Fault, SimulatedFleet, SimulatedWorker, picture
from epd_proxy.wire.body import Json

_QUESTION = "What is in this picture?"
_HALF_TOKENS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", metavar="FILE", type=Path, help="a picture of your own (a generated one)"
    )
    parser.add_argument(
        "--model", metavar="NAME_OR_DIR", help="run this model on real workers (simulated ones)"
    )
    parser.add_argument(
        "--mm-processor-kwargs",
        metavar="JSON",
        type=json_object,
        help="options for the model's processor (none)",
    )
    parser.add_argument("--keep", action="store_true", help="go on serving until Ctrl-C")
    parser.add_argument("--port", type=int, default=0, help="the proxy's port (any free one)")


def run(args: argparse.Namespace) -> int:
    if args.mm_processor_kwargs is not None and not args.model:
        raise ConfigError("--mm-processor-kwargs is for real workers, so it needs --model")
    image = _data_url(args.image) if args.image else picture(width=512, height=384)
    if not args.model:
        return uvloop.run(_demo(image, args.port, keep=args.keep))
    try:
        return uvloop.run(_model_demo(image, args))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM


def _data_url(file: Path) -> str:
    try:
        data = pybase64.b64encode_as_string(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"--image {file}: {error.strerror}") from None
    return f"data:{mimetypes.guess_type(file)[0] or 'image/png'};base64,{data}"


def _chat(image: str) -> Json:
    parts = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "text", "text": _QUESTION},
    ]
    return {"model": "m", "messages": [{"role": "user", "content": parts}], "max_tokens": 8}


async def _demo(image: str, port: int, *, keep: bool) -> int:
    print("The workers are simulated: they speak vLLM's protocol, but no model runs.\n")
    async with SimulatedFleet(encoders=2, prefills=1, decoders=2) as fleet:
        settings = fleet.config()
        settings["fleets"]["sim"]["resume_streams"] = True
        listen = {"host": "127.0.0.1", "port": 0}
        config = load_config({"listen": listen | {"port": port}, **settings})
        async with Proxy(config) as proxy, aiohttp.ClientSession() as session:
            is_right = await _show_request(session, proxy.url, fleet, json.dumps(_chat(image)))
            # A second proxy sees the kill, so that the proxy for --keep ejects no worker.
            async with Proxy(load_config({"listen": listen, **settings})) as other:
                is_right = is_right and await _show_resume(session, other.url, fleet, _chat(image))
            if keep:
                switching = asyncio.create_task(_switch_on_signal(fleet.decoders[0]))
                try:
                    await _keep_serving(
                        proxy.url, f"kill -USR1 {os.getpid()}  # kills a worker, or revives it"
                    )
                finally:
                    switching.cancel()
    return 0 if is_right else 1


async def _model_demo(image: str, args: argparse.Namespace) -> int:
    async with real_fleet(args.model, args.mm_processor_kwargs, args.port) as url:
        print(f"\n{_QUESTION}", flush=True)
        is_served = await stream_answer(url, _chat(image))
        if args.keep:
            await _keep_serving(url)
    return 0 if is_served else 1


async def _show_request(
    session: aiohttp.ClientSession, url: str, fleet: SimulatedFleet, body: str
) -> bool:
    answer, is_served = await _ask(session, url, body)
    if not is_served:
        print(f"The request was refused: {answer}")
        return False
    print(f"client  -> proxy    {len(body):>11,} bytes  a picture and {_QUESTION!r}")
    _show_stage("encoder", fleet.encoders)
    _show_stage("prefill", fleet.prefills)
    size = _show_stage("decode", fleet.decoders)
    print(f"\nThe decoder's request is {size / len(body):.2%} of the size of the client's.")
    plain, _ = await _ask(session, fleet.plain.url, body)
    print(f"Answer through the proxy:     {answer!r}\nAnswer from one plain server: {plain!r}")
    await _ask(session, url, body)
    calls = sum(len(encoder.requests) for encoder in fleet.encoders)
    print(f"Encoder calls after asking twice: {calls}")
    return answer == plain


async def _show_resume(
    session: aiohttp.ClientSession, url: str, fleet: SimulatedFleet, chat: Json
) -> bool:
    chat, said = chat | {"max_tokens": 2 * _HALF_TOKENS}, ""
    for worker in fleet.decoders:  # The chosen decoder hangs in mid-answer until it is killed.
        worker.inject(Fault(hang=True, after_tokens=_HALF_TOKENS, only='"stream"'))
    print("\nA streamed answer:     ", end="", flush=True)
    logging.disable(logging.WARNING)  # The proxy's report of the kill would land in mid-line.
    payload = aiohttp.BytesPayload(json.dumps(chat | {"stream": True}).encode())
    async with session.post(f"{url}/v1/chat/completions", data=payload) as response:
        async for line in response.content:
            text = show_event(json.loads(line[6:])) if line.startswith(b"data: {") else ""
            said += text or ""
            if text and len(said) == _HALF_TOKENS:
                killed = next(worker for worker in fleet.decoders if worker.active)
                for worker in fleet.decoders:
                    worker.heal()
                print(" [its decoder is killed] ", end="", flush=True)
                await killed.stop()
    await killed.start()
    logging.disable(logging.NOTSET)
    plain, _ = await _ask(session, fleet.plain.url, json.dumps(chat))
    print(f"\nFrom one plain server: {plain}")
    return said == plain


async def _ask(session: aiohttp.ClientSession, url: str, body: str) -> tuple[str, bool]:
    payload = aiohttp.BytesPayload(body.encode(), content_type="application/json")
    async with session.post(f"{url}/v1/chat/completions", data=payload) as response:
        reply = await response.json()
    if response.ok:
        return reply["choices"][0]["message"]["content"], True
    return reply["error"]["message"], False


def _show_stage(name: str, workers: list[SimulatedWorker]) -> int:
    record = next(worker.requests[0] for worker in workers if len(worker.requests))
    part = json.dumps(record.body["messages"][0]["content"][0])
    shortened = re.sub(r"([\w+/]{8})[\w+/=]{24,}", r"\1...", part)
    print(f"proxy   -> {name:<8} {len(record.raw):>11,} bytes  {shortened}")
    return len(record.raw)


async def _switch_on_signal(worker: SimulatedWorker) -> None:
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
    for switch, state in itertools.cycle([(worker.stop, "dead"), (worker.start, "back")]):
        await asked.wait()
        asked.clear()
        await switch()
        print(f"{worker.url} is {state}", flush=True)


async def _keep_serving(url: str, *more_commands: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    body = shlex.quote(json.dumps(_chat(picture(width=4, height=4))))
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {body}"
    bench = f"{shlex.quote(sys.executable)} -m epd_proxy bench --url {url} --repeat-share 0.5"
    await asyncio.sleep(0)  # Lets the SIGUSR1 handler be installed before its command is printed.
    print(f"\nServing at {url} until Ctrl-C. Watch {url}/status and /metrics, and try:")
    print("", curl, bench, *more_commands, sep="\n", flush=True)
    await stop.wait()
