"""Plain torch on any device: slow, easy to read, and the oracle for the other back ends."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.sharding import BLOCK_TOKENS, Heads
from shardmesh_worker.backends.interface import Draw, Ids, Span, Weights, cache_dtype

_LOW_32_BITS = 0xFFFFFFFF


class ReferenceBackend:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Weights and activations take `dtype`."""
        self._device = device
        self._dtype = dtype

    def linear(self, weights: Weights) -> "_Linear":
        bias = None if weights.bias is None else self._place(weights.bias)
        return _Linear(self._place(weights.matrix), bias)

    def gated_linear(self, gate: Weights, up: Weights) -> Callable[[Tensor], Tensor]:
        gate_linear, up_linear = self.linear(gate), self.linear(up)
        return lambda x: F.silu(gate_linear(x)) * up_linear(x)

    def add_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor, Tensor], Tensor]:
        scale = self._place(weight)

        def add_norm(x: Tensor, residual: Tensor) -> Tensor:
            residual += x
            return F.rms_norm(residual.float(), scale.shape, eps=epsilon).to(x.dtype) * scale

        return add_norm

    def paged_attention(
        self, heads: Heads, frequencies: Sequence[float], layers: int, blocks: int
    ) -> "_PagedAttention":
        shape = (layers, 2, blocks * BLOCK_TOKENS, len(heads.kvs), heads.size)
        cache = torch.empty(shape, dtype=cache_dtype(self._dtype), device=self._device)
        return _PagedAttention(heads, torch.tensor(frequencies, device=self._device), cache)

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype, copy=True)


class _Linear:
    def __init__(self, matrix: Tensor, bias: Tensor | None) -> None:
        self._matrix = matrix
        self._bias = bias

    def __call__(self, x: Tensor, /) -> Tensor:
        return F.linear(x, self._matrix, self._bias)

    def lookup(self, ids: Ids) -> Tensor:
        wanted = torch.as_tensor(ids, device=self._matrix.device)
        nearest = wanted.clamp(0, len(self._matrix) - 1)
        return self._matrix[nearest].masked_fill((nearest != wanted)[:, None], 0)


class _PagedAttention:
    def __init__(self, heads: Heads, frequencies: Tensor, cache: Tensor) -> None:
        self._heads = heads
        self._frequencies = frequencies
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
        positions = torch.cat([positions for positions, _ in self._contexts])
        angles = positions[:, None, None] * self._frequencies
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, layer: int, qkv: Tensor, /, window: int | None = None) -> Tensor:
        """With a `window`, a token sees only that many tokens, itself included."""
        heads = self._heads
        q, k, v = qkv.unflatten(1, (-1, heads.size)).split(  # each [token, head, dimension]
            [len(heads.queries), len(heads.kvs), len(heads.kvs)], dim=1
        )
        cache = self._cache[layer]
        largest = torch.finfo(cache.dtype).max
        new = torch.stack([self._rotate(k), v]).clamp(-largest, largest)
        cache[:, self._new_slots] = new.to(cache.dtype)

        outputs = []
        queries = self._rotate(q).split([len(positions) for positions, _ in self._contexts])
        for query, (positions, slots) in zip(queries, self._contexts, strict=True):
            keys, values = cache[:, slots][:, :, self._kv_of_query].to(q.dtype).transpose(1, 2)
            ages = positions[:, None] - torch.arange(len(slots), device=q.device)
            visible = (ages >= 0) & (ages < (window or len(slots)))
            mixed = F.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys[None], values[None], visible
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        cos, sin = self._cos, self._sin
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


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
