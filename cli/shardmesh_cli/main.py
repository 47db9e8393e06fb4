"""Parses the command line, and turns an operator's mistake into a message."""

import functools
import gc
import importlib.metadata
import io
import sys
from collections.abc import Callable

from cyclopts import App, Parameter

from shardmesh import ShardmeshError
from shardmesh_cli.arguments.command_line import translate
from shardmesh_cli.arguments.review import review
from shardmesh_cli.batch.command import batch
from shardmesh_cli.bench.command import bench
from shardmesh_cli.commands.chat import chat
from shardmesh_cli.commands.plan import plan
from shardmesh_cli.commands.ray_cell import ray
from shardmesh_cli.commands.serve import serve
from shardmesh_cli.commands.services import router, scheduler, worker
from shardmesh_cli.commands.status import status
from shardmesh_cli.doctor.command import doctor
from shardmesh_common import lifeline
from shardmesh_common.errors import OperatorError, Problems
from shardmesh_common.telemetry.logs import configure_logging, log_queue, printable
from shardmesh_models.errors import ModelError

_COMMANDS: list[Callable[..., None]] = [
    serve,
    scheduler,
    worker,
    router,
    ray,
    status,
    doctor,
    plan,
    chat,
    batch,
    bench,
]


def create_app(problems: Problems | None = None) -> App:
    app = App(
        name="shardmesh",
        help="Serve large language models split across devices and hosts.",
        help_epilogue="Every flag is also SHARDMESH_<FLAG> in the environment, "
        "and a key of the --config file.",
        help_format="plaintext",
        version=lambda: importlib.metadata.version("shardmesh"),
        default_parameter=Parameter(negative_iterable=()),
        result_action="return_none",
    )
    app.config = functools.partial(review, app, problems)
    for order, command in enumerate(_COMMANDS):
        app.command(command, sort_key=order)
    return app


def app_for(arguments: list[str]) -> tuple[App, list[str]]:
    """The parser, and the arguments as it takes them. Parsing those reports their problems."""
    app = create_app(problems := Problems())
    return app, translate(app, arguments, problems)


def main() -> None:
    gc.freeze()  # later collections, and the one at exit, then skip what was imported
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes letters that a locale may lack
        sys.stdout.reconfigure(errors="replace")
    lifeline.follow_parent()
    configure_logging(arguments[0] if arguments and arguments[0].isalpha() else "shardmesh")
    try:
        app, words = app_for(arguments)
        app(words)
    except (OperatorError, ModelError, ShardmeshError) as error:
        log_queue().put("Error: " + "\n       ".join(map(printable, str(error).split("\n"))))
        sys.exit(1)
