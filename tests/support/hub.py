"""A model hub on loopback that has one model, and sends its weights slowly."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time

NAME, COMMIT = "org/model", "a1" * 20


@contextlib.contextmanager
def hub_with(folder, listener=None, wait_for_weights=lambda: time.sleep(0.6)):
    """Yields the hub's address, and the names of the files that it has sent whole."""
    sent = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if self.path.startswith(f"/api/models/{NAME}"):
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
            elif self.path.startswith(f"/{NAME}/resolve/") and (folder / name).is_file():
                if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    content = (folder / name).read_bytes()
                    self.reply(206, content[int(part[1]) : int(part[2]) + 1])
                    return
                if self.command == "GET":
                    sent.append(name)
                    if name.endswith(".safetensors"):
                        wait_for_weights()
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
        if listener:
            server.socket.close()
            server.socket = listener
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()
