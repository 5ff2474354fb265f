"""Our HTTP client against another server's framing, keep-alive and early replies."""

import asyncio
import os
import shutil
import socket
from contextlib import asynccontextmanager

import pytest

from epd_proxy.testing import SimulatedFleet
from tests.support import assert_right, chat, fleet_of, image, proxy_for, until

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@asynccontextmanager
async def nginx_before(worker, home, settings):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (home / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; client_max_body_size 4m; keepalive_requests 3; {settings}
            {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {worker.url}; }} }}
        }}""")
    process = await asyncio.create_subprocess_exec(
        NGINX, "-p", home, "-c", "nginx.conf", "-e", "log"
    )
    try:
        await until(lambda: accepts(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        await process.wait()


@pytest.mark.parametrize("settings", ["proxy_buffering off;", "chunked_transfer_encoding off;"])
async def test_answers_and_an_early_413(tmp_path, settings):
    async with (
        SimulatedFleet() as fleet,
        nginx_before(fleet.plain, tmp_path, settings) as url,
        proxy_for(fleet_of(decode=url) | {"retries": {"per_request": 0}}) as client,
    ):
        assert (await client.post(chat(text="x" * 2**25))).status == 413
        for seed in range(8):
            await assert_right(
                client, fleet, chat(image(seed, 100 * seed + 8), stream=seed % 2 == 0)
            )
