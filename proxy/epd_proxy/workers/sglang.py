"""SGLang's own engine and routes, with a /generate that also takes precomputed input.

SGLang's processors read such input, but its schema for /generate refuses it, and JSON cannot carry
tensors. SGLang itself still checks and serves the rest of the request.
"""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.api_contract import generate_contract_error
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import kill_process_tree
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.wire.replies import loads_object
from epd_proxy.workers.precomputed import layout_of, take_precomputed

_REQUEST = TypeAdapter(GenerateReqInput)


def serve(flags: list[str], on_ready: Callable[[], None]) -> None:
    """`flags` are those of `sglang serve`."""
    load_plugins()
    # Without this flag, the engine dies on a batch that has both embeddings and pixels. The flag
    # has no other effect on a server that has no encoders.
    settings = prepare_server_args([*flags, "--enable-adaptive-dispatch-to-encoder"])
    settings.resolve_once()
    is_rust = os.environ.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y")
    is_split = settings.encoder_only or settings.language_only
    if is_rust or is_split or settings.tokenizer_worker_num > 1:
        raise ConfigError(
            "this worker extends SGLang's Python frontend in one process: leave out "
            "SGLANG_RUST_SERVER, --encoder-only, --language-only and --tokenizer-worker-num"
        )
    # The first route that matches is taken.
    http_server.app.router.routes.insert(0, Route("/generate", _generate, methods=["POST", "PUT"]))
    try:
        http_server.launch_server(settings, launch_callback=on_ready)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


async def _generate(request: Request) -> Any:
    try:
        parsed = await asyncio.to_thread(_parse, await request.body())
    except ProxyError as error:
        return JSONResponse({"error": {"message": error.message, "param": error.param}}, 400)
    return await http_server.serve_generate_request(parsed, request)


def _parse(raw: bytes) -> Any:
    if not (body := loads_object(raw)):
        raise ProxyError(400, "The request body must be a JSON object")
    model = http_server.get_global_state().tokenizer_manager.model_config
    precomputed = take_precomputed(body, layout_of(model.hf_config, model.context_len))
    if cause := generate_contract_error(body):
        raise ProxyError(400, cause)
    try:
        parsed = _REQUEST.validate_python(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise ProxyError(400, f"{'.'.join(map(str, first['loc'][:1]))}: {first['msg']}") from None
    for key, entry in precomputed.items():
        setattr(parsed, key, [entry])
    return parsed
