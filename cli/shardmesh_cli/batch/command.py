"""The flags and the main loop of `shardmesh batch`."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import Progress, TextColumn

from shardmesh._mesh import PrivateMesh
from shardmesh_cli import flags
from shardmesh_cli.batch.records import read_records
from shardmesh_cli.batch.results import Results, open_results, rewriting
from shardmesh_cli.batch.rows import Defaults, rows_of
from shardmesh_cli.batch.sender import Router, Sender
from shardmesh_cli.extras import require_extra
from shardmesh_common.errors import OperatorError, require_range
from shardmesh_common.network.addresses import HTTP_PORT, LOOPBACK
from shardmesh_common.telemetry.logs import ProgressLog
from shardmesh_scheduler.settings import EngineSettings, first_name

_log = logging.getLogger(__name__)
_OTHER_ENDINGS = {".csv", ".tsv", ".json", ".parquet", ".xlsx", ".xls", ".gz", ".zip", ".yaml"}


def batch(
    input_file: Annotated[Path, Parameter(alias="-i")],
    *,
    output_file: Annotated[Path, Parameter(alias="-o")],
    base_url: str | None = None,
    model: str | None = None,
    chat: bool = False,
    embed: bool = False,
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    prompt_column: str = "prompt",
    retry_errors: bool = False,
    concurrency: int = 256,
    api_key: flags.ApiKey = None,
    ssl_ca_certs: flags.Authorities = None,
    ssl_client_certfile: flags.ClientCertificate = None,
    ssl_client_keyfile: flags.ClientKey = None,
    engine: flags.Engine = EngineSettings(),
    devices: flags.DeviceFlags = flags.DeviceFlags(),
    config: flags.Config = None,
) -> None:
    """Answer a file of requests. If it is stopped or killed, run the same command to resume.

    Parameters
    ----------
    input_file
        OpenAI's batch JSONL, plain JSONL, CSV with a column named prompt, or one prompt per line.
    output_file
        Where to write the results: one line per row, in order, in OpenAI's batch format.
    base_url
        A running router's HTTP address. Default: http://127.0.0.1:8000, unless --model is given.
    model
        Run this model for the batch. With --base-url: the model of rows that name none.
    chat
        Send each prompt as a user's message, through the chat template.
    embed
        Embed each prompt, with an embedding model.
    system
        A system prompt for rows without one. It implies --chat.
    temperature
        The temperature of rows that set none.
    max_tokens
        The max_tokens of rows that set none. Default: 16, or for a chat whatever fits the context.
    prompt_column
        The CSV column or JSON field that has the prompts.
    retry_errors
        Send the rows again whose results in the output file are errors, and replace those.
    concurrency
        The most requests in flight.
    """
    require_range("--concurrency", concurrency, 1, 4096)
    flags.check_api_key(api_key)
    identity = flags.client_identity(ssl_client_certfile, ssl_client_keyfile)
    if (ending := output_file.suffix.lower()) in _OTHER_ENDINGS:
        _log.warning("%s ends in %s, but results are written as JSON lines.", output_file, ending)
    name = first_name(engine.served_model_name, model or "") if base_url else ""
    given = {"temperature": temperature, "max_tokens": max_tokens}
    defaults = Defaults(chat, system, {k: v for k, v in given.items() if v is not None})
    with contextlib.ExitStack() as stack:
        try:
            raw = stack.enter_context(input_file.expanduser().open("rb"))
        except OSError as error:
            raise OperatorError(f"Cannot read {input_file}: {error.strerror}.") from None
        size = os.fstat(raw.fileno()).st_size
        rows = rows_of(read_records(input_file, raw, prompt_column), defaults, name, embeds=embed)
        results = stack.enter_context(open_results(path := output_file.expanduser()))
        if retry_errors and path.is_file():
            rows, results = results.with_kept(rows), stack.enter_context(rewriting(path))
        results.skip_done(rows)
        if results.written:
            _log.info("%s already has %d result(s).", output_file, results.written)
        while (first := next(rows, None)) and first.kept:  # perhaps no mesh is needed
            results.write(first, 0, {})
        if first:
            if model and not base_url:
                require_extra("server")
                arguments = [*flags.as_arguments(engine), *flags.as_arguments(devices)]
                mesh = PrivateMesh([f"--model={model}", *arguments])
                stack.callback(mesh.close)
                base_url, api_key, identity = str(mesh.http), mesh.api_key, None
            router = Router(base_url or f"{LOOPBACK}:{HTTP_PORT}", api_key, ssl_ca_certs, identity)
            if name:
                router.require_model(name)
            show = stack.enter_context(_progress(results, _count_lines(input_file) if size else 0))
            for row, reply in Sender(router, concurrency).replies(itertools.chain([first], rows)):
                results.write(row, *reply)
                show(row.line)
    summary = f"{output_file} has {results.written} result(s), {results.failed} of them errors."
    if results.failed == results.written:
        raise OperatorError(f"No row was answered. {summary}")
    _log.info("%s", summary)


def _count_lines(file: Path) -> int:
    with file.expanduser().open("rb") as raw:
        return sum(block.count(b"\n") for block in iter(lambda: raw.read(2**20), b""))


@contextlib.contextmanager
def _progress(results: Results, lines: int) -> Iterator[Callable[[int], object]]:
    """A bar on a terminal, and otherwise a line now and then."""
    if not sys.stderr.isatty():
        log = ProgressLog(_log, "The batch")
        yield lambda line: lines and log.update(min(1, line / lines))
        return
    counts = TextColumn("{task.fields[results].written} rows, {task.fields[results].failed} errors")
    with Progress(*Progress.get_default_columns(), counts, console=Console(stderr=True)) as bar:
        task = bar.add_task("Answering", total=lines or None, results=results)
        yield lambda line: bar.update(task, completed=line)
