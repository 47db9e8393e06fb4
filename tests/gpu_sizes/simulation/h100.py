"""Makes the CPU pass for an H100 with the `cuda` back end: its launch settings, types and sums."""

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakTensorKeyDictionary
from triton.runtime.jit import KernelInterface

from shardmesh_worker.backends.cuda import gpu
from tests.gpu_sizes import torch_attention_kernels, torch_kernels

_KERNELS = vars(torch_kernels) | vars(torch_attention_kernels)
_attention, _properties_of = F.scaled_dot_product_attention, gpu.properties_of
# Most processors multiply 16-bit types slowly, and widening a weight costs more than using it.
_widened = WeakTensorKeyDictionary()


def _launcher(kernel, grid):
    def launch(*arguments, num_warps=None, num_stages=None, launch_pdl=False, **constants):
        _KERNELS[kernel.fn.__name__](grid, *arguments, **constants)

    return launch


def _linear(x, weight, bias=None):
    """As cuBLAS may: the batch size decides how a sum is split, and each part is rounded."""
    if weight.dtype != torch.float32 and weight not in _widened:
        _widened[weight] = weight.detach().float()
    rows = x.shape[:-1].numel()
    parts = 1 + rows.bit_length() % 3 if rows < 256 else 1
    inputs, weights = (one.float().chunk(parts, -1) for one in (x, _widened.get(weight, weight)))
    sums = [a @ b.T for a, b in zip(inputs, weights, strict=True)]
    total = sum(one.to(x.dtype).float() for one in sums) if parts > 1 else sums[0]
    return (total if bias is None else total + bias).to(x.dtype)


def _widened_attention(q, k, v, *arguments, **options):
    return _attention(q.float(), k.float(), v.float(), *arguments, **options).to(q.dtype)


def simulate():
    # Tests run side by side, where a rank's spare threads would only spin.
    torch.set_num_threads(1)
    torch.set_num_threads = lambda count: None
    KernelInterface.__getitem__ = _launcher
    F.linear, F.scaled_dot_product_attention = _linear, _widened_attention
    gpu.properties_of = lambda device: _properties_of(device)._replace(
        multiprocessors=132, shared_bytes=227 * 1024
    )
    from shardmesh_worker.backends import choice  # only now, since it imports `properties_of`

    assert not choice._has_bfloat16(torch.device("cpu"))
    choice._has_bfloat16 = lambda device: True
