"""OTLP receivers and a reader of /metrics."""

import contextlib
import http.client
import http.server
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import PATIENCE, eventually


@dataclass
class Span:
    raw: object
    resource: dict
    children: list = field(default_factory=list)

    def __post_init__(self):
        self.name, self.attributes = self.raw.name, _plain(self.raw.attributes)
        self.has_failed = self.raw.status.code == self.raw.status.STATUS_CODE_ERROR
        self.seconds = (self.raw.end_time_unix_nano - self.raw.start_time_unix_nano) / 1e9

    def __getitem__(self, name):
        (only,) = self.named(name)
        return only

    def named(self, name):
        return [child for child in self.children if child.name == name]

    @property
    def names(self):
        return [child.name for child in self.children]

    def family(self):
        return [self, *(span for child in self.children for span in child.family())]


def _plain(attributes):
    def value(one):
        if one.HasField("array_value"):
            return list(map(value, one.array_value.values))
        return getattr(one, one.WhichOneof("value"))

    return {one.key: value(one.value) for one in attributes}


class Collector:
    def __init__(self):
        self.exports = []
        self.env = {"OTEL_BSP_SCHEDULE_DELAY": "50"}

    def roots(self):
        """The spans whose parents are not here, each with its children in order of time."""
        spans = {
            span.span_id: Span(span, _plain(batch.resource.attributes))
            for export in list(self.exports)
            for batch in export.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        }
        roots = []
        for span in sorted(spans.values(), key=lambda one: one.raw.start_time_unix_nano):
            parent = spans.get(span.raw.parent_span_id)
            (parent.children if parent else roots).append(span)
        return roots

    def trace(self, trace_id, schedules=1):
        """Wait until it is one tree, with this many visits to a scheduler."""

        def whole():
            roots = [root for root in self.roots() if root.raw.trace_id.hex() == trace_id]
            if len(roots) == 1 and "validate" in roots[0].names:
                names = [span.name for span in roots[0].family()]
                return names.count("schedule") >= schedules and roots[0]
            return None

        return eventually(whole, f"the trace {trace_id}", seconds=20)


@contextlib.contextmanager
def grpc_collector():
    collector = Collector()

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            collector.exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
    try:
        yield collector
    finally:
        server.stop(None)


@contextlib.contextmanager
def http_collector():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        collector.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        try:
            yield collector
        finally:
            server.shutdown()


def get(port, path, method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    with contextlib.closing(connection):
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Metrics:
    def __init__(self, port):
        status, self.text = get(port, "/metrics")
        assert status == 200
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == f"shardmesh_{name}" and labels.items() <= sample.labels.items()
        )


def promtool(*arguments, input=""):
    if not shutil.which("promtool"):
        pytest.skip("promtool is missing. Debian's prometheus package has it.")
    result = subprocess.run(
        ["promtool", *map(str, arguments)], input=input, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout + result.stderr
