#!/usr/bin/env python3
"""Text requests a second, by the number of proxy processes.

The load and the worker only exchange fixed bytes, so that the proxy gets most of the cores.
"""

import argparse
import asyncio
import os
import time
from pathlib import Path

import uvloop
from harness import script
from harness.overhead import Workload, machine
from harness.peers import OURS
from harness.processes import HOST, BenchError, Server
from harness.tables import shown, spread, table

CONNECTIONS_PER_PROCESS = 32
BODY = Workload("text", 0).body()
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: p\r\nContent-Length: %d\r\n\r\n" % len(BODY)
ANSWER = b'{"choices":[{"message":{"content":"Nothing."}}]}'
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER)


class _Side(asyncio.Protocol):
    """Messages this small arrive whole, so neither side parses them."""

    def connection_made(self, transport):
        self.transport = transport


class Worker(_Side):
    def data_received(self, data):
        self.transport.write(REPLY)


class User(_Side):
    answered = 0
    wrong = None

    def data_received(self, data):
        if data.endswith(ANSWER):
            self.answered += 1
            self.transport.write(HEAD + BODY)
        else:
            self.wrong = data


async def load(proxy: Server, connections: int, seconds: float) -> dict[str, float]:
    loop = asyncio.get_running_loop()
    users = [(await loop.create_connection(User, HOST, proxy.port))[1] for _ in range(connections)]
    for user in users:
        user.transport.write(HEAD + BODY)

    async def reading(after: float) -> tuple[float, ...]:
        await asyncio.sleep(after)
        answered = sum(user.answered for user in users)
        return answered, time.monotonic(), proxy.cpu_seconds(), time.process_time()

    start, end = await reading(seconds / 2), await reading(seconds)
    for user in users:
        user.transport.abort()
    answered, took, theirs, ours = (b - a for a, b in zip(start, end, strict=True))
    if (wrong := next((user.wrong for user in users if user.wrong), None)) or not answered:
        raise BenchError(f"{proxy.name} gave a wrong reply or none: {wrong!r}")
    return {"rate": answered / took, "proxy_cores": theirs / took, "load_cores": ours / took}


async def trial(processes: int, seconds: float) -> dict[str, float]:
    async with await asyncio.get_running_loop().create_server(Worker, HOST, 0) as worker:
        url = f"http://{HOST}:{worker.sockets[0].getsockname()[1]}"
        serving = OURS.serve([url], [url], "--processes", str(processes))
        # The proxy starts in a thread, since the worker on this loop must answer its probes.
        proxy = await asyncio.to_thread(serving.__enter__)
        try:
            return await load(proxy, CONNECTIONS_PER_PROCESS * processes, seconds)
        finally:
            serving.__exit__(None, None, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--processes", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    add("--rounds", type=int, default=5, help="default: 5")
    add("--seconds", type=float, default=3, help="of each measurement; default: 3")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if min(*args.processes, args.rounds, args.seconds) <= 0:
        parser.error("--processes, --rounds and --seconds must be positive")
    runs: dict[int, list[dict[str, float]]] = {count: [] for count in args.processes}
    for _ in range(args.rounds):
        for count, rounds in runs.items():
            rounds.append(run := uvloop.run(trial(count, args.seconds)))
            run["gain"] = run["rate"] / runs[args.processes[0]][-1]["rate"]
    figures = {
        count: {key: spread([run[key] for run in rounds]) for key in rounds[0]}
        for count, rounds in runs.items()
    }
    columns = {"rate": 0, "gain": 2, "proxy_cores": 2, "load_cores": 2}
    rows = [[str(n), *(shown(f[key], d) for key, d in columns.items())] for n, f in figures.items()]
    header = ["processes", "requests a second", "over the first", "proxy's cores", "load's cores"]
    print(table(header, rows))
    script.save({"machine": machine(), "processes": figures}, args.json)


if __name__ == "__main__":
    script.run(main)
