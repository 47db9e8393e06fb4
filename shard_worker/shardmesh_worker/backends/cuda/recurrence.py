"""The slots of recurrent state on the device, and the launches of the kernels that update them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from shardmesh_models.sharding import StateHeads
from shardmesh_worker.backends.cuda.attention import padded
from shardmesh_worker.backends.cuda.kernels import recurrence as kernels
from shardmesh_worker.backends.cuda.kernels.recurrence import Run, ScannedSpan
from shardmesh_worker.backends.interface import Recurrence, StateSpan
from shardmesh_worker.backends.staging import GRAPH_PROMPTS, Staging, StepLimits

_LENGTH_EPSILON = 1e-6
_CONVOLVED_TOKENS, _CONVOLVED_CHANNELS = 8, 128
# One warp holds so much of a head's state, so that a token's sums need no shared memory.
_STATE_VALUES = 2048
# A longer span is scanned in chunks, and its convolution is shared among several programs.
_MOST_SHORT_TOKENS, _CONVOLVED_PARTS = 16, 16
_CHUNK_TOKENS, _CHUNK_VALUES, _CHUNK_WARPS = 16, 32, 4
_IDLE = ScannedSpan(0, 0, 0, 0, 0, 0)


class RecurrentState:
    def __init__(
        self,
        heads: StateHeads,
        layers: int,
        slots: int,
        limits: StepLimits,
        device: torch.device,
        *,
        takes_chunks: bool,
    ) -> None:
        """Chunks need tensor cores, and are less exact than float32."""
        self._takes_chunks = takes_chunks
        self._heads, self._limits = heads, limits
        self._states, self._histories = (
            torch.empty((layers, slots, *shape), device=device)
            for shape in ((heads.width, heads.key_size), (heads.conv_size - 1, heads.channels))
        )
        self._inputs = Staging(
            device,
            short=(torch.int32, (limits.spans, len(ScannedSpan._fields))),
            long=(torch.int32, (limits.spans, len(ScannedSpan._fields))),
            runs=(torch.int32, (limits.spans + limits.tokens, len(Run._fields))),
        )

    def begin_step(self, spans: Sequence[StateSpan]) -> None:
        short, long, row = list[ScannedSpan](), list[ScannedSpan](), 0
        runs: list[Run] = []
        for start, length, slot, saves in spans:
            first_run, begin = len(runs), 0
            for end, target in (*sorted(saves), (length, slot)):
                runs.append(Run(end, target, begin))
                begin = end
            kind = long if length > _MOST_SHORT_TOKENS else short
            kind.append(ScannedSpan(row, length, start > 0, slot, first_run, len(runs)))
            row += length
        if self._limits.fits_graph(row, len(long)):  # so that the grids depend only on the tokens
            most = min(row, self._limits.spans)
            short += [_IDLE] * (most - len(short))
            long += [_IDLE] * (
                min(most, GRAPH_PROMPTS, row // (_MOST_SHORT_TOKENS + 1)) - len(long)
            )
        self._inputs.send(short=short, long=long, runs=runs)
        self._counts = {"short": len(short), "long": len(long) * (row > len(spans))}

    def copy(self, source: int | Tensor, target: int | Tensor) -> None:
        for memory in (self._states, self._histories):
            memory[:, target] = memory[:, source]

    def __call__(self, layer: int, weights: Recurrence, qkv: Tensor, rates: Tensor, /) -> Tensor:
        heads, convolved = self._heads, torch.empty_like(qkv, dtype=torch.float32)
        out = qkv.new_empty((len(qkv), heads.width))
        for kind, count in self._counts.items():
            if not count:
                continue
            step, is_long = (self._inputs[kind], self._inputs["runs"]), kind == "long"
            blocks = math.ceil(heads.channels / _CONVOLVED_CHANNELS)
            kernels.convolve[count, blocks, _CONVOLVED_PARTS if is_long else 1](
                *(qkv, weights.conv, weights.conv_bias, self._histories[layer], *step, convolved),
                CHANNELS=heads.channels,
                TAPS=heads.conv_size,
                TOKENS=max(_CONVOLVED_TOKENS, triton.next_power_of_2(heads.conv_size)),
                BLOCK=_CONVOLVED_CHANNELS,
            )
            scan, settings = self._scan(in_chunks=is_long and self._takes_chunks)
            scan[count, heads.heads, math.ceil(heads.value_size / settings["BLOCK"])](
                *(convolved, rates, weights.log_decay, weights.step_bias, weights.skip),
                *(self._states[layer], *step, out),
                IS_DELTA=heads.is_delta,
                EPSILON=_LENGTH_EPSILON,
                GROUPS=heads.groups,
                HEADS=heads.heads,
                KEY_SIZE=heads.key_size,
                VALUE_SIZE=heads.value_size,
                **settings,
            )
        return out

    def _scan(self, *, in_chunks: bool) -> tuple[Any, dict[str, int]]:
        """The kernel, and its launch settings."""
        keys, values = padded(self._heads.key_size), self._heads.value_size
        if in_chunks:
            sizes = {"PADDED": keys, "BLOCK": _CHUNK_VALUES, "CHUNK": _CHUNK_TOKENS}
            return kernels.scan_chunks, sizes | {"num_warps": _CHUNK_WARPS, "num_stages": 2}
        block = min(triton.next_power_of_2(values), max(1, _STATE_VALUES // keys))
        return kernels.scan, {"PADDED": keys, "BLOCK": block, "num_warps": 1}
