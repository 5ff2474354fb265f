"""Records what a proxy in this process sends to workers, and their whole replies."""

import json
from contextlib import contextmanager
from unittest.mock import patch

from epd_proxy.fleet.transport.http import Response, Transport


@contextmanager
def recording():
    """Yields the list of POST calls, in the order in which they began."""
    hops, by_response = [], {}
    start, body = Transport.start, Response.body

    def started(transport, endpoint, headers, pieces, *args):
        response = start(transport, endpoint, headers, pieces, *args)
        if pieces and not headers.get("X-Request-Id", "").startswith("epd-probe-"):
            rank = headers.get("X-data-parallel-rank")
            path, data = endpoint.opening.split()[0], b"".join(pieces)
            request = {"path": path, "body": None if "/audio/" in path else json.loads(data)}
            hops.append({"url": f"http://{endpoint.address}", "rank": rank, "request": request})
            by_response[response] = hops[-1]
        return response

    def read(response):
        data = body(response)
        if data and response in by_response:
            by_response[response]["response"] = {
                "status": response.status,
                "body": json.loads(data),
            }
        return data

    with patch.object(Transport, "start", started), patch.object(Response, "body", read):
        yield hops


def by_stage(hops, pools):
    """The same calls, each with its stage in place of its worker's address."""
    stages = {
        worker if isinstance(worker, str) else worker["url"]: stage
        for stage, workers in pools.items()
        for worker in workers
    }
    return [{"hop": stages[hop["url"]], **{k: hop[k] for k in hop if k != "url"}} for hop in hops]
