"""What a client's headers, or its gRPC metadata, contribute to the calls to workers."""

import os
import re
from collections.abc import Mapping

# A list, not everything: workers also read headers that clients must not set.
_PASSED_ON = ("traceparent", "tracestate", "baggage", "X-Session-ID", "X-Vllm-Priority")
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def request_id_from(given: str | None) -> str:
    return given if given and _REQUEST_ID.fullmatch(given) else os.urandom(16).hex()


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name in _PASSED_ON if (value := headers.get(name)) and value.isascii()}
