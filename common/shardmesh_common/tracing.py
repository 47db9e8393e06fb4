"""OpenTelemetry traces, exported when the standard variables ask for it."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from opentelemetry import propagate, trace
from opentelemetry.util.types import Attributes

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_log = logging.getLogger(__name__)
_tracer = trace.get_tracer("shardmesh")
# A dead collector must not hold up a shutdown.
_FLUSH_SECONDS = 1.5


def start_span(name: str, parent: Mapping[str, str], attributes: Attributes = None) -> trace.Span:
    """Start the server's side of a hop, under the context that the caller sent."""
    context = propagate.extract(parent)
    return _tracer.start_span(name, context, trace.SpanKind.SERVER, attributes)


def context_of(span: trace.Span) -> dict[str, str]:
    """What the next hop needs to continue the trace."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(span))
    return carrier


def _setting(name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _exporter() -> "SpanExporter | None":
    endpoint = _setting("ENDPOINT")
    kind = os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or ("otlp" if endpoint else "none")
    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if kind != "otlp":
        if kind != "none":
            _log.warning("Not tracing: OTEL_TRACES_EXPORTER must be otlp, console or none.")
        return None
    looks_like_http = ":4318" in endpoint or endpoint.endswith("/v1/traces")
    if (_setting("PROTOCOL") or ("http" if looks_like_http else "grpc")) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


@contextlib.contextmanager
def exporting_traces(service: str) -> Iterator[None]:
    exporter = _exporter()
    if exporter is None:
        yield
        return

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    identity = {
        "service.name": f"shardmesh-{service}",
        "service.instance.id": f"{socket.gethostname()}-{os.getpid()}",
    }
    resource = Resource.create(identity).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
