"""Triton kernels that go wrong in the ways in which they might on a GPU."""

import importlib
import inspect

import torch
import triton

# Each kernel's module, and the argument that it writes.
KERNELS = {
    "lookup": ("rows", "out"),
    "add_norm": ("rows", "out"),
    "norm_heads": ("rows", "x"),
    "gate": ("rows", "out"),
    "route": ("routing", "weights"),
    "sort_rows": ("routing", "starts"),
    "sum_experts": ("routing", "out"),
    "multiply_row": ("row_matmul", "out"),
    "multiply": ("matmul", "out"),
    "widen": ("matmul", "out"),
    "tile_rows": ("lora", "tiles"),
    "shrink": ("lora", "shrunk"),
    "expand": ("lora", "y"),
    "rotate_and_cache": ("rope", "rows"),
    "attend": ("attention", "out"),
    "merge_parts": ("attention", "out"),
    "score_tokens": ("indexer", "scores"),
    "choose_tokens": ("indexer", "selection"),
    "convolve": ("recurrence", "out"),
    "scan": ("recurrence", "out"),
    "scan_chunks": ("recurrence", "out"),
    "adjust_logits": ("sampling", "logits"),
    "find_floors": ("sampling", "floors"),
    "sample_parts": ("sampling", "winners"),
    "pick_best": ("sampling", "tokens"),
    "remember": ("sampling", "history"),
}


def slightly_wrong(written):
    if written.is_floating_point():
        written.mul_(0.9)
    else:
        written.floor_divide_(4)


def not_a_number(written):
    written.view(-1)[-1] = torch.nan


def too_large_to_launch(_):
    raise triton.OutOfResources(131072, 65536, "shared memory")


def break_kernel(name, damage, set_attribute=setattr):
    """`damage` runs after each launch, and gets the tensor that was written."""
    module_name, output = KERNELS[name]
    module = importlib.import_module(f"shardmesh_worker.backends.cuda.kernels.{module_name}")
    kernel = getattr(module, name)
    place = list(inspect.signature(kernel.fn).parameters).index(output)

    class Broken:
        def __getitem__(self, grid):
            def launch(*arguments, **options):
                kernel[grid](*arguments, **options)
                damage(arguments[place])

            return launch

    set_attribute(module, name, Broken())
