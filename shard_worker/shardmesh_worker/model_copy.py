"""This host's copy of the weights: downloaded, checked against the config, and hashed on demand."""

import asyncio
import collections
import functools
import hashlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from shardmesh_common.logs import ProgressLog
from shardmesh_common.tasks import in_background, together
from shardmesh_models.checkpoint import dtype_of, read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.foreign import Foreign, Model, read_model, refusal
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.membership_pb2 import ModelSource, Phase
from shardmesh_worker.foreign_check import refusal_of
from shardmesh_worker.hashes import file_hash, published_hash, stamp
from shardmesh_worker.progress import STALL_SECONDS, Activity
from shardmesh_worker.resources import boot_id

T = TypeVar("T")
_log = logging.getLogger(__name__)
_HASHING_THREADS = 8
_POLL_SECONDS = 0.25


class ModelCopy:
    def __init__(
        self, source: ModelSource, local: Path | None, report: Callable[[Phase], None]
    ) -> None:
        self._source = source
        # A config file that all services share gives workers the scheduler's own MODEL.
        self._local = None
        if local and str(local) != source.location:
            self._local = local.expanduser().absolute()
        self._report = report
        self._busy = asyncio.Lock()
        self._share = 0.0
        self._is_servable = False
        self._draft = ModelCopy(source.draft, None, report) if source.HasField("draft") else None

    async def inspect(self, *, with_hashes: bool) -> WeightsCopy:
        """Look at the files as they are now."""
        async with self._busy:
            try:
                model = read_model(json.loads(self._source.config_json))
                if isinstance(model, Foreign) and not self._is_servable:
                    if why := await refusal_of(self._source.config_json, self._source.shards):
                        return WeightsCopy(refusal=str(refusal(model.name, why)))
                    self._is_servable = True
                if self._source.dummy_weights:
                    return WeightsCopy()
                folder = await self._folder()
                reading = in_background(lambda: self._read_headers(folder, model))
                copy, sizes = await self._follow("reading", reading)
                if with_hashes:
                    await self._add_hashes(copy, sizes)
                if self._draft:
                    if (draft := await self._draft.inspect(with_hashes=False)).error:
                        return draft
                    copy.draft_folder = draft.folder
                return copy
            except ModelError as error:
                return WeightsCopy(error=str(error))
            except OSError as error:
                return WeightsCopy(error=f"Cannot read {error.filename}: {error.strerror}.")
            finally:
                self._report(Phase(name="starting"))

    async def _folder(self) -> Path:
        source = self._source
        if self._local or not source.commit:
            return self._local or Path(source.location)
        from shardmesh_models import sources  # the hub's library is slow to import

        def download() -> Path:
            files = source.weight_files
            return sources.download_weights(source.location, source.commit, files, self._advance)

        return await self._follow(
            "downloading", in_background(download), lambda: sources.bytes_under_way(source.location)
        )

    def _read_headers(self, folder: Path, model: Model) -> tuple[WeightsCopy, dict[Path, int]]:
        stored = read_checkpoint(folder, model)
        files = sorted({tensor.file for tensor in stored.values()})
        stamps = [boot_id(), *((file.name, file.stat().st_dev, stamp(file)) for file in files)]
        identity = hashlib.sha256(repr(stamps).encode()).hexdigest()
        copy = WeightsCopy(folder=str(folder), identity=identity, dtype=dtype_of(stored, model))
        return copy, {file: file.stat().st_size for file in files}

    async def _add_hashes(self, copy: WeightsCopy, sizes: dict[Path, int]) -> None:
        waiting, total = collections.deque(sizes), sum(sizes.values())
        done = dict.fromkeys(sizes, 0)
        hashes: dict[Path, str] = {}

        async def hash_some() -> None:
            while waiting:
                file = waiting.popleft()

                def count(added: int, file: Path = file) -> None:
                    done[file] += added
                    self._advance(sum(done.values()) / total)

                hashes[file] = await in_background(functools.partial(file_hash, file, count))
                done[file] = sizes[file]

        await self._follow("hashing", together(*(hash_some() for _ in range(_HASHING_THREADS))))
        for file, digest in sorted(hashes.items()):
            copy.hashes[file.name] = digest
            if published_hash(file) not in (None, digest):
                copy.damaged.append(file.name)

    def _advance(self, share: float) -> None:
        self._share = share

    async def _follow(self, name: str, task: Awaitable[T], sign: Callable[[], int] = int) -> T:
        """Report progress, or the lack of it. The task goes on, since it may yet move again."""
        work = asyncio.ensure_future(task)
        log = ProgressLog(_log, f"{name.capitalize()} {self._source.location}")
        limit = STALL_SECONDS[Activity.LOADING]
        self._share, seen, since, was_stalled = 0, None, time.monotonic(), False
        try:
            while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                if (now := (self._share, sign())) != seen:
                    seen, since = now, time.monotonic()
                is_stalled = time.monotonic() - since > limit
                if (not is_stalled and log.update(self._share)) or is_stalled != was_stalled:
                    seconds = round(limit) if is_stalled else 0
                    self._report(Phase(name=name, progress=self._share, stalled_seconds=seconds))
                was_stalled = is_stalled
            return work.result()
        finally:
            work.cancel()
