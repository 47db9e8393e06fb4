"""A model hub on loopback that has one model, and sends its weights slowly."""

import contextlib
import functools
import hashlib
import http.server
import json
import re
import shutil
import threading
import time

import hf_xet
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from tests.support.xet import reconstruction, xorb

NAME, COMMIT = "org/model", "a1" * 20


def save_in_shards(source, folder, max_shard_size=20_000, **options):
    """A copy of a model whose weights are in many files with an index, as large ones are."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    save_torch_state_dict(tensors, folder, max_shard_size=max_shard_size, **options)
    return folder


@contextlib.contextmanager
def hub_with(
    folder,
    listener=None,
    wait_for_weights=lambda: time.sleep(0.6),
    *,
    name=NAME,
    xet=True,
    refusal=lambda method, path: None,
):
    """Yields the hub's address, and the names of the files that it has sent whole.

    With `xet` it offers weights through Xet storage, as the real hub does, so that a client with
    default settings ends with them in its shared store. `refusal` may give a status and headers.
    """
    sent, by_xet_hash = [], {}

    @functools.cache
    def content_of(file):
        return (folder / file).read_bytes()

    @functools.cache
    def headers_of(file):
        if not file.endswith((".safetensors", ".bin")):  # git holds it
            return {"ETag": f'"{hashlib.sha1(content_of(file)).hexdigest()}"'}
        headers = {"ETag": f'"{hashlib.sha256(content_of(file)).hexdigest()}"'}
        if xet:
            headers["X-Xet-Hash"] = hf_xet.hash_files([str(folder / file)])[0].hash
            by_xet_hash[headers["X-Xet-Hash"]] = file
        return headers

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.here = f"http://{self.headers['Host']}"
            last = self.path.rpartition("/")[2]
            within = self.path.partition("/resolve/")[2].partition("/")[2]
            part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            part = part and (int(part[1]), int(part[2]))
            if refused := refusal(self.command, self.path):
                self.reply(refused[0], b"", refused[1])
            elif self.path == "/xet-read-token":
                access = {"X-Xet-Cas-Url": self.here, "X-Xet-Access-Token": "anyone"}
                self.reply(200, b"{}", access | {"X-Xet-Token-Expiration": 2**32})
            elif self.path.startswith("/v1/reconstructions/"):
                self.describe(by_xet_hash[last], *part or (0, 2**62))
            elif self.path.startswith("/xorbs/"):
                file = by_xet_hash[self.path.split("/")[2]]
                if last == "0":
                    self.begin(file)
                self.reply(206, xorb(content_of(file), int(last)))
            elif self.path.startswith(f"/api/models/{name}"):
                files = [{"rfilename": str(x.relative_to(folder))} for x in folder.rglob("*.*")]
                self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())
            elif self.path.startswith(f"/{name}/resolve/") and (folder / within).is_file():
                self.resolve(within, part)
            else:
                self.reply(404, b"")

        do_HEAD = do_GET

        def resolve(self, file, part):
            if part:
                self.reply(206, content_of(file)[part[0] : part[1] + 1])
                return
            if self.command == "GET":
                self.begin(file)
            link = {"Link": f'<{self.here}/xet-read-token>; rel="xet-auth"'}
            self.reply(200, content_of(file), headers_of(file) | link)

        def describe(self, file, first, last):
            if first >= len(content_of(file)):
                self.reply(416, b"")
                return
            url = f"{self.here}/xorbs/{headers_of(file)['X-Xet-Hash']}"
            self.reply(200, json.dumps(reconstruction(content_of(file), first, last, url)).encode())

        def begin(self, file):
            sent.append(file)
            if file.endswith(".safetensors"):
                wait_for_weights()

        def reply(self, status, body, headers=None):
            self.send_response(status)
            always = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
            for header, value in (always | (headers or {})).items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        if listener:
            server.socket.close()
            server.socket = listener
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()
