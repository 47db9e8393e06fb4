"""Tries a few launch settings of the linear layers on this GPU, and keeps the fastest.

All ranks of a group time the same candidates and add their times, so all choose the same.
"""

import contextlib
import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import cast

import torch
import triton
from torch import Tensor

from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.comparisons import compare_rows
from shardmesh_worker.backends.cuda.operations import (
    LAYER_KINDS,
    LaunchSettings,
    Operation,
    Versions,
    noise,
)
from shardmesh_worker.distributed.collectives import Group
from shardmesh_worker.progress import Activity, Progress

_log = logging.getLogger(__name__)
SECONDS = 30  # after which no further candidate starts
_LEAST_GAIN = 0.005  # of all linear layers' time. Less could be noise.
_REPLAYS = 8
# Each setting in turn, with the number of rows at which it matters.
_ROWS = {"row_warps": 1, "row_lines": 1, "split_programs": 16}
_FACTORS = 2, 0.5
_QUANTIZED_KINDS = 3  # only those split their sums

Calls = Sequence[tuple[Versions, Tensor]]  # each linear layer, with a row of its inputs


class Tuner:
    def __init__(
        self, backend: CudaBackend, calls: Calls, group: Group, progress: Progress
    ) -> None:
        self._backend, self._calls, self._group, self._progress = backend, calls, group, progress
        self._operations, self._deadline = backend.operations, time.monotonic() + SECONDS
        self._is_late = False

    def run(self) -> None:
        """Sets the back end's settings. All ranks call it together."""
        operations, file = self._operations, _cache_file(self._calls, self._backend)
        if any(map(any, self._from_all([Operation.MATMUL in operations.replaced]))):
            return
        # One rank's cache is enough, so that a new host does not hold up a group's restart.
        if cached := next(filter(all, self._from_all(_read(file))), None):
            operations.settings = _settings_of(cached)
            if not all(
                map(all, self._from_all([self._is_right(one) for one in {*_ROWS.values()}]))
            ):
                operations.settings = [LaunchSettings()] * LAYER_KINDS
        else:
            self._search()
        with contextlib.suppress(OSError):  # then the next start only tunes again
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([factor for one in operations.settings for factor in one]))

    def _search(self) -> None:
        own = {_kind(versions) for versions, _ in self._calls}
        used = zip(*self._from_all([kind in own for kind in range(LAYER_KINDS)]), strict=True)
        kinds = [kind for kind, ranks in enumerate(used) if any(ranks)]
        settings = self._operations.settings
        for name, rows in _ROWS.items():
            to_beat = first = self._total_seconds(rows, None)
            for kind in (one for one in kinds if rows == 1 or one < _QUANTIZED_KINDS):
                for factor in _FACTORS:
                    if self._is_late:
                        return
                    kept, settings[kind] = settings[kind], settings[kind]._replace(**{name: factor})
                    if (seconds := self._total_seconds(rows, kind)) < (1 - _LEAST_GAIN) * to_beat:
                        to_beat = seconds
                        break
                    settings[kind] = kept
            _log.info("Tuning %s took %.0f µs of matmuls to %.0f", name, 1e6 * first, 1e6 * to_beat)

    def _total_seconds(self, rows: int, changed: int | None) -> float:
        """Of all ranks. It is infinite if a kernel of the changed kind is wrong."""
        is_right = changed is None or self._is_right(rows, changed)
        seconds = _seconds_of(self._calls, rows, self._progress) if is_right else math.inf
        times, late = zip(
            *self._from_all([seconds, time.monotonic() > self._deadline]), strict=True
        )
        self._is_late = any(late)
        return float(sum(times))

    def _is_right(self, rows: int, kind: int | None = None) -> bool:
        """Other settings are other code, which the check at warm-up has not seen."""
        distinct = {(one.variant, x.shape, x.dtype): (one, x) for one, x in self._calls}
        try:
            for versions, x in distinct.values():
                if kind in (None, _kind(versions)):
                    self._progress.advance(Activity.COMPUTING)  # each may compile a kernel
                    compare_rows(versions, [noise(rows, x.shape[1]).to(x)], self._backend.dtype)
        except Exception:  # Triton, its assembler and the driver have many kinds
            _log.warning("Launch settings are left out, since they fail", exc_info=True)
            return False
        return True

    def _from_all(self, values: Sequence[float]) -> list[list[float]]:
        own = torch.tensor(values, dtype=torch.float32, device=self._backend.device)
        return cast(list[list[float]], self._group.all_gather(own).tolist())


def _kind(versions: Versions) -> int:
    return cast(tuple[int, ...], versions.variant)[0]


def _seconds_of(calls: Calls, rows: int, progress: Progress) -> float:
    """All layers in turn and in a graph, so that neither the cache nor the host counts."""
    works = [functools.partial(versions.kernel, x.repeat(rows, 1)) for versions, x in calls]
    graph = torch.cuda.CUDAGraph()
    for work in works:
        progress.advance(Activity.COMPUTING)
        work()
    graph.capture_begin(capture_error_mode="thread_local")
    for work in works:
        work()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3


def _cache_file(calls: Calls, backend: CudaBackend) -> Path:
    """Beside Triton's compiled kernels. It is named for all that the result depends on."""
    gpu = torch.cuda.get_device_name(backend.device) if backend.device.type == "cuda" else ""
    own = resources.files("shardmesh_worker.backends.cuda")
    names = "matmul.py", "tuning.py", "kernels/matmul.py", "kernels/row_matmul.py"
    layers = [(versions.variant, x.dtype) for versions, x in calls]
    facts = gpu, triton.__version__, [(own / name).read_bytes() for name in names], layers
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    return Path(triton.knobs.cache.dir, "shardmesh", f"{key[:32]}.json")


def _read(file: Path) -> list[float]:
    """Zeros if it is missing or damaged."""
    count = LAYER_KINDS * len(LaunchSettings._fields)
    with contextlib.suppress(OSError, ValueError, TypeError):
        factors = [float(one) for one in json.loads(file.read_text())]
        if len(factors) == count and {*factors} <= {1, *_FACTORS}:
            return factors
    return [0] * count


def _settings_of(factors: list[float]) -> list[LaunchSettings]:
    size = len(LaunchSettings._fields)
    return [LaunchSettings(*factors[at : at + size]) for at in range(0, len(factors), size)]
