"""OpenTelemetry spans, set up by the standard OTEL_* variables. Imported only when used."""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from epd_proxy.telemetry.metrics import Labels


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())

    def child(self, worker: Labels) -> "Span":
        fleet, stage, url = worker
        attributes = {"epd.fleet": fleet, "epd.worker": url}
        span = self._tracer.start_span(stage, self._context, trace.SpanKind.CLIENT, attributes)
        return Span(self._tracer, span)

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers, self._context)
        return headers

    def end_call(self, outcome: str) -> None:
        self._span.set_attribute("epd.outcome", outcome)
        self._end(is_error=outcome not in ("ok", "cancelled"))

    def end_request(self, status: int, fleet: str | None) -> None:
        self._span.set_attributes({"http.response.status_code": status, "epd.fleet": fleet or ""})
        self._end(is_error=status >= 500)

    def _end(self, *, is_error: bool) -> None:
        if is_error:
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

    def request(self, route: str, request_id: str, headers: Mapping[str, str]) -> Span:
        parent = propagate.extract(headers, Context())
        attributes = {"http.route": route, "epd.request_id": request_id}
        span = self._tracer.start_span(f"POST {route}", parent, trace.SpanKind.SERVER, attributes)
        return Span(self._tracer, span)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(name: str) -> str:
    if name != "otlp":
        return name
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
    return "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
