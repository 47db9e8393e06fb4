"""Start a mesh with two ranks, stream an answer through the SDK, and stop the mesh again."""

import socket
import subprocess
import sys
import time
from pathlib import Path

from shardmesh import Client, DeadlineExceededError, SamplingParams, UnavailableError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in a few sentences why the sky is blue."


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def wait_for_mesh(client: Client, serve: subprocess.Popen[bytes]) -> None:
    while serve.poll() is None:
        try:
            return client.wait_until_ready(timeout=1)
        except (DeadlineExceededError, UnavailableError):
            continue
    sys.exit("The mesh did not start. Its own message is above.")


def stream_answer(client: Client) -> None:
    print(f"\n> {QUESTION}\n", flush=True)
    messages = [{"role": "user", "content": QUESTION}]
    started = time.perf_counter()
    arrivals = []  # the time of each token
    for chunk in client.stream(messages, SamplingParams(temperature=0, max_tokens=128)):
        print(chunk.text, end="", flush=True)
        arrivals += [time.perf_counter() - started] * len(chunk.token_ids)
    print(
        f"\n\n{len(arrivals)} tokens: the first after {arrivals[0] * 1000:.0f} ms, "
        f"then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens a second."
    )


def main() -> None:
    shardmesh = str(Path(sys.executable).with_name("shardmesh"))
    http, grpc, scheduler = free_ports(3)
    ports = [f"--port={http}", f"--grpc-port={grpc}", f"--scheduler-port={scheduler}"]
    with subprocess.Popen([shardmesh, "serve", MODEL, "-tp", "2", "--device=cpu", *ports]) as serve:
        try:
            with Client(f"127.0.0.1:{grpc}") as client:
                wait_for_mesh(client, serve)
                subprocess.run([shardmesh, "status", f"--scheduler=127.0.0.1:{scheduler}"])
                stream_answer(client)
        finally:
            serve.terminate()


if __name__ == "__main__":
    main()
