"""The mixers that keep a state of fixed size in place of keys and values."""

import itertools
import math
from dataclasses import dataclass, replace

from shardmesh_models.pieces import Piece, last_linear, norm, of_heads, replicated, values
from shardmesh_models.sharding import Shard, StateHeads


@dataclass(frozen=True)
class RecurrentSpec:
    """It is split by groups: a key head, with the value heads that read it."""

    whole: StateHeads
    source = None

    @property
    def most_shards(self) -> int:
        return self.whole.groups

    def groups(self, shard: Shard) -> range:
        width = self.whole.group_width
        unit = math.lcm(shard.model.weight_format.input_unit, width) // width
        return shard.part(self.whole.groups, unit)

    def state(self, shard: Shard) -> StateHeads:
        return replace(self.whole, groups=len(self.groups(shard)))

    def cache(self, shard: Shard) -> None:
        return None

    def _rows(self, shard: Shard, start: int, per_group: int) -> range:
        mine = self.groups(shard)
        return range(start + mine.start * per_group, start + mine.stop * per_group)

    def _shared_pieces(
        self, shard: Shard, channels: tuple[int, ...], has_bias: bool
    ) -> dict[str, Piece]:
        """`channels` are the rank's queries, keys and values in the convolution."""
        whole, heads = self.whole, self._rows(shard, 0, self.whole.group_size)
        columns = self._rows(shard, 0, whole.group_width)
        shape = whole.channels, 1, whole.conv_size
        return {
            "conv": Piece("conv1d.weight", "values", shape, channels),
            "log_decay": values("A_log", whole.heads, heads),
            "step_bias": values("dt_bias", whole.heads, heads),
            "attention_out": last_linear(shard, "out_proj", whole.width, columns, has_bias),
        }


@dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    """Qwen's gated delta net."""

    is_fused: bool  # Qwen3-Next stores each group's projections together

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        whole, hidden = self.whole, shard.model.hidden_size
        keys, size, width = whole.groups * whole.key_size, whole.key_size, whole.group_width
        starts = {0: size, keys: size, 2 * keys: width}
        channels = _joined(*(self._rows(shard, *one) for one in starts.items()))

        def linear(module: str, outputs: int, rows: tuple[int, ...] | range) -> Piece:
            return replace(replicated(module, outputs, hidden), rows=rows)

        if self.is_fused:
            ends = list(itertools.accumulate((0, size, size, width, width)))
            mine, count = self.groups(shard), whole.group_size
            *qkv, gate = (of_heads(mine, ends[-1], range(*one)) for one in itertools.pairwise(ends))
            beta, step = (of_heads(mine, 2 * count, range(i, i + count)) for i in (0, count))
            pieces = {
                "query_key_value": linear("in_proj_qkvz", whole.groups * ends[-1], _joined(*qkv)),
                "attention_gate": linear("in_proj_qkvz", whole.groups * ends[-1], gate),
                "step": linear("in_proj_ba", 2 * whole.heads, step),
                "beta": linear("in_proj_ba", 2 * whole.heads, beta),
            }
        else:
            heads = self._rows(shard, 0, whole.group_size)
            pieces = {
                "query_key_value": linear("in_proj_qkv", whole.channels, channels),
                "attention_gate": linear("in_proj_z", whole.width, self._rows(shard, 0, width)),
                "step": linear("in_proj_a", whole.heads, heads),
                "beta": linear("in_proj_b", whole.heads, heads),
            }
        pieces |= self._shared_pieces(shard, channels, has_bias=False)
        pieces["state_norm"] = norm("norm", whole.value_size)
        return {role: piece.under("linear_attn.") for role, piece in pieces.items()}


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Its C, B and x take the places of queries, keys and values."""

    has_bias: bool
    has_conv_bias: bool

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        whole, width = self.whole, self.whole.width
        size, outputs = whole.key_size, width + whole.channels + whole.heads
        starts = {width + whole.groups * size: size, width: size, 0: whole.group_width}
        channels = _joined(*(self._rows(shard, *one) for one in starts.items()))
        columns = self._rows(shard, 0, whole.group_width)
        fused = replicated("in_proj", outputs, shard.model.hidden_size, has_bias=self.has_bias)
        pieces = self._shared_pieces(shard, channels, self.has_bias) | {
            "attention_gate": replace(fused, rows=columns),
            "query_key_value": replace(fused, rows=tuple(width + one for one in channels)),
            "step": replace(fused, rows=self._rows(shard, outputs - whole.heads, whole.group_size)),
            "skip": values("D", whole.heads, self._rows(shard, 0, whole.group_size)),
            "state_norm": Piece("norm", "norm", (width,), columns),
        }
        if self.has_conv_bias:
            pieces["conv_bias"] = values("conv1d.bias", whole.channels, channels)
        return {role: piece.under("mixer.") for role, piece in pieces.items()}


def _joined(*parts: tuple[int, ...] | range) -> tuple[int, ...]:
    return tuple(itertools.chain(*parts))
