import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...

class WeightType(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2

class PackedMatrix: ...

class StepLayout:
    def __init__(
        self, chunks: Sequence[tuple[int, int, Sequence[int]]], frequencies: Sequence[float], /
    ) -> None: ...

class Heads:
    def __init__(self, queries: int, size: int, group_size: int, group_offset: int, /) -> None: ...

class Kernels:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(
        self,
        type: WeightType,
        first: _Bytes,
        first_bias: _Floats | None,
        second: _Bytes | None,
        second_bias: _Floats | None,
    ) -> PackedMatrix: ...
    def product(self, matrix: PackedMatrix, x: _Floats, out: _Floats) -> None: ...
    def lookup(self, matrix: PackedMatrix, ids: NDArray[np.int64], out: _Floats) -> None: ...
    def add_norm(
        self, x: _Floats, residual: _Floats, weight: _Floats, epsilon: float, out: _Floats
    ) -> None: ...
    def attend(
        self, heads: Heads, step: StepLayout, qkv: _Floats, cache: NDArray[np.uint16], out: _Floats
    ) -> None: ...
    def sample(
        self, logits: _Floats, rows: Sequence[tuple[float, int, float, float, int]], /
    ) -> list[int]: ...

class Exchange:
    @staticmethod
    def bytes_needed(ranks: int, /) -> int: ...
    def __init__(self, memory: _Bytes, rank: int, ranks: int, timeout: float) -> None: ...
    def all_reduce(self, x: _Floats) -> None: ...
    def all_gather(self, mine: _Bytes, gathered: _Bytes) -> None: ...
