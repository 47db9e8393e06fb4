import enum
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Halves = NDArray[np.uint16]
_Ints = NDArray[np.int32]
_Scales = NDArray[Any]

PANEL_PAIR_OUTPUTS: int
INT16_HEAD_UNIT: int

def instruction_sets() -> list[str]: ...

class WeightType(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    four_bit = 3
    fp8 = 5
    scaled_int8 = 6
    mxfp4 = 7

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4
    sigmoid = 5
    clamped_swiglu = 6
    gelu = 7

class CacheType(enum.Enum):
    fp8 = 0
    float16 = 1
    int16 = 2

class PackedMatrix:
    @property
    def nbytes(self) -> int: ...

class PackedMoe:
    def __init__(
        self,
        router: PackedMatrix,
        choice_bias: Sequence[float],
        scales: Sequence[float],
        chosen: int,
        groups: int,
        chosen_groups: int,
        is_softmax: bool,
        normalizes: bool,
        first: int,
        experts: Sequence[tuple[PackedMatrix, PackedMatrix]],
        /,
    ) -> None: ...

class PackedLoras:
    def set(self, slot: int, a: _Halves, scales: _Floats, b: _Halves, firsts: _Ints, /) -> None: ...
    def clear(self, slot: int, /) -> None: ...

class LoraStack:
    def __init__(self, count: int, /) -> None: ...
    def __getitem__(self, index: int, /) -> PackedLoras: ...

class LoraStep:
    def __init__(self, row_slots: Sequence[int], /) -> None: ...

class Routed:
    @property
    def starts(self) -> list[int]: ...

class Norm:
    def __init__(
        self, weight: list[float], bias: list[float], width: int, epsilon: float, centered: bool, /
    ) -> None: ...

class StepLayout:
    def __init__(
        self,
        chunks: Sequence[tuple[int, int, Sequence[int]]],
        rope_positions: Sequence[Sequence[int]],
        rope: tuple[Sequence[float], float, Sequence[int]],
        scale: float,
        window: int,
        cap: float,
        is_causal: bool,
        /,
    ) -> None: ...

class Heads:
    def __init__(
        self, queries: int, size: int, group_size: int, group_offset: int, cache_type: CacheType, /
    ) -> None: ...

class LatentHeads:
    def __init__(self, queries: int, size: int, rope_size: int, value_bytes: int, /) -> None: ...

class StateHeads:
    def __init__(
        self,
        groups: int,
        group_size: int,
        key_size: int,
        value_size: int,
        conv_size: int,
        is_delta: bool,
        /,
    ) -> None: ...
    @property
    def state_floats(self) -> int: ...

class StateLayout:
    def __init__(
        self, spans: Sequence[tuple[int, int, int, Sequence[tuple[int, int]]]], /
    ) -> None: ...

class Kernels:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def lanes(self) -> int: ...
    def pack(
        self,
        type: WeightType,
        to_eight_bits: bool,
        activation: Activation,
        parts: Sequence[tuple[_Bytes, _Floats | None, _Scales | None, _Scales | None]],
        order: Sequence[int],
        /,
    ) -> PackedMatrix: ...
    def pack_into(self, file: int, is_filled: bool, /) -> None: ...
    def map_next(self) -> PackedMatrix: ...
    def seal(self) -> None: ...
    def matmul(self, matrix: PackedMatrix, x: _Floats, /) -> _Floats: ...
    def matmul_with_loras(
        self, matrix: PackedMatrix, loras: PackedLoras, step: LoraStep, x: _Floats, /
    ) -> _Floats: ...
    def matmul_per_head(
        self,
        matrix: PackedMatrix,
        heads: int,
        outputs: int,
        x: _Floats,
        loras: LoraStack | None = None,
        step: LoraStep | None = None,
        /,
    ) -> _Floats: ...
    def route(
        self,
        layer: PackedMoe,
        x: _Floats,
        loras: LoraStack | None = None,
        step: LoraStep | None = None,
        /,
    ) -> Routed: ...
    def expert_neurons(
        self,
        layer: PackedMoe,
        routed: Routed,
        x: _Floats,
        loras: LoraStack | None = None,
        step: LoraStep | None = None,
        /,
    ) -> _Floats: ...
    def expert_results(
        self,
        layer: PackedMoe,
        routed: Routed,
        neurons: _Floats,
        loras: LoraStack | None = None,
        step: LoraStep | None = None,
        /,
    ) -> _Floats: ...
    def sum_results(self, routed: Routed, first: int, results: _Floats, /) -> _Floats: ...
    def lookup(self, matrix: PackedMatrix, ids: NDArray[np.int64], /) -> _Floats: ...
    def add_norm(self, norm: Norm, x: _Floats, residual: _Floats) -> _Floats: ...
    def norm_heads(self, norm: Norm, x: _Floats) -> None: ...
    def attend(
        self, heads: Heads, step: StepLayout, qkv: _Floats, sinks: _Floats | None, cache: _Halves
    ) -> _Floats: ...
    def attend_latents(
        self,
        heads: LatentHeads,
        step: StepLayout,
        queries: _Floats,
        ropes: _Floats,
        latents: _Floats,
        selection: _Ints | None,
        cache: _Halves,
    ) -> _Floats: ...
    def select_tokens(
        self,
        step: StepLayout,
        queries: _Floats,
        keys: _Floats,
        weights: _Floats,
        cache: _Halves,
        selection: _Ints,
    ) -> None: ...
    def recur(
        self,
        heads: StateHeads,
        step: StateLayout,
        weights: tuple[_Floats, _Floats | None, _Floats, _Floats, _Floats | None],
        qkv: _Floats,
        rates: _Floats,
        states: _Floats,
        layer: int,
    ) -> _Floats: ...
    def sample(
        self, logits: _Floats, rows: Sequence[tuple[float, int, float, float, int]], /
    ) -> list[int]: ...

class Exchange:
    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    def gather_columns(self, mine: _Floats, widths: Sequence[int], /) -> _Floats: ...

class SharedMemoryExchange(Exchange):
    @staticmethod
    def bytes_needed(ranks: int, /) -> int: ...
    def __init__(self, memory: _Bytes, rank: int, ranks: int, timeout: float) -> None: ...

class TcpExchange(Exchange):
    def __init__(
        self, sockets: list[socket.socket | None], rank: int, timeout: float, /
    ) -> None: ...
