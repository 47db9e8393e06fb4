"""What every back end implements.

Activations are [tokens, width], in the back end's own kind of array: a torch call costs several
times a numpy one, which would show between the CPU's short kernels.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.sharding import Heads, LatentHeads, StateHeads
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.attention import Attention
from shardmesh_models.specs.ffns import Activation, MoeSpec
from shardmesh_worker.weights.matrix import Matrix, Weights

Floats = NDArray[np.float32]
Ids = NDArray[np.int64] | Tensor
Mask = NDArray[np.uint8]  # a bit for each token that may be sampled, the lowest first
Rows = TypeVar("Rows", Tensor, Floats)


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # a layer norm; otherwise an RMS norm


class Mlp(NamedTuple):
    gate: Weights
    up: Weights | None
    down: Weights


class Router(NamedTuple):
    weights: Weights
    choice_bias: Tensor  # added to the experts' scores for choosing them, and not to their weights
    scales: Tensor  # of each expert's weight, after any normalizing


class Recurrence(NamedTuple):
    """A recurrent layer's small weights, each from `Backend.vector`."""

    conv: Any  # [channel * tap], a channel's oldest tap first
    conv_bias: Any  # or None
    log_decay: Any
    step_bias: Any
    skip: Any  # Mamba2's D, or None


class StateSpan(NamedTuple):
    """Consecutive tokens of a sequence. They update the state in `slot`, from zeros at 0."""

    start: int
    length: int
    slot: int
    saves: Sequence[tuple[int, int]] = ()  # after so many of its tokens, a copy goes to that slot


class Span(NamedTuple):
    """Consecutive tokens of a sequence, and the KV blocks of all its tokens."""

    start: int
    length: int
    blocks: Sequence[int]
    rope: NDArray[np.int32] | None = None  # M-RoPE's [axis, token], if not the tokens' positions


class SpanColumns(Sequence[Span]):
    """Spans by their fields, for a back end that would only take them apart again."""

    def __init__(self, *columns: Sequence[Any]) -> None:
        self.starts, self.lengths, self.blocks, self.ropes = self._columns = columns

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "SpanColumns":
        return spans if isinstance(spans, SpanColumns) else cls(*zip(*spans, strict=True))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Span]:
        return map(Span, *self._columns)

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]


class Draw(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise_key: int  # 64 bits, and the only source of chance


class Penalties(NamedTuple):
    repetition: float = 1
    presence: float = 0
    frequency: float = 0


class Bias(NamedTuple):
    token_ids: Tensor
    values: Tensor


@dataclass(slots=True)
class Choice:
    """One token to pick. A running sequence has a row of the sampler to itself."""

    sampler_row: int
    draw: Draw
    penalties: Penalties
    is_biased: bool = False


class Capabilities(NamedTuple):
    weight_formats: Collection[type[Matrix]]
    # The host has each token as it is sampled.
    is_synchronous: bool = True
    # Its kernels are compiled at warm-up, where they are checked, and can be captured in graphs.
    compiles_kernels: bool = False
    # Logits are the largest activations by far, so only so many rows exist at a time. 0 is all.
    logit_rows: int = 24
    # An output has the same bits, whichever other outputs and rows are computed with it.
    is_repeatable: bool = False


def positions_of(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(one.start, one.start + one.length) for one in spans])


def rope_positions_of(spans: Sequence[Span]) -> NDArray[np.int32]:
    """[axis, token]"""
    positions, row = np.tile(positions_of(spans).astype(np.int32), (3, 1)), 0
    for span in spans:
        if span.rope is not None:
            positions[:, row : row + span.length] = span.rope
        row += span.length
    return positions


def cache_dtype(activations: torch.dtype, value_bytes: int = 2) -> torch.dtype:
    """Of the two types with two bytes, float16 is the more exact one."""
    if value_bytes == 1:
        return torch.float8_e4m3fn
    return torch.float16 if activations == torch.float32 else activations


class Linear(Protocol[Rows]):
    def __call__(self, x: Rows, /) -> Rows: ...

    def lookup(self, ids: Ids) -> Rows:
        """Rows of the matrix, and zeros for ids outside it."""


class LoraShape(NamedTuple):
    """Of a linear layer that gives the outputs of several modules in a row, or gate and up."""

    inputs: int
    outputs: tuple[int, ...]


class Factors(NamedTuple):
    """An adapter adds scale * b * a * x to a module's result. Their values are at most 1."""

    a: Tensor  # [rank, input]
    b: Tensor  # [output, rank]
    scale: float


class MoeShapes(NamedTuple):
    router: LoraShape
    gate_up: LoraShape
    down: LoraShape


# (slot, the factors of each of a matrix's modules). It replaces what the slot held.
LoadFactors = Callable[[int, Sequence[Factors | None]], None]


class AdaptedLinear(Protocol[Rows]):
    def __call__(self, x: Rows, /) -> Rows: ...

    def load(self, slot: int, modules: Sequence[Factors | None]) -> None:
        """As `LoadFactors`."""


class Loras(Protocol[Rows]):
    """Makes the linear layers to whose rows adapters apply. Slot 0 stands for the base model."""

    def begin_step(self, slots: NDArray[np.int64], wanted: Sequence[int] | None) -> None:
        """Each row's slot. Layers get either all rows, or the `wanted` ones, which ascend."""

    def linear(self, weights: Weights, shape: LoraShape) -> AdaptedLinear[Rows]: ...

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation, shape: LoraShape
    ) -> AdaptedLinear[Rows]: ...

    def per_head_linear(
        self, matrices: Tensor
    ) -> tuple[Callable[[Rows], Rows], Sequence[LoadFactors]]:
        """As the back end's, with a loader for each head."""

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp], shapes: MoeShapes
    ) -> tuple[Callable[[Rows, Rows], Rows], Sequence[LoadFactors]]:
        """As the back end's. The router's loader comes first, and then both of each expert."""


class PagedAttention(Protocol[Rows]):
    """For the layers that one block table serves."""

    def begin_step(self, spans: Sequence[Span]) -> None: ...

    def positions(self, tokens: int) -> Ids:
        """Those of the step's tokens."""

    def __call__(self, layer: int, qkv: Rows, sinks: Any = None, /) -> Rows:
        """Rotate q and k, cache k and v, and attend. May overwrite `qkv`.

        Rows that have only queries read what an earlier call has cached. `sinks` is a vector with
        a score for each head, which takes a share of attention and adds nothing.
        """


class LatentAttention(Protocol[Rows]):
    """For layers that cache latents. Its calls may overwrite their rows."""

    def begin_step(self, spans: Sequence[Span]) -> None: ...

    def select(self, layer: int, queries: Rows, keys: Rows, weights: Rows, /) -> Any:
        """The indexer's choice for each row, in a form of the back end's own.

        It rotates the first dimensions of `queries` and `keys`, and caches the keys. A token's
        score is the sum over heads of weight * relu(query . key). In a tie, the earlier one wins.
        """

    def __call__(
        self, layer: int, queries: Rows, ropes: Rows, latents: Rows, selection: Any, /
    ) -> Rows:
        """Attend causally, to all tokens or to a `selection`. Gives [tokens, heads * latent size].

        A head's query is its part of `queries`, and then of `ropes`. A row of `latents` ends with
        the key's part for rope, and is cached once that is rotated.
        """


class RecurrentState(Protocol[Rows]):
    """Slots that each hold one sequence's state of all recurrent layers, in float32."""

    def begin_step(self, spans: Sequence[StateSpan]) -> None: ...

    def copy(self, source: Any, target: Any) -> None:
        """From slot to slot. A GPU also takes tensors of slots."""

    def __call__(self, layer: int, weights: Recurrence, qkv: Rows, rates: Rows, /) -> Rows:
        """The convolution, then the recurrence. `ReferenceState` spells both out.

        `rates` has each head's step, and for the delta rule then each head's beta.
        """


class Sampler(abc.ABC):
    """It keeps all that depends on a sequence's last token, so that the host need not know it."""

    last_tokens: Any  # by sampler row. Like all tokens here, in an array of `Backend.indices`.

    @abc.abstractmethod
    def load_history(self, row: int, token_ids: Tensor, prompt_length: int) -> None:
        """Needed only by a sequence that has penalties."""

    @abc.abstractmethod
    def load_bias(self, row: int, bias: Bias) -> None: ...

    @abc.abstractmethod
    def restrict(self, masks: Mapping[int, Mask | None]) -> None:
        """Set what these rows may sample from now on."""

    @abc.abstractmethod
    def begin_step(self, choices: Sequence[Choice]) -> None: ...

    @abc.abstractmethod
    def pick(self, logits: Tensor, out: Any) -> None:
        """Write a token for each choice, from its row of float32 logits. May overwrite those."""

    @abc.abstractmethod
    def remember(self, tokens: Any) -> None:
        """Append a token to the sequence of each choice."""


class Backend(Protocol[Rows]):
    name: str
    device: torch.device
    capabilities: Capabilities

    def linear(self, weights: Weights) -> Linear[Rows]: ...

    def gated_linear(
        self, gate: Weights, up: Weights | None, activation: Activation
    ) -> Callable[[Rows], Rows]:
        """x -> activation(gate(x)) * up(x)"""

    def loras(self, limits: LoraLimits) -> Loras[Rows]: ...

    def per_head_linear(self, matrices: Tensor) -> Callable[[Rows], Rows]:
        """Each head's part of a row, times its own of these [head, output, input]."""

    def moe(
        self, spec: MoeSpec, router: Router, mine: range, experts: Iterable[Mlp]
    ) -> Callable[[Rows, Rows], Rows]:
        """(x, the router's input) -> the weighted sum over those chosen experts that are `mine`"""

    def add_norm(self, norm: Norm) -> Callable[[Rows, Rows], Rows]:
        """(x, residual) -> the norm of the residual, after adding x to it in place"""

    def head_norm(self, norm: Norm) -> Callable[[Rows], None]:
        """Norms the first heads of each row in place. Its weight is [heads, head size]."""

    def kv_memory(self, heads: Heads, layers: int, blocks: int) -> Any:
        """Blocks that each have room for so many layers. Several tables may share them."""

    def paged_attention(
        self, heads: Heads, layers: Sequence[Attention], memory: Any
    ) -> PagedAttention[Rows]: ...

    def latent_attention(
        self, heads: LatentHeads, layers: Sequence[Attention], blocks: int
    ) -> LatentAttention[Rows]: ...

    def recurrent_state(
        self, heads: StateHeads, layers: int, slots: int
    ) -> RecurrentState[Rows]: ...

    def vector(self, values: Tensor) -> Any:
        """A copy in float32, in the back end's kind of array."""

    def sampler(self, vocabulary: int, rows: int) -> Sampler: ...

    def indices(self, values: Sequence[int]) -> Any:
        """Token ids or row numbers, as int64 in the back end's kind of array."""

    def residual(self, rows: int, width: int) -> Rows:
        """Zeros to add layers' results to."""

    def from_tensor(self, rows: Tensor) -> Rows:
        """The reverse of `torch.as_tensor`, in the type of activations."""
