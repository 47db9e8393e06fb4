"""`shardmesh ray`: a router and a scheduler on this node, and workers wherever Ray has room."""

import os
import secrets
import time

from shardmesh._mesh import Services
from shardmesh_cli import flags
from shardmesh_cli.commands.scheduler_status import status_of
from shardmesh_cli.commands.supervisor import router_arguments, supervise, until_stopped
from shardmesh_cli.extras import require_extra
from shardmesh_cli.log_format import obeying_log_format
from shardmesh_common.errors import OperatorError, require_range, sentence
from shardmesh_common.instruction_set import INSTRUCTION_SET_VARIABLE
from shardmesh_common.network.addresses import SCHEDULER_PORT, Address
from shardmesh_common.network.credentials import API_KEY_VARIABLE, TOKEN_VARIABLE, read_token
from shardmesh_common.network.mesh_tls import MESH_TLS_VARIABLE, use_mesh_tls
from shardmesh_common.telemetry.logs import LOG_FORMAT_VARIABLE
from shardmesh_scheduler.settings import EngineSettings

# Others, such as NCCL's, may rightly differ from node to node.
_FORWARDED = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "OTEL_RESOURCE_ATTRIBUTES",
    INSTRUCTION_SET_VARIABLE,
    LOG_FORMAT_VARIABLE,
    MESH_TLS_VARIABLE,
)
_JOIN_SECONDS = 120  # ranks are missing in every start, until Ray has brought up their workers
_POLL_SECONDS = 2


@obeying_log_format
def ray(
    model: flags.Model,
    *,
    ray_address: str | None = None,
    placement_timeout: int | None = None,
    fault_timeout: int = 120,
    scheduler_port: int = SCHEDULER_PORT,
    engine: flags.Engine = EngineSettings(),
    ports: flags.RouterFlags = flags.RouterFlags(),
    devices: flags.DeviceFlags = flags.DeviceFlags(),
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    log_format: flags.LogFormat = "text",
    config: flags.Config = None,
) -> None:
    """Serve a model on the Ray cluster that this host is a node of.

    Each rank reserves --threads-per-rank CPUs, one by default, and a GPU if the cluster has any.

    Parameters
    ----------
    ray_address
        The cluster's HOST:PORT. Default: RAY_ADDRESS, or the cluster that runs here.
    placement_timeout
        Seconds to wait for free resources. Default: 0 if the cluster is too small, else 30.
    fault_timeout
        Give up if a fault blocks the first start for this many seconds.
    scheduler_port
        The scheduler's port, on this node's address in the cluster.
    """
    require_extra("ray")
    flags.check_all(engine, devices, ports)
    require_range("--placement-timeout", placement_timeout, 0, 86_400)
    require_range("--fault-timeout", fault_timeout, 1, 86_400)
    use_mesh_tls(mesh_tls)
    if engine.layout:
        raise OperatorError(
            "Ray must be asked for a number of devices, so set -tp, -pp and -dp in place of "
            "--layout auto. `shardmesh plan --layout auto` suggests them."
        )
    token = read_token(mesh_token_file) or secrets.token_urlsafe(32)
    from shardmesh import _ray_cluster as cluster
    from shardmesh._ray_workers import RayWorkers

    here = cluster.connect(ray_address)
    scheduler = Address.parse(f"{here}:{scheduler_port}", "--scheduler-port")
    router = router_arguments(ports, scheduler)  # before the cluster is asked for anything
    bundle = cluster.bundle_for(devices.device, devices.threads_per_rank)
    placed = flags.DeviceFlags(
        device="cuda" if "GPU" in bundle else "cpu", threads_per_rank=int(bundle["CPU"])
    )
    services = {
        "scheduler": [f"--model={model}", f"--listen={scheduler}", *flags.as_arguments(engine)],
        "router": router,
    }
    variables = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    variables[TOKEN_VARIABLE] = token
    with_key = variables | {API_KEY_VARIABLE: ports.api_key or ""}
    ranks = engine.group_size * engine.data_parallel_size
    start = _FirstStart(scheduler, token, fault_timeout)

    def on_poll() -> None:
        workers.poll()
        start.require_progress()

    with (
        until_stopped(),
        RayWorkers(
            cluster.reserve(ranks, bundle, placement_timeout),
            [f"--scheduler={scheduler}", *flags.as_arguments(placed)],
            variables,
        ) as workers,
        Services(services, with_key, on_poll=on_poll) as mesh,
    ):
        supervise(mesh, ports)


class _FirstStart:
    """A scheduler retries for ever, but a job that cannot start should give its nodes back."""

    def __init__(self, scheduler: Address, token: str, seconds: int) -> None:
        self._scheduler, self._token, self._seconds = scheduler, token, seconds
        self._has_served = False
        self._seen: set[object] = set()  # a retry comes back to a state that it has been in
        self._polled_at = self._advanced_at = time.monotonic()

    def require_progress(self) -> None:
        now = time.monotonic()
        if self._has_served or now - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        try:
            status = status_of(self._scheduler, self._token)
        except OperatorError:  # it is still starting, or its supervisor will say why not
            return
        self._has_served = status.ready
        states = {(one.host, one.phase, one.progress) for one in status.workers}
        states |= {(r.host, r.phase, r.progress) for group in status.groups for r in group.ranks}
        is_warming = any(group.phase == "warming" for group in status.groups)  # its agents time it
        if status.ready or is_warming or not status.diagnoses or states - self._seen:
            self._seen |= states
            self._advanced_at = now
            return
        fault = status.diagnoses[0]
        seconds = max(self._seconds, _JOIN_SECONDS if fault.code == "rank-missing" else 0)
        if now - self._advanced_at > seconds:
            raise OperatorError(
                f"{sentence(fault)} This has held up the start for {seconds} s. "
                "To wait longer, raise --fault-timeout."
            )
