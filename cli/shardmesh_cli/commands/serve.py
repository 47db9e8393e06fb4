"""`shardmesh serve`: the three services on one host."""

import secrets

from shardmesh._mesh import Services
from shardmesh_cli import flags
from shardmesh_cli.commands.supervisor import router_arguments, supervise, until_stopped
from shardmesh_cli.extras import require_extra
from shardmesh_cli.log_format import obeying_log_format
from shardmesh_common.network.addresses import LOOPBACK, SCHEDULER_PORT, Address
from shardmesh_common.network.credentials import API_KEY_VARIABLE, TOKEN_VARIABLE, read_token
from shardmesh_common.network.mesh_tls import MESH_TLS_VARIABLE
from shardmesh_common.telemetry.logs import LOG_FORMAT_VARIABLE
from shardmesh_scheduler.settings import EngineSettings


@obeying_log_format
def serve(
    model: flags.Model,
    *,
    scheduler_port: int = SCHEDULER_PORT,
    engine: flags.Engine = EngineSettings(),
    ports: flags.RouterFlags = flags.RouterFlags(),
    devices: flags.DeviceFlags = flags.DeviceFlags(),
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    log_format: flags.LogFormat = "text",
    config: flags.Config = None,
) -> None:
    """Serve a model on this host: a router, a scheduler and a worker.

    Parameters
    ----------
    scheduler_port
        The scheduler's port, always on loopback.
    """
    require_extra("server")
    flags.check_all(engine, devices, ports)
    scheduler = Address.parse(f"{LOOPBACK}:{scheduler_port}", "--scheduler-port")
    # With --layout auto, the worker offers every GPU.
    ranks = [] if engine.layout else [f"--ranks={engine.group_size * engine.data_parallel_size}"]
    services = {
        "scheduler": [f"--model={model}", f"--listen={scheduler}", *flags.as_arguments(engine)],
        "worker": [f"--scheduler={scheduler}", *ranks, *flags.as_arguments(devices)],
        "router": router_arguments(ports, scheduler),
    }
    variables = {
        TOKEN_VARIABLE: read_token(mesh_token_file) or secrets.token_urlsafe(32),
        API_KEY_VARIABLE: ports.api_key or "",
        MESH_TLS_VARIABLE: str(mesh_tls or ""),
        LOG_FORMAT_VARIABLE: log_format,
    }
    with until_stopped(), Services(services, variables) as mesh:
        supervise(mesh, ports)
