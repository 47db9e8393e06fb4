"""A model hub on loopback that has one model, and sends its weights slowly."""

import contextlib
import hashlib
import http.server
import json
import threading
import time

NAME, COMMIT = "org/model", "a1" * 20


@contextlib.contextmanager
def hub_with(folder):
    """Yields the hub's address, and the names of the files that it has sent."""
    sent = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if self.path.startswith(f"/api/models/{NAME}"):
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
            elif self.path.startswith(f"/{NAME}/resolve/") and (folder / name).is_file():
                if self.command == "GET":
                    sent.append(name)
                    time.sleep(0.6 * name.endswith(".safetensors"))
                self.reply(200, (folder / name).read_bytes())
            else:
                self.reply(404, b"")

        do_HEAD = do_GET

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()
