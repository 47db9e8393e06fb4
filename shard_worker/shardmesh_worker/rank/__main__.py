"""The entry point of a rank's process. Its agent starts it; operators never do."""

import faulthandler
import gc
import importlib
import json
import logging
import os
import signal
import sys
from typing import NoReturn

from shardmesh_common import lifeline
from shardmesh_common.errors import DiagnosedError, OperatorError
from shardmesh_common.imports import gc_paused
from shardmesh_common.telemetry.logs import configure_logging
from shardmesh_models.errors import ModelError
from shardmesh_worker.agent.process_inspection import STACK_SIGNAL
from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.forking import become_rank


def _exit(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)


def _import(*modules: str) -> None:
    with gc_paused():
        for name in ("shardmesh_worker.rank.lifecycle", *modules):
            importlib.import_module(name)
        gc.freeze()  # or the next collections would walk everything that was imported


def main() -> NoReturn:
    """Exits while an error still holds the process group, since tearing one down can hang."""
    if sys.argv[1] == "--standby":
        _import(*sys.argv[2:])
        become_rank()
    spec = RankSpec(**json.loads(sys.argv[1]))
    page, stacks, weights, orders = map(int, sys.argv[2:])
    progress = Progress(page)
    # faulthandler needs no GIL, so it also shows a rank that is stuck inside a library.
    faulthandler.register(STACK_SIGNAL, stacks)
    faulthandler.enable(stacks)
    progress.advance(Activity.IMPORTING)
    configure_logging("rank")
    lifeline.follow_parent()
    try:
        _import()  # torch takes seconds. Until then, SIGTERM may end the process as it is.
        from shardmesh_worker.rank.lifecycle import run_process

        # An exception from the handler could land anywhere, even in the exit itself.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        run_process(spec, progress, weights, orders)
    except DiagnosedError as error:
        progress.record_error(error.message, error.code, error.fix, is_mistake=True)
        _exit(1)
    except (OperatorError, ModelError) as error:
        progress.record_error(str(error), is_mistake=True)
        _exit(1)
    except Exception as error:
        progress.record_error(f"{type(error).__name__}: {error}", is_mistake=False)
        logging.exception("The rank failed")
        _exit(1)
    _exit(0)


main()
