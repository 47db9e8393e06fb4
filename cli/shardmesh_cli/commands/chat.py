"""`shardmesh chat`: a conversation in the terminal."""

import contextlib
import re
import sys

from shardmesh import Client, InvalidRequestError, SamplingParams
from shardmesh_cli import flags
from shardmesh_common.network.addresses import GRPC_PORT, LOOPBACK, Address
from shardmesh_scheduler.settings import first_name

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    *,
    router: str = f"{LOOPBACK}:{GRPC_PORT}",
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    served_model_name: str = "",
    api_key: flags.ApiKey = None,
    tls: bool = False,
    ssl_ca_certs: flags.Authorities = None,
    ssl_client_certfile: flags.ClientCertificate = None,
    ssl_client_keyfile: flags.ClientKey = None,
    config: flags.Config = None,
) -> None:
    """Talk to the served model, a line at a time. Ctrl-C cuts an answer short, Ctrl-D leaves.

    Parameters
    ----------
    router
        The router's gRPC address, as HOST:PORT.
    system
        A system prompt.
    temperature
        From 0, which is greedy, to 2. Default: the model's, or 1.
    max_tokens
        The most tokens of each answer.
    served_model_name
        Which model to ask, if the router has several.
    tls
        Connect to the router over TLS. --ssl-ca-certs and a client certificate imply it.
    """
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    messages = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    flags.check_api_key(api_key)
    address = str(Address.parse(router, "--router"))
    with Client(
        address,
        model=first_name(served_model_name),
        api_key=api_key,
        tls=ssl_ca_certs or tls,
        tls_identity=flags.client_identity(ssl_client_certfile, ssl_client_keyfile),
    ) as client:
        model = client.model_info(timeout=10)
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives input() editing and history)
            print(f"Chatting with {model.name}. Ctrl-D leaves.")
        while (line := _ask("> " if interactive else "")) is not None:
            if not line.strip():
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _answer(client, asked, params)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except InvalidRequestError as error:
                if not interactive:
                    raise
                print(f"Error: {error}", file=sys.stderr)


def _ask(prompt: str) -> str | None:
    try:
        return input(prompt)
    except EOFError:
        return None


def _answer(client: Client, messages: list[dict[str, str]], params: SamplingParams) -> str:
    text = ""
    chunks = client.stream(messages, params)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(chunks):
        for chunk in chunks:
            text += chunk.text
            print(_TERMINAL_CONTROLS.sub("", chunk.reasoning), end="", file=sys.stderr, flush=True)
            print(_TERMINAL_CONTROLS.sub("", chunk.text), end="", flush=True)
    print()
    return text
