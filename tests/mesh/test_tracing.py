"""One request is one trace, as a collector receives it over either protocol."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.mesh import TOKEN, WITH_TOKEN, greedy, serving
from tests.support.processes import eventually, free_ports

TRACE_ID, CLIENT_SPAN_ID = "ab" * 16, "cd" * 8
PROMPT = "a very private question"


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    server.stop(None)


@contextlib.contextmanager
def http_collector(exports):
    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        server.shutdown()


def spans_by_service(exports):
    found = {}
    for batch in (batch for export in list(exports) for batch in export.resource_spans):
        resource = {one.key: one.value.string_value for one in batch.resource.attributes}
        spans = found.setdefault(resource["service.name"], [])
        spans += [span for scope in batch.scope_spans for span in scope.spans]
    return found


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_a_trace_runs_from_the_client_to_every_rank(tied_model, collector):
    exports = []
    with collector(exports) as variables:
        variables |= WITH_TOKEN | {"OTEL_BSP_SCHEDULE_DELAY": "100"}
        with serving(tied_model, "-tp", 2, env=variables) as mesh:
            mesh.http("/health")
            headers = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN_ID}-01"}
            messages = [{"role": "user", "content": PROMPT}]
            mesh.openai().chat.completions.create(
                model=str(tied_model), messages=messages, max_tokens=5, extra_headers=headers
            )
            eventually(lambda: sum(map(len, spans_by_service(exports).values())) >= 4, "spans")
            log = mesh.serve.log

    spans = spans_by_service(exports)
    (router,), (scheduler,) = spans["shardmesh-router"], spans["shardmesh-scheduler"]
    ranks = spans["shardmesh-worker"]
    assert {span.trace_id.hex() for span in (router, scheduler, *ranks)} == {TRACE_ID}
    assert router.parent_span_id.hex() == CLIENT_SPAN_ID
    assert scheduler.parent_span_id == router.span_id
    assert [span.parent_span_id for span in ranks] == [scheduler.span_id] * 2
    assert sorted(span.attributes[0].value.int_value for span in ranks) == [0, 1]
    for secret in (PROMPT, TOKEN):
        assert secret not in f"{exports}{log}"


def test_a_dead_collector_holds_up_neither_requests_nor_the_exit(tied_model):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
    with serving(tied_model, env=variables) as mesh:
        assert len(mesh.client.generate("hi", greedy(5)).token_ids) == 5
    assert mesh.serve.process.returncode == 0
