"""FakeTensorMode for the `cuda` device alone. A rank needs the values of the host's tensors."""

import contextlib

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_COPIES = {aten.to, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}  # CUDA takes indices from the host


class MixedDevices(AssertionError):
    """A GPU would refuse the operation, or a graph would keep an address of the host."""


class HostRead(AssertionError):
    """The host would wait for the GPU."""


class FakeCuda(FakeTensorMode):
    def __init__(self):
        super().__init__()
        self.is_capturing = False
        self.launches = 0  # of operations that compute
        self._may_read = False
        self._is_inside = False  # an operation, which torch may compose of others

    @contextlib.contextmanager
    def reading(self):
        """The host may read the GPU. It finds zeros, and every condition true."""
        before, self._may_read = self._may_read, True
        try:
            yield
        finally:
            self._may_read = before

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if self._is_inside:
            return super().dispatch(func, types, args, kwargs)
        names = [one.name for one in func._schema.arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        tensors = list(filter(torch.is_tensor, tree_leaves(named)))
        on_host = [one for one in tensors if not isinstance(one, FakeTensor)]
        if len(on_host) == len(tensors) and getattr(named.get("device"), "type", "") != "cuda":
            return _on_the_host(func, args, kwargs)

        self._check_devices(func, named, on_host)
        self.launches += func.namespace == "aten" and not func.is_view and "empty" not in str(func)
        if func is aten.copy_.default and not isinstance(args[0], FakeTensor):
            self._download(func, named)
            return args[0]
        self._is_inside = True
        try:
            fakes = tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
            result = super().dispatch(func, types, *fakes)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            self._download(func, {})
            if isinstance(error, DynamicOutputShapeException):
                raise
            return True if args[0].dtype == torch.bool else 0
        finally:
            self._is_inside = False
        if isinstance(result, FakeTensor) and result.fake_device.type == "cpu":
            self._download(func, named)
            return torch.zeros(result.shape, dtype=result.dtype)
        return result

    def _as_fake(self, tensor):
        """torch would really run an operation whose inputs are all real."""
        if isinstance(tensor, FakeTensor):
            return tensor
        with self:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def _check_devices(self, func, named, on_host):
        """A tensor without dimensions goes to a kernel by value, wherever it lies."""
        if not (on_host := [one for one in on_host if one.dim()]):
            return
        if self.is_capturing:
            raise MixedDevices(f"{func} takes a tensor of the host while a graph is captured")
        indices = named["indices"] if func.overloadpacket in _INDEXING else []
        are_indices = all(any(one is index for index in indices) for one in on_host)
        is_placed = func.overloadpacket in _COPIES or named.get("device")
        if not is_placed and not are_indices:
            raise MixedDevices(f"{func} takes tensors of both the host and the GPU")

    def _download(self, func, named):
        if self.is_capturing:
            raise HostRead(f"{func} reads the GPU while a graph is captured")
        if not (self._may_read or named.get("non_blocking")):
            raise HostRead(f"{func} makes the host wait for the GPU")


def _on_the_host(func, args, kwargs):
    """Pinning memory would need a driver."""
    if func.overloadpacket in (aten.pin_memory, aten._pin_memory):
        return args[0].clone()
    kwargs.pop("pin_memory", None)
    return func(*args, **kwargs)
