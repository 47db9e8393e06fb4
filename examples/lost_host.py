"""Stream from a model that is split over two workers, and kill one of them for good.

The workers run on this machine, and stand for two hosts.
"""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardmesh import Client, SamplingParams

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDMESH = str(Path(sys.executable).with_name("shardmesh"))
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
PARAMS = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)


def main(services: contextlib.ExitStack) -> None:
    def start(*arguments: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen([SHARDMESH, *arguments], stderr=log)
        services.enter_context(process)
        services.callback(process.terminate)
        return process

    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        http, grpc, port = (one.getsockname()[1] for one in sockets)
    log = services.enter_context(tempfile.NamedTemporaryFile(suffix=".log", delete=False))  # noqa: SIM115
    scheduler = f"127.0.0.1:{port}"
    start("scheduler", MODEL, "-tp", "2", f"--listen={scheduler}")
    workers = [start("worker", f"--scheduler={scheduler}", "--device=cpu") for _ in range(2)]
    start("router", f"--scheduler={scheduler}", f"--port={http}", f"--grpc-port={grpc}")
    client = services.enter_context(Client(f"127.0.0.1:{grpc}"))
    print(f"Starting. The services write to {log.name}.\n", flush=True)
    client.wait_until_ready(timeout=600)
    undisturbed = client.generate(MESSAGES, PARAMS).token_ids

    tokens: list[int] = []
    last = time.monotonic()
    for chunk in client.stream(MESSAGES, PARAMS):
        if (pause := time.monotonic() - last) > 1:
            print(f" [{pause:.1f} s later]", end="")
        print(chunk.text, end="", flush=True)
        tokens, last = [*tokens, *chunk.token_ids], time.monotonic()
        if len(tokens) >= 15 and workers[1].poll() is None:
            workers[1].kill()
            workers[1].wait()
            print(" [a worker is killed]", end="", flush=True)

    print(f"\n\nThe same tokens as without the fault: {tokens == undisturbed}")
    status = subprocess.check_output([SHARDMESH, "status", f"--scheduler={scheduler}", "--json"])
    for diagnosis in json.loads(status)["diagnoses"]:
        print(f"{diagnosis['code']}: {diagnosis['message']}")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(stack)
