"""The operations that have Triton kernels, and the switch from each to its reference version."""

import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Examples = Callable[..., Iterable[tuple[Tensor, ...]]]


class Operation(enum.Enum):
    LOOKUP = "the embedding lookup", ("lookup",)
    NORM = "the norms of layers", ("add_norm",)
    HEAD_NORM = "the norms of heads", ("norm_heads",)
    ACTIVATION = "the activation", ("gate",)
    MATMUL = "linear layers", ("multiply_row", "multiply", "widen")
    MOE_MATMUL = "MoE matmuls", ("multiply_row", "multiply")
    LORA = "LoRA adapters", ("tile_rows", "shrink", "expand")
    ROUTING = "the routing to experts", ("route", "sort_rows", "sum_experts")
    ATTENTION = (
        "attention",
        ("rotate_and_cache", "attend", "merge_parts", "score_tokens", "choose_tokens"),
    )
    RECURRENCE = "recurrent layers", ("convolve", "scan", "scan_chunks")
    SAMPLING = "sampling", ("adjust_logits", "find_floors", "sample_parts", "pick_best", "remember")

    def __init__(self, title: str, kernels: tuple[str, ...]) -> None:
        self.title = title
        self.kernels = kernels

    @property
    def reference_fits_graphs(self) -> bool:
        """These others read the device, or launch what the spans of a step ask for."""
        return self not in (
            Operation.MOE_MATMUL,
            Operation.LORA,
            Operation.ATTENTION,
            Operation.RECURRENCE,
            Operation.SAMPLING,
        )


class Versions(NamedTuple):
    """One use of an operation in a model. Both versions take rows, and may change them."""

    operation: Operation
    variant: Hashable  # what Triton compiles it for, beside the widths and types of arguments
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    examples: Examples  # from real arguments, small ones of the same widths and types


def noise(*shape: int, seed: int = 0) -> Tensor:
    """The same numbers on every host and at every start."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_rows(*arguments: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Off centre, and in one row so small that a norm's epsilon matters."""
    sizes = torch.tensor([[2**-8], [1], [4]])
    yield tuple(
        (sizes * (noise(len(sizes), like.shape[1], seed=seed) + 0.5)).to(like)
        for seed, like in enumerate(arguments)
    )


class LaunchSettings(NamedTuple):
    """Factors on the settings of linear layers that were chosen on an H100."""

    row_warps: float = 1
    row_lines: float = 1
    split_programs: float = 1


# Linear layers are tuned by kinds, which all ranks know however their slices differ.
LAYER_KINDS = 6


def layer_kind(outputs: int, inputs: int, *, is_quantized: bool) -> int:
    """An MLP's first matmul or the LM head, its second matmul, or a squarer one."""
    shape = 0 if outputs >= 2 * inputs else 1 if inputs >= 2 * outputs else 2
    return shape + 3 * (not is_quantized)


class Operations:
    def __init__(self) -> None:
        self.settings = [LaunchSettings()] * LAYER_KINDS
        self.replaced: set[Operation] = set()  # by their reference versions
        self.before_call: Callable[[Versions, tuple[Tensor, ...]], None] | None = None

    def switch(
        self,
        operation: Operation,
        variant: Hashable,
        kernel: Callable[..., Result],
        reference: Callable[..., Result],
        examples: Examples = random_rows,
    ) -> Callable[..., Result]:
        """Chooses at each call, since a model is loaded before its kernels are checked."""
        versions = Versions(operation, variant, kernel, reference, examples)

        def run(*arguments: Tensor) -> Result:
            if self.before_call:
                self.before_call(versions, arguments)
            return (reference if operation in self.replaced else kernel)(*arguments)

        return run
