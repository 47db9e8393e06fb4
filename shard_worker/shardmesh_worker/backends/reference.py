"""Plain torch on any device: slow, easy to read, and the oracle for the other back ends."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.architecture import Activation, Attention, Experts
from shardmesh_models.rope import Rope
from shardmesh_models.sharding import BLOCK_TOKENS, Heads
from shardmesh_worker.backends.interface import Draw, Ids, Mlp, Norm, Span, cache_dtype
from shardmesh_worker.backends.matrices import FourBit, Weights
from shardmesh_worker.backends.mixture import HostMixture

_LOW_32_BITS = 0xFFFFFFFF
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Weights and activations take `dtype`."""
        self.device = device
        self.dtype = dtype

    def linear(self, weights: Weights) -> "_Linear":
        matrix, bias = weights.matrix, None if weights.bias is None else self._place(weights.bias)
        if isinstance(matrix, FourBit):
            return _Linear(matrix.to(self.device), bias)
        return _Linear(self._place(matrix), bias)

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        activate, gate_linear = _ACTIVATIONS[activation], self.linear(gate)
        if up is None:
            return lambda x: activate(gate_linear(x))
        up_linear = self.linear(up)
        return lambda x: activate(gate_linear(x)) * up_linear(x)

    def mixture(
        self, shape: Experts, router: Weights, experts: Iterable[Mlp], activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        return HostMixture(self, shape, router, experts, activation)

    def add_norm(self, norm: Norm) -> Callable[[Tensor, Tensor], Tensor]:
        normalize = self._normalizer(norm)
        return lambda x, residual: normalize(residual.add_(x))

    def head_norm(self, norm: Norm) -> Callable[[Tensor], None]:
        normalize, shape = self._normalizer(norm), norm.weight.shape

        def head_norm(x: Tensor) -> None:
            heads = x[:, : shape.numel()].unflatten(1, shape)
            heads.copy_(normalize(heads))

        return head_norm

    def paged_attention(
        self, heads: Heads, layers: Sequence[Attention], blocks: int
    ) -> "_PagedAttention":
        shape = (len(layers), 2, blocks * BLOCK_TOKENS, len(heads.kvs), heads.size)
        cache = torch.empty(shape, dtype=cache_dtype(self.dtype), device=self.device)
        return _PagedAttention(heads, layers, cache)

    def residual(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), device=self.device)

    def from_tensor(self, rows: Tensor) -> Tensor:
        return rows.to(self.device, self.dtype)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def _normalizer(self, norm: Norm) -> Callable[[Tensor], Tensor]:
        scale = norm.weight.to(self.device, torch.float32, copy=True)
        shift = 0 if norm.bias is None else self._place(norm.bias)
        standardize = F.layer_norm if norm.centered else F.rms_norm
        width, epsilon = scale.shape[-1:], norm.epsilon
        return lambda x: self.from_tensor(
            standardize(x.float(), width, eps=epsilon) * scale + shift
        )

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)


class _Linear:
    def __init__(self, matrix: Tensor | FourBit, bias: Tensor | None) -> None:
        self._matrix = matrix
        self._bias = bias

    def __call__(self, x: Tensor, /) -> Tensor:
        if not isinstance(matrix := self._matrix, FourBit):
            return F.linear(x, matrix, self._bias)
        slots = x if matrix.order is None else x[:, matrix.order]
        return F.linear(slots, matrix.widened().to(x.dtype), self._bias)

    def lookup(self, ids: Ids) -> Tensor:
        assert isinstance(self._matrix, Tensor)
        wanted = torch.as_tensor(ids, device=self._matrix.device)
        nearest = wanted.clamp(0, len(self._matrix) - 1)
        return self._matrix[nearest].masked_fill((nearest != wanted)[:, None], 0)


class _PagedAttention:
    def __init__(self, heads: Heads, layers: Sequence[Attention], cache: Tensor) -> None:
        self._heads = heads
        self._layers = layers
        self._cache = cache  # [layer, keys or values, slot, KV head, dimension]
        self._kv_of_query = [head // heads.group_size - heads.kvs.start for head in heads.queries]

    def begin_step(self, spans: Sequence[Span]) -> None:
        device = self._cache.device
        self._contexts = []  # for each span: the positions it computes, and the slots it sees
        for start, length, blocks in spans:
            seen = torch.arange(start + length, device=device)
            firsts = torch.tensor(blocks, device=device)[seen // BLOCK_TOKENS] * BLOCK_TOKENS
            self._contexts.append((seen[start:], firsts + seen % BLOCK_TOKENS))
        self._new_slots = torch.cat([slots[positions] for positions, slots in self._contexts])
        self._positions = torch.cat([positions for positions, _ in self._contexts])

    def positions(self, tokens: int) -> Ids:
        return self._positions

    def __call__(self, layer: int, qkv: Tensor, /, sinks: Tensor | None = None) -> Tensor:
        """`sinks` has a score for each head, which takes a share of attention and adds nothing."""
        heads, (rope, scale, window, cap) = self._heads, self._layers[layer]
        q, k, v = qkv.unflatten(1, (-1, heads.size)).split(  # each [token, head, dimension]
            [len(heads.queries), len(heads.kvs), len(heads.kvs)], dim=1
        )
        cache = self._cache[layer]
        largest = torch.finfo(cache.dtype).max
        new = torch.stack([self._rotate(k, rope), v]).clamp(-largest, largest)
        cache[:, self._new_slots] = new.to(cache.dtype)

        outputs = []
        queries = self._rotate(q, rope).split([len(positions) for positions, _ in self._contexts])
        for query, (positions, slots) in zip(queries, self._contexts, strict=True):
            keys, values = cache[:, slots][:, :, self._kv_of_query].to(q.dtype).transpose(1, 2)
            ages = positions[:, None] - torch.arange(len(slots), device=q.device)
            visible = (ages >= 0) & (ages < (window or len(slots)))
            if cap or sinks is not None:
                scores = (query.transpose(0, 1) @ keys.mT).float() * scale
                scores = (scores / cap).tanh() * cap if cap else scores
                total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
                total = total if sinks is None else total.logaddexp(sinks.view(-1, 1, 1).float())
                mixed = (scores - total).exp().to(q.dtype) @ values
            else:
                mixed = F.scaled_dot_product_attention(
                    query.transpose(0, 1)[None], keys[None], values[None], visible, scale=scale
                )[0]
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _rotate(self, x: Tensor, rope: Rope) -> Tensor:
        if not (pairs := len(rope.frequencies)):
            return x
        angles = self._positions[:, None, None] * torch.tensor(rope.frequencies, device=x.device)
        cos, sin = rope.amplitude * angles.cos(), rope.amplitude * angles.sin()
        a, b, rest = x.tensor_split((pairs, 2 * pairs), dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def _sample_row(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp().double()
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ordered, order = logits.sort(descending=True)
        covered = weights[order].cumsum(0)
        weights[logits < ordered[(covered < draw.top_p * covered[-1]).sum()]] = 0
    weights[weights < draw.min_p] = 0
    # Each token runs a race of exponentially distributed length, at the speed of its weight.
    return int((weights / -_uniform(draw.noise_key, len(logits), logits.device).log()).argmax())


def _uniform(key: int, count: int, device: torch.device) -> Tensor:
    """A number in (0, 1) for each token. The compiled kernels compute the same function."""

    def scramble(x: Tensor) -> Tensor:
        x = (x ^ x >> 16) * 0x21F0AAAD & _LOW_32_BITS
        x = (x ^ x >> 15) * 0x735A2D97 & _LOW_32_BITS
        return x ^ x >> 15

    tokens = torch.arange(count, device=device)
    bits = scramble(scramble(tokens ^ key & _LOW_32_BITS) ^ key >> 32)
    return (bits.double() + 0.5) / 2**32
