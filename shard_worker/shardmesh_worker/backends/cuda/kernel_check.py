"""Before a GPU rank serves, it compares each kernel that its model uses with the reference.

Triton compiles a kernel for one GPU and one set of sizes, so only this rank can try its own.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import torch
import triton
from torch import Tensor

from shardmesh_common.errors import DiagnosedError
from shardmesh_common.wording import listed
from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import LatentHeads, Shard
from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_worker.backends.cuda import comparisons, layer_comparisons
from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.lora import CudaLoras
from shardmesh_worker.backends.cuda.operations import Operation, Versions
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.decoder import Decoder, Model
from shardmesh_worker.model.inputs import CrossRows, ForwardContext, ImageKv, MultimodalInputs
from shardmesh_worker.model.kv_cache import KvCache, SequenceSpan
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank import gpu_access

_log = logging.getLogger(__name__)
_ADVICE = (
    "try another release of torch with its own Triton, and look for the GPU's errors with: "
    "sudo dmesg | grep -i -e NVRM -e Xid"
)
_ERROR_CHARACTERS = 300


def check_kernels(
    decoder: Decoder[Tensor],
    backend: CudaBackend,
    progress: Progress,
    draft: Model[Tensor] | None = None,
) -> list[Diagnosis]:
    """Replaces each operation that fails by its reference version. All ranks call it together.

    It also compiles each tiling of a matmul, some of which no step of the warm-up needs.
    """
    check, shard = _Check(backend, progress), decoder.shard
    models = [decoder, draft] if draft else [decoder]
    for model in models:
        _run_one_token(model, backend, check.compare_if_new)
    layers = [_layer_comparisons(one.shard) for one in models if isinstance(one, Decoder)]
    for operation, comparison, *layer in dict.fromkeys(itertools.chain(*layers)):
        check.compare(operation, functools.partial(comparison, backend, *layer))
    for variant in cast(CudaLoras, decoder.adapters.loras).variants if decoder.adapters else ():
        arguments = backend, shard.model.lora.rank, variant
        check.compare(Operation.LORA, functools.partial(layer_comparisons.compare_lora, *arguments))
    if shard.is_last and decoder.generates:
        check.compare(
            Operation.SAMPLING,
            functools.partial(comparisons.compare_sampling, backend.device, decoder.vocab_size),
        )
    return check.diagnoses


def linear_calls(decoder: Decoder[Tensor], backend: CudaBackend) -> list[tuple[Versions, Tensor]]:
    """The linear layers of a pass, each with a row of its inputs. All ranks call it together."""

    def record(versions: Versions, arguments: tuple[Tensor, ...]) -> None:
        if versions.operation is Operation.MATMUL:
            calls.append((versions, arguments[0]))

    calls: list[tuple[Versions, Tensor]] = []
    _run_one_token(decoder, backend, record)
    return calls


def agree_on_replacements(backend: CudaBackend, stage: Stage) -> bool:
    """Returns whether the group can capture graphs. All ranks call it together.

    A stage's ranks must round alike, or they could choose different experts for a token. And a
    graph pads its batch, so a rank without graphs would reduce fewer rows than its peers.
    """
    replaced, can_capture = backend.operations.replaced, True
    mine = torch.tensor([int(one in replaced) for one in Operation], device=backend.device)
    for rank, flags in enumerate(stage.everyone.all_gather(mine).tolist()):
        theirs = set(itertools.compress(Operation, flags))
        can_capture &= all(one.reference_fits_graphs for one in theirs)
        if rank // stage.group.size == stage.index:
            replaced |= theirs
    return can_capture


def _layer_comparisons(shard: Shard) -> Iterator[tuple[Any, ...]]:
    """For each layer with a cache or a state: its operation, its comparison, and the arguments."""
    mixers = {index: one for index in shard.layers if (one := shard.model.layers[index].mixer)}
    shared = {mixer.source for mixer in mixers.values()}
    for index, (heads, attention) in shard.caches(shard.layers).items():
        if isinstance(heads, LatentHeads):
            yield Operation.ATTENTION, layer_comparisons.compare_latent_attention, heads, attention
        else:
            uses = "sinks" in mixers[index].pieces(shard), index in shared
            yield Operation.ATTENTION, layer_comparisons.compare_attention, heads, attention, *uses
    for index, state in shard.recurrent_layers.items():
        has_conv_bias = "conv_bias" in mixers[index].pieces(shard)
        yield Operation.RECURRENCE, layer_comparisons.compare_recurrence, state, has_conv_bias


def _run_one_token(
    model: Model[Tensor],
    backend: CudaBackend,
    before_call: Callable[[Versions, tuple[Tensor, ...]], None],
) -> None:
    """Calls each operation that keeps nothing between steps, with the types of a real step."""
    reference = ReferenceBackend(backend.device, backend.dtype)
    cache = KvCache(reference, model.cached_layers, KvLayout(), 1, model.recurrent_layers)
    cache.begin_step(spans := [SequenceSpan(0, 1, [[0]])])
    token, row = backend.indices([0]), backend.residual(1, model.hidden_size)
    inputs: Tensor | tuple[Tensor, Tensor]
    if isinstance(model, Decoder):
        inputs, has_logits = token if model.shard.is_first else row, model.shard.is_last
        by_layer = {one.index: one.keys_and_values(row) for one in model.cross_layers}
    else:  # a multi-token prediction head
        inputs, has_logits, by_layer = (token, backend.from_tensor(row)), False, {}
    cross_rows = [CrossRows(range(1), [ImageKv(by_layer, real=1)], is_early=False)]
    context = ForwardContext(cache, MultimodalInputs(cross_rows=cross_rows))
    if model.adapters:
        model.adapters.begin_step(spans, None)
    operations = backend.operations
    operations.before_call = before_call
    operations.replaced.add(Operation.LORA)  # its kernels are tried afterwards, with adapters
    try:
        states = model.forward(inputs, context, None)
        if has_logits and model.generates:
            model.logits(states)
    finally:
        operations.before_call = None
        operations.replaced.remove(Operation.LORA)


class _Check:
    def __init__(self, backend: CudaBackend, progress: Progress) -> None:
        self.diagnoses: list[Diagnosis] = []
        self._backend = backend
        self._progress = progress
        self._compared: set[Hashable] = set()

    def compare_if_new(self, versions: Versions, arguments: tuple[Tensor, ...]) -> None:
        kinds = tuple((one.shape[1:], one.dtype) for one in arguments)
        if (key := (versions.operation, versions.variant, kinds)) not in self._compared:
            self._compared.add(key)
            for example in versions.examples(*arguments):  # each may take seconds to compile
                inputs = versions, example, self._backend.dtype
                self.compare(
                    versions.operation, functools.partial(comparisons.compare_rows, *inputs)
                )

    def compare(self, operation: Operation, comparison: Callable[[], None]) -> None:
        if operation in self._backend.operations.replaced:
            return
        self._progress.advance(Activity.COMPUTING)
        try:
            comparison()
        except torch.OutOfMemoryError:
            raise
        except comparisons.Mismatch as mismatch:
            self._replace(operation, "is wrong", str(mismatch))
        except Exception as error:  # Triton, its assembler and the driver have many kinds
            _log.warning("The check of %s failed", operation.title, exc_info=True)
            self._replace(operation, "cannot run", _summary(error))

    def _replace(self, operation: Operation, verdict: str, evidence: str) -> None:
        device = self._backend.device
        gpu = gpu_access.describe(device) if device.type == "cuda" else "the interpreter"
        which = "the kernel" if len(operation.kernels) == 1 else "one of the kernels"
        cause = (
            f"{which} {listed(operation.kernels)} {verdict} on {gpu}, "
            f"under Triton {triton.__version__}: {evidence}."
        )
        try:
            gpu_access.run_a_kernel(device)
        except RuntimeError:  # after a bad address, CUDA refuses all further work of a process
            raise DiagnosedError(
                "kernel-wrong",
                f"{cause} That has left the GPU unusable for this rank.",
                f"Pass --backend reference, which is slower. For full speed, {_ADVICE}",
            ) from None
        self._backend.operations.replaced.add(operation)
        graphs = "" if operation.reference_fits_graphs else ", and without CUDA graphs"
        message = f"{cause} It serves with the reference version of {operation.title}{graphs}."
        fix = f"Answers are right, but slower. For full speed, {_ADVICE}"
        self.diagnoses.append(Diagnosis(code="kernel-wrong", message=message, fix=fix))


def _summary(error: Exception) -> str:
    """Triton's compiler quotes the source and then gives its reason. Others begin with theirs."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1 if isinstance(error, triton.CompilationError) else 0]
    return f"{type(error).__name__}: {line[:_ERROR_CHARACTERS]}".rstrip(".: ")
