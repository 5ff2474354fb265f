"""The least that a proxy on aiohttp's server can do: `python bare.py PORT DECODER_PORT`.

One hop, with no parsing, routing, deadline, retry or metric. It serves only as a baseline.
"""

import asyncio
import sys

import httptools
import uvloop
from aiohttp import web

HOST = "127.0.0.1"


class Upstream(asyncio.Protocol):
    """Copies a reply to the client as it comes, head and framing included."""

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)

    def data_received(self, data):
        self.client.write(data)
        self.parser.feed_data(data)

    def on_message_complete(self):
        self.ended.set_result(None)


class Written(web.StreamResponse):
    keep_alive = True

    async def prepare(self, request):
        pass

    async def write_eof(self, data=b""):
        pass


async def main(port: int, decoder_port: int) -> None:
    loop, idle, written = asyncio.get_running_loop(), [], Written()

    async def handle(request):
        if request.method == "GET":
            return web.Response()
        body = await request.content.read()
        if not idle:
            idle.append((await loop.create_connection(Upstream, HOST, decoder_port))[1])
        upstream = idle.pop()
        upstream.client, upstream.ended = request.transport, loop.create_future()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: w\r\nContent-Length: %d\r\n\r\n"
        upstream.transport.writelines([head % len(body), body])
        await upstream.ended
        idle.append(upstream)
        return written

    server = await loop.create_server(web.Server(handle, access_log=None), HOST, port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))
