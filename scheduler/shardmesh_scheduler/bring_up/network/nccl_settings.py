"""The NCCL settings to try, one at a time, when a trial fails on GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardmesh_common.wording import listed
from shardmesh_scheduler.bring_up.fault import Failed, Fault
from shardmesh_scheduler.layout.hardware import nvlinks_of
from shardmesh_scheduler.membership.members import DeviceSlot

_PEER_ACCESS = (
    "PCIe peer access is enabled but does not work, most often because of the IOMMU or ACS. "
    "Turn those off in the BIOS or the hypervisor. To see where ACS is on, run: "
    "sudo lspci -vvv | grep 'ACSCtl.*SrcValid+'"
)


@dataclass(frozen=True)
class Workaround:
    variable: str
    value: str
    cost: str
    fix: str

    def __str__(self) -> str:
        return f"{self.variable}={self.value}"


_WITHOUT_MULTICAST = Workaround(
    "NCCL_NVLS_ENABLE",
    "0",
    "GPUs still use NVLink, but reduce large tensors themselves instead of in its switches",
    "NVLink's multicast does not work. Check Fabric Manager with: "
    "systemctl status nvidia-fabricmanager",
)
_WITHIN_A_HOST = (
    Workaround(
        "NCCL_P2P_LEVEL",
        "NVL",
        "GPUs without NVLink between them exchange data through host memory, which is slower",
        _PEER_ACCESS,
    ),
    Workaround(
        "NCCL_P2P_DISABLE",
        "1",
        "all GPUs exchange data through host memory, which is far slower than NVLink",
        _PEER_ACCESS,
    ),
    Workaround(
        "NCCL_SHM_DISABLE",
        "1",
        "GPUs without peer access exchange data through the network stack, which is slower",
        "Shared memory does not work between the ranks. Run a host's ranks in one container, "
        "and start it with: --shm-size=1g",
    ),
)
_WITHOUT_RDMA = Workaround(
    "NCCL_IB_DISABLE",
    "1",
    "hosts exchange data over TCP, which is far slower than RDMA",
    "InfiniBand or RoCE does not work. Check NCCL_IB_HCA, NCCL_IB_GID_INDEX, `ulimit -l`, "
    "and the ports' state with: ibv_devinfo",
)


def workarounds(slots: Sequence[DeviceSlot]) -> list[Workaround]:
    """Cheapest first, without those that can change nothing or that the operator has decided."""
    if slots[0].kind != "cuda" or len(slots) == 1:
        return []
    hosts = [slot.agent.facts for slot in slots]
    steps: list[Workaround] = []
    nccl_hosts = {slot.agent.facts.variables.get("NCCL_HOSTID") or slot.host for slot in slots}
    if len(nccl_hosts) < len(slots):  # NCCL treats some ranks as being on one host
        if any(map(_may_have_nvlink, slots)):
            steps.append(_WITHOUT_MULTICAST)
        steps += _WITHIN_A_HOST
    if any(host.rdma_devices for host in hosts):
        steps.append(_WITHOUT_RDMA)
    decided = {name for host in hosts for name in host.variables}
    if all(host.variables.get("NCCL_P2P_DISABLE") == "1" for host in hosts):
        decided.add("NCCL_P2P_LEVEL")
    return [step for step in steps if step.variable not in decided]


def are_joined_by_nvlink(slots: Sequence[DeviceSlot]) -> bool:
    """Only within one worker, since its ranks pass their memory through local sockets."""
    agent, devices = slots[0].agent, {slot.device for slot in slots}
    if (
        slots[0].kind != "cuda"
        or len(slots) == 1
        or agent.facts.variables.get("NCCL_P2P_DISABLE") == "1"
    ):
        return False
    return all(
        one.agent is agent and devices - {one.device} <= nvlinks_of(one.gpu) for one in slots
    )


def _may_have_nvlink(slot: DeviceSlot) -> bool:
    links = set(slot.gpu.links) - {"X"}
    return not links or bool(links & {"NV", "?"})


class WorkaroundSearch:
    """Keeps a workaround that has helped, so that later epochs of the group start with it."""

    def __init__(self, slots: Sequence[DeviceSlot]) -> None:
        self._slots = slots
        self._first_fault: Fault | None = None
        self._failed: list[Workaround] = []
        # A workaround stays for good, so one slow start must not lead to it, or to a worse one.
        self._may_repeat = True
        self.current: Workaround | None = None

    @property
    def environment(self) -> dict[str, str]:
        return {self.current.variable: self.current.value} if self.current else {}

    def after_failure(self, fault: Fault) -> Fault:
        """What to say during the next try. With none left, it raises Failed and starts over."""
        left = [one for one in workarounds(self._slots) if one not in [*self._failed, self.current]]
        if left and self._may_repeat:
            self._may_repeat = False
            return replace(fault, fix="Wait: new ranks are trying the same settings once more.")
        first = self._first_fault = self._first_fault or fault
        self._failed += [self.current] if self.current else []
        if left:
            self.current = left[0]
            return replace(first, fix=f"Wait: new ranks are trying {self.current}.")
        if self._failed:
            tried = f"It also failed under {listed(self._failed)}, each tried alone."
            first = replace(first, message=f"{first.message} {tried}", is_final=True)
        self._first_fault, self._failed, self.current, self._may_repeat = None, [], None, True
        raise Failed(first)

    def passed(self) -> Fault | None:
        """Note that a trial has passed, and say what was worked around, if anything."""
        self._may_repeat = True
        if not self.current or not self._first_fault:
            return None
        found = f"New ranks passed with {self.current} and keep it, so {self.current.cost}."
        return replace(
            self._first_fault, message=f"{self._first_fault.message} {found}", fix=self.current.fix
        )
