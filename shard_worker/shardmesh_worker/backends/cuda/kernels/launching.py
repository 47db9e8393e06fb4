"""Lets a kernel start while the one before it still runs, on GPUs from sm_90 on.

CUDA calls this programmatic dependent launch. A kernel that `launch` starts may read only weights
and staged inputs, and write nothing, until it has called `wait_for_earlier`. At least one of its
programs must call that, or the kernel after it would not wait for the kernel before it.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launch(kernel: Any, *grid: int) -> Callable[..., None]:
    return functools.partial(kernel[grid], launch_pdl=_overlaps())


@functools.cache
def _overlaps() -> bool:
    return not IS_INTERPRETED and bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def let_next_start() -> None:
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def wait_for_earlier() -> None:
    if not IS_INTERPRETED and tl.target_info.cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def take_turn() -> None:
    """For a kernel that has nothing to read ahead."""
    let_next_start()
    wait_for_earlier()
