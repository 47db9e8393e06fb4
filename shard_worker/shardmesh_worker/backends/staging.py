"""Getting a step's inputs to the device, and its results back, while earlier steps still run."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_protos.v1.membership_pb2 import RankSettings

# More than the steps that the scheduler has in flight. Only steps of several passes wait for one.
_HOST_BUFFERS = 4
# Triton compiles a kernel anew for a pointer that is not aligned.
_ALIGNMENT = 16
# A larger step keeps the GPU busy for longer than Python needs to launch it.
_GRAPH_TOKENS = 1024
# A graph launches idle programs for each prompt that it could have.
GRAPH_PROMPTS = 32
# Up to about here a GPU waits for the weights, so that further rows cost little.
_DRAFT_ROWS = 64


class StepLimits(NamedTuple):
    """The largest step, which sizes every fixed buffer."""

    tokens: int
    sequences: int
    length: int  # of a sequence
    graph_tokens: int = 0  # the most of a step with prompts that is replayed from a graph
    draft_rows: int = 0  # the most tokens of a GPU's pass with draft tokens

    @classmethod
    def of(cls, settings: RankSettings) -> Self:
        graph_tokens = 0 if settings.enforce_eager else min(settings.step_tokens, _GRAPH_TOKENS)
        draft_rows = min(settings.step_tokens, _DRAFT_ROWS) if settings.draft_tokens else 0
        sizes = settings.step_tokens, settings.sequences, settings.max_length
        return cls(*sizes, graph_tokens, draft_rows)

    @property
    def spans(self) -> int:
        """A graph's padding may be one more, and attention takes each draft token as one."""
        return max(self.sequences + 1, self.draft_rows)

    def fits_graph(self, tokens: int, prompts: int) -> bool:
        """Then a step's launches depend only on its tokens, and on whether any span has several."""
        return tokens <= self.graph_tokens and prompts <= GRAPH_PROMPTS


def count_decodes(lengths: Sequence[int]) -> int:
    """The spans of one token that lead a step. All after them count as prompts."""
    if max(lengths) == 1:
        return len(lengths)
    return next(index for index, length in enumerate(lengths) if length > 1)


class Marker:
    """A place in the device's queue of work. A CPU has done its work by the time it is marked."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.Event() if device.type == "cuda" else None

    def place(self) -> Self:
        if self._event:
            self._event.record()
        return self

    def wait(self) -> None:
        if self._event:
            torch.cuda.set_device(self._device)  # or a new thread would open a context on GPU 0
            self._event.synchronize()


class Download(NamedTuple):
    values: Tensor | NDArray[Any]
    arrival: Marker

    def item(self, index: int) -> int:
        self.arrival.wait()
        return int(self.values[index])


class _HostBuffer(NamedTuple):
    memory: Tensor
    fields: dict[str, NDArray[Any]]
    copied: Marker


class Staging:
    """Named arrays at fixed addresses on the device, so that a CUDA graph can read them."""

    def __init__(self, device: torch.device, **fields: tuple[torch.dtype, tuple[int, ...]]) -> None:
        """The largest field goes last, since only what is filled of that one gets copied."""
        self._offsets = {}
        size = 0
        for name, (dtype, shape) in fields.items():
            self._offsets[name] = size
            size += math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT

        def carve(memory: Tensor) -> dict[str, Tensor]:
            return {
                name: memory[self._offsets[name] :].view(dtype)[: math.prod(shape)].view(shape)
                for name, (dtype, shape) in fields.items()
            }

        def host_buffer() -> _HostBuffer:
            memory = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
            arrays = {name: field.numpy() for name, field in carve(memory).items()}
            return _HostBuffer(memory, arrays, Marker(device))

        self._memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self._fields = carve(self._memory)
        self._host_buffers = itertools.cycle([host_buffer() for _ in range(_HOST_BUFFERS)])

    def __getitem__(self, name: str) -> Tensor:
        return self._fields[name]

    def send(self, **values: Any) -> None:
        """Queue one copy that sets the first rows of each field. All other rows become junk."""
        host = next(self._host_buffers)
        host.copied.wait()
        end = 0
        for name, rows in values.items():
            if len(rows):
                filled = host.fields[name][: len(rows)]
                filled[:] = rows
                end = max(end, self._offsets[name] + filled.nbytes)
        self._memory[:end].copy_(host.memory[:end], non_blocking=True)
        host.copied.place()


def start_upload(values: Tensor, device: torch.device) -> Tensor:
    """For an input that no graph reads. torch keeps the pinned copy until it has been read."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def start_download(values: Tensor) -> Tensor:
    """A copy on the host, which is valid once a marker placed after this call is reached."""
    return values.to("cpu", non_blocking=True, copy=True)
