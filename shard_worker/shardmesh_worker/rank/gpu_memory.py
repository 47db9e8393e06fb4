"""How much of its GPU a rank has taken, and how much is left for the KV cache."""

import torch

from shardmesh_worker.rank.kv_budget import GpuRoom

# Left free in any case: CUDA loads kernels as they are first used, and torch's cache fragments.
_MARGIN_BYTES = 256 * 2**20


class GpuMemory:
    """Asks the driver, since cuBLAS, NCCL and graphs take memory that torch does not count."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free_at_first, self._total = torch.cuda.mem_get_info(device)

    def room(self, utilization: float, still_needed: int = 0) -> GpuRoom:
        """torch keeps what it frees, so after a step its peak still counts as taken."""
        torch.cuda.synchronize(self._device)
        free = torch.cuda.mem_get_info(self._device)[0]
        # Another process that gives memory back meanwhile would hide some of this one's.
        taken = max(self._free_at_first - free, torch.cuda.memory_reserved(self._device))
        kept = _MARGIN_BYTES + still_needed
        allowed = min(free, int(utilization * self._total) - taken)
        return GpuRoom(free=max(0, free - kept), allowed=max(0, allowed - kept))
