"""Whether a worker has as many data-parallel ranks as its `dp_size` says."""

import orjson

from epd_proxy.checking.trials import Verdict
from epd_proxy.errors import ProxyError
from epd_proxy.fleet.broadcast import key_from_environment
from epd_proxy.fleet.calls import Call, Calls
from epd_proxy.fleet.leases import Target
from epd_proxy.fleet.pool import Pool
from epd_proxy.fleet.worker import WorkerState
from epd_proxy.wire.apis.chat import Chat

_ANSWER_SECONDS = 30


async def try_last_rank(
    calls: Calls, pool: Pool, worker: WorkerState, model: str
) -> Verdict | None:
    """Calls the last rank directly, since other trials would reach it only by chance."""
    size, key = worker.config.dp_size, key_from_environment()
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    try:
        with Call(calls, Target(pool, worker, size - 1), _ANSWER_SECONDS, None) as call:
            headers = {"Authorization": key} if key else {}
            reply = await call.send(worker.endpoints[Chat.path], headers, [orjson.dumps(body)])
            await reply.read()
    except ProxyError as error:
        if "rank" in error.message.lower():  # The trials explain any other fault.
            advice = "Set dp_size to this worker's --data-parallel-size."
            return Verdict("FAIL", f"dp_size {size} is too large: {error.message}", advice)
    return None
