"""What a rank asks of CUDA, Triton and NCCL beside tensors. Nothing runs, but all is inspected."""

import collections
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from tests.fake_cuda.fake_tensors import HostRead, MixedDevices

_MEMORY = 80 * 2**30
_LAUNCH_OPTIONS = {"num_warps", "num_stages", "launch_pdl"}


class LateCompilation(AssertionError):
    """Every stream would stall for the seconds that Triton takes."""


class FakeDriver:
    def __init__(self, tensors, monkeypatch):
        self.capability = 9, 0
        self.graphs = 0
        self.calls = collections.Counter()  # of kernels and collectives, by their names
        self.is_warm = False
        self.variants = set()  # of kernels, as Triton would have compiled them
        self._tensors = tensors
        self._stream = "default"
        # The time between two events. Each is shorter, so that tuning changes every setting.
        times = (0.9**count for count in itertools.count())
        event = mock.Mock(
            return_value=SimpleNamespace(record=lambda: None, synchronize=self._wait),
            elapsed_time=lambda *_: next(times),
        )
        graph = SimpleNamespace(
            capture_begin=self._begin, capture_end=self._end, replay=lambda: None
        )
        answers = {
            "_lazy_init": None,
            "CUDAGraph": graph,
            "Stream": "another",
            "default_stream": "default",
            "get_device_name": "Fake GPU",
            "get_device_properties": SimpleNamespace(
                multi_processor_count=132, shared_memory_per_block_optin=227 * 1024
            ),
            "graph_pool_handle": (0, 1),
            "mem_get_info": (_MEMORY, _MEMORY),
            "memory_reserved": 0,
            "set_device": None,
        }
        functions = {name: _always(answer) for name, answer in answers.items()} | {
            "Event": event,
            "current_stream": lambda: self._stream,
            "empty_cache": self._wait,
            "get_device_capability": lambda *_: self.capability,
            "set_stream": functools.partial(setattr, self, "_stream"),
            "synchronize": self._wait,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
        monkeypatch.setattr(triton.runtime, "driver", driver)
        monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: self._launch(*a, **k))

        monkeypatch.setattr(dist, "init_process_group", _always(None))
        monkeypatch.setattr(dist, "new_subgroups_by_enumeration", _always([None]))
        for name in ("all_reduce", "all_gather", "isend", "recv"):
            monkeypatch.setattr(dist, name, functools.partial(self._use, name))

    def _launch(self, kernel, *arguments, grid, warmup, **named):
        self._use(name := kernel.fn.__name__, *arguments, **named)
        named = {key: _as_address(value) for key, value in named.items()}
        bound, kinds, options = _binder(kernel)(*map(_as_address, arguments), **named)
        assert set(options) <= _LAUNCH_OPTIONS
        variant = f"{name}: {dict(zip(bound, kinds, strict=True))}, {options}"
        if self.is_warm and variant not in self.variants:
            raise LateCompilation(variant)
        self.variants.add(variant)

    def _use(self, name, *arguments, **named):
        """Both a kernel and NCCL get only an address."""
        self.calls[name] += 1
        for tensor in filter(torch.is_tensor, tree_leaves([arguments, named])):
            if not tensor.is_cuda:
                raise MixedDevices(f"{name} takes a tensor of the host")
            assert tensor.is_contiguous(), f"{name} takes a tensor with gaps"

    def _wait(self, *_):
        if self._tensors.is_capturing:
            raise HostRead("the host waits for the GPU while a graph is captured")

    def _begin(self, *_, **__):
        assert self._stream != "default", "CUDA cannot capture the default stream"
        self._tensors.is_capturing = True

    def _end(self):
        self._tensors.is_capturing = False
        self.graphs += 1


@functools.cache
def _binder(kernel):
    """Triton's own way to tell which launches share compiled code."""
    target = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, target)


def _as_address(value):
    """A fake tensor has none. torch aligns each allocation, so only the offset matters."""
    if not torch.is_tensor(value):
        return value
    offset = value.storage_offset() * value.itemsize
    return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: offset)


def _always(answer):
    return lambda *_, **__: answer
