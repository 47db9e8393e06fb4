"""CUDA graphs of a step, for a fixed set of sizes."""

import bisect
import copy
from collections.abc import Callable
from typing import Self

import torch

_LARGEST = 512  # rows. A larger batch replays a graph for prompts.


def capture_sizes(sequences: int) -> list[int]:
    """Past 8, padding adds at most 7 rows or a quarter of the batch."""
    top = min(sequences, _LARGEST)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _LARGEST, 32)]
    return [size for size in sizes if size < top] + [top]


def prompt_capture_sizes(tokens: int) -> list[int]:
    """For steps with prompts. Padding adds at most 15 tokens or a quarter of the step."""
    sizes = [*range(16, 128, 16), *range(128, 256, 32), *range(256, 512, 64)]
    sizes += range(512, tokens, 128)
    return [size for size in sizes if size < tokens] + [tokens] * (tokens > 1)


def leave_default_stream(device: torch.device) -> None:
    """CUDA cannot capture the default stream. With all work on one other, it shares one cache."""
    if device.type == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())


class Graphs:
    """A process frees all its graphs together: freeing one frees the cuBLAS workspace of all."""

    def __init__(self, device: torch.device, *, captures: bool = True) -> None:
        self.sizes: list[int] = []
        self._replays: dict[int, Callable[[], object]] = {}
        # Graphs may share their memory, since they run in turn and keep no result in it.
        self._pool = torch.cuda.graph_pool_handle() if captures and device.type == "cuda" else None

    def sibling(self) -> Self:
        """For other work, in the same memory."""
        other = copy.copy(self)
        other.sizes, other._replays = [], {}
        return other

    def capture(self, size: int, work: Callable[[], object]) -> None:
        """`work` has run before, and reads and writes only tensors that outlive the graph."""
        bisect.insort(self.sizes, size)
        if self._pool is None:  # without graphs, the work still pads to the same sizes
            self._replays[size] = work
            return
        graph = torch.cuda.CUDAGraph()
        # By default, a call by another thread would spoil the capture, and NCCL's watchdog polls.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        work()  # if it fails the rank exits, and ending the capture would only hide the cause
        graph.capture_end()
        self._replays[size] = graph.replay

    def size_for(self, rows: int) -> int | None:
        index = bisect.bisect_left(self.sizes, rows)
        return self.sizes[index] if index < len(self.sizes) else None

    def replay(self, size: int) -> None:
        self._replays[size]()
