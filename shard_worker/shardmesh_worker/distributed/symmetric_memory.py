"""Small all-reduces in one kernel, which reads the peers' memory over NVLink."""

import logging
import os

import torch
from torch import Tensor

from shardmesh_worker.distributed.collectives import TorchGroup

_log = logging.getLogger(__name__)
# Each rank reads all of every peer's, so above this NCCL's fewer bytes outweigh its latency.
_MOST_BYTES = 256 * 2**10
_TYPES = torch.bfloat16, torch.float32  # those of torch's kernel
_ALIGNMENT = 16


class OneShotAllReduce:
    def __init__(self, group: TorchGroup, device: torch.device) -> None:
        """All ranks call it together."""
        from torch.distributed import _symmetric_memory

        # Each rank sees only its own GPU, as number 0, so torch would take them for the same one.
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        self._name = group.nccl_name
        self._memory = _symmetric_memory.empty(_MOST_BYTES, dtype=torch.uint8, device=device)
        _symmetric_memory.rendezvous(self._memory, self._name)

    def __call__(self, x: Tensor) -> bool:
        """Sums in place, if it takes such a tensor."""
        is_aligned = x.is_contiguous() and not x.storage_offset() and not x.nbytes % _ALIGNMENT
        if not (is_aligned and x.dtype in _TYPES and 0 < x.nbytes <= _MOST_BYTES):
            return False
        shared = self._memory[: x.nbytes].view(x.dtype).view(x.shape)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", self._name, x)
        return True


def try_symmetric_memory(group: TorchGroup, device: torch.device) -> None:
    """The group uses it only if it gives every rank the right sums. All call it together."""

    def all_passed(fault: str | None) -> bool:
        if fault:
            _log.warning("Symmetric memory %s. NCCL does all all-reduces instead.", fault)
        return bool(group.all_gather(torch.tensor([int(not fault)], device=device)).all())

    fault = None
    try:
        all_reduce = OneShotAllReduce(group, device)
        all_reduce(torch.zeros(_ALIGNMENT, device=device))
    except (RuntimeError, AttributeError, ImportError) as error:  # torch calls it experimental
        fault = f"cannot be used: {error!r:.300}"
    if all_passed(fault) and all_passed(_wrong_sums(all_reduce, group, device)):
        group.small_all_reduce, group.transport = all_reduce, "nccl+nvlink"


def _wrong_sums(
    all_reduce: OneShotAllReduce, group: TorchGroup, device: torch.device
) -> str | None:
    """Ranks must also agree on every bit, or they could choose different experts."""
    fault = None
    for dtype in _TYPES:
        for size in (_ALIGNMENT, _MOST_BYTES):
            seeded = torch.Generator().manual_seed(size)
            parts = (torch.rand(group.size, size // dtype.itemsize, generator=seeded) + 1).to(dtype)
            all_reduce(total := parts[group.rank].to(device, copy=True))
            sums, tolerance = group.all_gather(total).cpu(), group.size * torch.finfo(dtype).eps
            is_right = torch.allclose(sums[0].float(), parts.float().sum(0), rtol=tolerance)
            if not is_right or not (sums == sums[0]).all():
                fault = f"gave wrong sums for {size} bytes of {dtype}"
    return fault
