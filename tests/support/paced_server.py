"""An OpenAI-compatible server whose delays are known, and whose faults can be chosen."""

import contextlib
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import PATIENCE

MODEL = "[red]<script>&\x1b[2J"


class PacedServer(ThreadingHTTPServer):
    first, gap = 0, 0  # seconds before the first token, and before each later one
    gathers = 1  # requests wait until this many are there
    key = None
    faults = ()  # one for each of the first requests
    request_queue_size = 64

    def __init__(self, **settings):
        super().__init__(("127.0.0.1", 0), _Handler)
        vars(self).update(settings)
        self.bodies, self.open, self.most_open = [], 0, 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.barrier = threading.Barrier(self.gathers, timeout=PATIENCE / 4)


@contextlib.contextmanager
def paced(certificate=None, **settings):
    with PacedServer(**settings) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate / "tls.crt", certificate / "tls.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.headers["Authorization"]
        if self.server.key and given != f"Bearer {self.server.key}":
            self._reply(401, {"error": {"message": f"{given} is wrong."}})
        else:
            self._reply(200, {"data": [{"id": MODEL}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            fault = dict(enumerate(server.faults)).get(len(server.bodies))
            server.bodies.append(body)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        server.barrier.wait()
        if fault == "refuse":
            return self._reply(429, {"error": {"message": MODEL}})
        self._reply(200)
        is_chat = "messages" in body
        if is_chat:
            self._event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for index in range(body["max_tokens"]):
            time.sleep(server.gap if index else server.first)
            self._event({"choices": [{"delta": {"content": "a"}} if is_chat else {"text": "a"}]})
            match fault:
                case "cut":
                    return None
                case "hang":
                    return server.closing.wait(PATIENCE)
                case "error":
                    return self._event({"error": {"message": "The group was lost."}})
                case "nonsense":
                    return self._event([1])
        with server.lock:
            server.open -= 1
        self._event({"choices": [{"text": "", "finish_reason": "length"}]})
        return self.wfile.write(b": a comment\n\ndata: [DONE]\n\n")

    def _reply(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())

    def _event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass
