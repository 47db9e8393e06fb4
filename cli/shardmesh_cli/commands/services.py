"""The commands that each run one service."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from shardmesh_cli import flags
from shardmesh_cli.extras import require_extra
from shardmesh_cli.log_format import obeying_log_format
from shardmesh_common.errors import require_range
from shardmesh_common.imports import gc_paused
from shardmesh_common.network.addresses import Address, parse_schedulers
from shardmesh_common.network.credentials import read_token
from shardmesh_common.network.mesh_tls import use_mesh_tls
from shardmesh_common.tasks import until_signalled
from shardmesh_scheduler.settings import EngineSettings

_log = logging.getLogger(__name__)
_Work = Coroutine[Any, Any, None]


@obeying_log_format
def scheduler(
    model: flags.Model,
    *,
    listen: str = flags.DEFAULT_SCHEDULER,
    engine: flags.Engine = EngineSettings(),
    drain_timeout: float = flags.RouterFlags.drain_timeout,
    metrics_listen: flags.MetricsListen = None,
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    log_format: flags.LogFormat = "text",
    config: flags.Config = None,
) -> None:
    """Run a scheduler, which workers and routers join.

    Parameters
    ----------
    listen
        The HOST:PORT to listen on. Any address but loopback needs a mesh token.
    drain_timeout
        Seconds that requests get to finish after SIGTERM, if no other cell can take them over.
    """
    require_extra("scheduler")
    use_mesh_tls(mesh_tls)
    with gc_paused():
        from shardmesh_scheduler.service import Scheduler

    engine.check()
    require_range("--drain-timeout", drain_timeout, 0, 86_400)
    address = Address.parse(listen, "--listen")
    service = Scheduler(model, engine, address, read_token(mesh_token_file))
    metrics = _metrics_address(metrics_listen)
    _run("scheduler", service.run(metrics), lambda: service.drain(drain_timeout))


@obeying_log_format
def worker(
    *,
    scheduler: flags.Scheduler = flags.DEFAULT_SCHEDULER,
    ranks: int | None = None,
    model: Path | None = None,
    interface: str | None = None,
    devices: flags.DeviceFlags = flags.DeviceFlags(),
    metrics_listen: flags.MetricsListen = None,
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    log_format: flags.LogFormat = "text",
    config: flags.Config = None,
) -> None:
    """Run this host's ranks for a scheduler.

    Parameters
    ----------
    ranks
        How many ranks to run. Default: one per visible GPU, or one on CPU.
    model
        A folder with this host's copy of the model. Default: the scheduler's MODEL.
    interface
        The network interface between ranks. Default: the fastest that works.
    """
    require_extra("worker")
    use_mesh_tls(mesh_tls)
    from shardmesh_worker.agent.devices import choose_devices
    from shardmesh_worker.agent.network import check_interface
    from shardmesh_worker.agent.service import Reinstalled, WorkerSettings, run_agent

    devices.check()
    flags.require_count("--ranks", ranks)
    if interface:
        check_interface(interface)
    settings = WorkerSettings(
        scheduler=Address.parse(scheduler, "--scheduler"),
        token=read_token(mesh_token_file),
        devices=choose_devices(devices.device, ranks),
        local_model=model,
        interface=interface,
        threads=devices.threads_per_rank,
    )
    try:
        # No traces are exported here, since the scheduler exports the ranks' spans. And uvloop
        # starts children with a full fork, which is not safe beside gRPC's threads.
        asyncio.run(until_signalled(run_agent(settings, _metrics_address(metrics_listen))))
    except Reinstalled:
        _log.info("The installed source now matches the scheduler's. Restarting the worker.")
        logging.shutdown()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


@obeying_log_format
def router(
    *,
    scheduler: list[str] | None = None,
    ports: flags.RouterFlags = flags.RouterFlags(),
    relay_metrics: Annotated[bool, Parameter(show=False)] = False,  # for `serve` alone
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    log_format: flags.LogFormat = "text",
    config: flags.Config = None,
) -> None:
    """Run a router, which serves clients over gRPC and the OpenAI API.

    Parameters
    ----------
    scheduler
        Each cell's scheduler as HOST:PORT, repeated or separated by commas. A name that resolves
        to several addresses means one cell at each. Default: 127.0.0.1:50052.
    """
    require_extra("router")
    use_mesh_tls(mesh_tls)
    with gc_paused():
        from shardmesh_router.api.access import Access
        from shardmesh_router.api.http.app import create_app
        from shardmesh_router.engine import Engine
        from shardmesh_router.routing.cells import Cells
        from shardmesh_router.service import run_router
        from shardmesh_router.telemetry import record

    ports.check()
    addresses = parse_schedulers(scheduler or [flags.DEFAULT_SCHEDULER])
    cells = Cells(addresses, read_token(mesh_token_file))
    trusts = ports.trust_request_chat_template
    engine = Engine(cells, ports.recovery_timeout, ports.image_hosts(), trusts_templates=trusts)
    tls = ports.ssl_certfile, ports.ssl_keyfile, ports.ssl_client_ca
    access = Access(ports.api_keys(), ports.origins(), *tls)
    if not ports.log_requests:
        record.LOG.setLevel(logging.WARNING)
    app = create_app(engine, access, ports.root_path.rstrip("/"), relays_metrics=relay_metrics)
    service = run_router(engine, app, *ports.addresses(), access, ports.timeout_keep_alive)
    _run("router", service, lambda: engine.admission.drain(ports.drain_timeout))


def _metrics_address(given: str | None) -> Address | None:
    return None if given is None else Address.parse(given, "--metrics-listen")


def _run(name: str, service: _Work, drain: Callable[[], _Work]) -> None:
    import uvloop

    from shardmesh_common.telemetry.trace_export import exporting_traces

    with contextlib.closing(service), exporting_traces(name):
        uvloop.run(until_signalled(service, drain))
