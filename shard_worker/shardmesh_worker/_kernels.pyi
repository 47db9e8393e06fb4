import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Halves = NDArray[np.uint16]

def instruction_sets() -> list[str]: ...

class WeightType(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    four_bit = 3

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    relu = 3

class PackedMatrix: ...

class StepLayout:
    def __init__(
        self,
        chunks: Sequence[tuple[int, int, Sequence[int]]],
        frequencies: Sequence[float],
        amplitude: float,
        scale: float,
        window: int,
        cap: float,
        /,
    ) -> None: ...

class Heads:
    def __init__(self, queries: int, size: int, group_size: int, group_offset: int, /) -> None: ...

class Kernels:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(
        self,
        type: WeightType,
        to_eight_bits: bool,
        activation: Activation,
        parts: Sequence[tuple[_Bytes, _Floats | None, _Halves | None, _Halves | None]],
        /,
    ) -> PackedMatrix: ...
    def product(self, matrix: PackedMatrix, x: _Floats, out: _Floats) -> None: ...
    def lookup(self, matrix: PackedMatrix, ids: NDArray[np.int64], out: _Floats) -> None: ...
    def add_norm(
        self,
        x: _Floats,
        residual: _Floats,
        weight: _Floats,
        bias: _Floats | None,
        epsilon: float,
        centered: bool,
        out: _Floats,
    ) -> None: ...
    def norm_heads(self, x: _Floats, weight: _Floats, epsilon: float, centered: bool) -> None: ...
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
