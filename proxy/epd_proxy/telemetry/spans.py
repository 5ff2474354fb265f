"""OpenTelemetry spans, set up by the standard OTEL_* variables. Imported only when used.

Their attributes follow the semantic conventions for HTTP, RPC and generative AI.
"""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from yarl import URL

from epd_proxy.telemetry.metrics import Labels
from epd_proxy.telemetry.trace import Trace

Attributes = Mapping[str, str | int | bool | None]

_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/responses"), "chat"),
    **dict.fromkeys(("/v1/chat/completions/batch", "/cohere/v2/chat"), "chat"),
    **dict.fromkeys(("/v1/completions", "/inference/v1/generate", "/generate"), "text_completion"),
    **dict.fromkeys(
        ("/vllm.Inference/Generate", "/vllm.Inference/GenerateStream"), "text_completion"
    ),
    **dict.fromkeys(("/v1/embeddings", "/v2/embed"), "embeddings"),
}


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    def child(self, worker: Labels, resends: int) -> "Span":
        """A span for one call. It is named for the stage, since all stages call the same route."""
        fleet, stage, url = worker
        span = Span(
            self._tracer, self._tracer.start_span(stage, self._context, trace.SpanKind.CLIENT)
        )
        span.set({"epd.fleet": fleet, "epd.stage": stage, "epd.worker": url})
        span.set({"http.request.resend_count": resends or None})
        return span

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def sends(self, method: str, target: str) -> None:
        url = URL(target)
        self.set({"server.address": url.host, "server.port": url.port})
        self.set(_protocol(method, url.path) | ({"url.full": target} if method else {}))

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers, self._context)
        return headers

    def end_call(self, outcome: str) -> None:
        self.set({"epd.outcome": outcome})
        self._end(None if outcome in ("ok", "cancelled") else outcome)

    def end_request(self, ended: Trace) -> None:
        self.set({"http.response.status_code": ended.status, "epd.fleet": ended.fleet or ""})
        self.set({"epd.tenant": ended.tenant or None, "gen_ai.request.model": ended.model})
        if tokens := ended.tokens:
            self.set(
                {
                    "gen_ai.usage.input_tokens": tokens.prompt,
                    "gen_ai.usage.cache_read.input_tokens": tokens.cached,
                    "gen_ai.usage.output_tokens": tokens.output,
                }
            )
        self._end(str(ended.status) if ended.status >= 500 else None)

    def _end(self, error_type: str | None) -> None:
        if error_type:
            self.set({"error.type": error_type})
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Spans:
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "epd-proxy"}))
        self._provider = TracerProvider(resource=resource)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            found = entry_points(
                group="opentelemetry_traces_exporter", name=_exporter(name.strip())
            )
            if not found:
                raise ImportError(f"the exporter {_exporter(name)} is not installed")
            self._provider.add_span_processor(BatchSpanProcessor(next(iter(found)).load()()))
        self._tracer = self._provider.get_tracer("epd_proxy")

    def request(
        self, begun: Trace, headers: Mapping[str, str], method: str, attributes: Attributes
    ) -> Span:
        """`method` is empty for gRPC."""
        route, parent = begun.route, propagate.extract(headers, Context())
        name = f"{method} {route}" if method else route.lstrip("/")
        span = Span(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))
        span.set({**_protocol(method, route), **attributes, "http.route": route})
        span.set(
            {"epd.request_id": begun.request_id, "gen_ai.operation.name": _OPERATIONS.get(route)}
        )
        return span

    def close(self) -> None:
        self._provider.shutdown()


def _protocol(method: str, path: str) -> dict[str, str]:
    if method:
        return {"http.request.method": method}
    return {"rpc.system.name": "grpc", "rpc.method": path.lstrip("/")}


def _exporter(name: str) -> str:
    if name != "otlp":
        return name
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
    return "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
