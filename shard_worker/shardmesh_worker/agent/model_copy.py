"""This host's copy of the weights: downloaded, checked against the config, and hashed."""

import asyncio
import hashlib
import json
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from shardmesh_common.tasks import in_background, together
from shardmesh_common.telemetry.logs import ProgressLog
from shardmesh_models.checkpoints.files import INDEX_FILES, files_read_by, passed_over, weight_files
from shardmesh_models.checkpoints.tensors import dtype_of, read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.fallback import Fallback, Model, read_model, refusal
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.membership_pb2 import ModelSource, Phase
from shardmesh_worker.agent.fallback_check import refusal_of
from shardmesh_worker.agent.hashes import file_hash, published_hash, stamp
from shardmesh_worker.progress import STALL_SECONDS, Activity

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
        self._checkpoint_files = list(source.checkpoint_files)
        self._share = 0.0
        self._advances = 0
        self._is_servable = False
        self._warnings: set[str] = set()
        self._draft = ModelCopy(source.draft, None, report) if source.HasField("draft") else None

    async def prefetch(self) -> None:
        """Download and hash while peers join. A pipeline's files depend on this host's stages."""
        if self._source.prefetches:
            await self.inspect()

    async def inspect(
        self, stages: Sequence[range] = (), *, with_hashes: bool = True
    ) -> WeightsCopy:
        """Look at the files as they are now. No `stages` stands for all layers."""
        async with self._busy:
            try:
                model = read_model(json.loads(self._source.config_json))
                if isinstance(model, Fallback) and not self._is_servable:
                    if why := await refusal_of(self._source.config_json, self._source.shards):
                        return WeightsCopy(refusal=str(refusal(model.name, why)))
                    self._is_servable = True
                if self._source.dummy_weights:
                    return WeightsCopy()
                folder, only_files = await self._fetch(model, stages)
                reading = in_background(lambda: self._read_headers(folder, model, only_files))
                copy, sizes = await self._follow("reading", reading)
                if with_hashes:
                    await self._add_hashes(copy, sizes)
                if self._draft:
                    if (draft := await self._draft.inspect(with_hashes=False)).error:
                        return draft
                    copy.draft_folder = draft.folder
                    copy.identity += draft.identity
                return copy
            except ModelError as error:
                return WeightsCopy(error=str(error))
            except OSError as error:
                return WeightsCopy(error=f"Cannot read {error.filename}: {error.strerror}.")
            finally:
                self._report(Phase(name="starting"))

    async def _fetch(self, model: Model, stages: Sequence[range]) -> tuple[Path, list[str]]:
        """The folder, and the files that these stages read if those are not all."""
        name, commit = self._source.location, self._source.commit
        if self._local or not commit:
            return self._local or Path(name), []
        from shardmesh_models.checkpoints import sources  # the hub's library is slow to import

        sources.use_cache(self._source.download_folder)

        def download() -> tuple[Path, list[str]]:
            self._checkpoint_files = self._checkpoint_files or sources.find_checkpoint(name, commit)
            files = every_file = self._checkpoint_files
            if (index := files[0]) in INDEX_FILES:
                folder = sources.download_weights(name, commit, [index], lambda _: None)
                files = every_file = weight_files(folder, [index])
                if not isinstance(model, Fallback):
                    whole = range(len(model.layers))
                    # Ranks may be asked for the MTP head, but never in a pipeline.
                    has_mtp = bool(model.stored_mtp) and whole in (stages or [whole])
                    widest = model.served_with(mtp=has_mtp)
                    shards = (Shard(widest, 0, 1, layers) for layers in stages or [whole])
                    # If the index has none of their tensors, the check says what is missing.
                    files = files_read_by(shards, folder / index) or every_file
            folder = sources.download_weights(name, commit, files, self._advance)
            return folder, [] if files == every_file else files

        return await self._follow(
            "downloading", in_background(download), lambda: sources.bytes_under_way(name)
        )

    def _read_headers(
        self, folder: Path, model: Model, only_files: list[str]
    ) -> tuple[WeightsCopy, dict[Path, int]]:
        is_local = self._local or not self._source.commit  # the scheduler looks at the hub's files
        if is_local and folder.is_dir():
            self._warn(passed_over(folder, os.listdir(folder), str(folder)))
        stored = read_checkpoint(folder, model, only_files, self._warn)
        files = sorted({tensor.file for tensor in stored.values()})
        stamps = [(file.name, file.stat().st_dev, stamp(file)) for file in files]
        identity = hashlib.sha256(repr(stamps).encode()).hexdigest()
        copy = WeightsCopy(folder=str(folder), identity=identity, dtype=dtype_of(stored, model))
        copy.only_files.extend(only_files)
        return copy, {file: file.stat().st_size for file in files}

    def _warn(self, warning: str | None) -> None:
        """Once, though the files are looked at for each group that forms."""
        if warning and warning not in self._warnings:
            self._warnings.add(warning)
            _log.warning("%s", warning)

    async def _add_hashes(self, copy: WeightsCopy, sizes: dict[Path, int]) -> None:
        done, total = dict.fromkeys(sizes, 0), sum(sizes.values())
        threads = asyncio.Semaphore(_HASHING_THREADS)

        async def hash_of(file: Path) -> str:
            def count(added: int) -> None:
                done[file] += added
                # A file that is being overwritten has grown since its size was taken, maybe from 0.
                read = sum(done.values())
                self._advance(read / max(read, total))

            async with threads:
                digest = await in_background(lambda: file_hash(file, count))
            done[file] = sizes[file]
            return digest

        digests = await self._follow("hashing", together(*map(hash_of, sizes)))
        for file, digest in zip(sizes, digests, strict=True):
            copy.hashes[file.name] = digest
            if published_hash(file) not in (None, digest):
                copy.damaged.append(file.name)

    def _advance(self, share: float) -> None:
        self._share = max(self._share, share)
        self._advances += 1

    async def _follow(self, name: str, task: Awaitable[T], sign: Callable[[], int] = int) -> T:
        """Report progress, or the lack of it. The task goes on, since it may yet move again."""
        work = asyncio.ensure_future(task)
        log = ProgressLog(_log, f"{name.capitalize()} {self._source.location}")
        limit = STALL_SECONDS[Activity.LOADING]
        self._share, seen, since, was_stalled = 0, None, time.monotonic(), False
        try:
            while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                if (now := (self._advances, sign())) != seen:
                    seen, since = now, time.monotonic()
                is_stalled = time.monotonic() - since > limit
                if (not is_stalled and log.update(self._share)) or is_stalled != was_stalled:
                    seconds = round(limit) if is_stalled else 0
                    self._report(Phase(name=name, progress=self._share, stalled_seconds=seconds))
                was_stalled = is_stalled
            return work.result()
        finally:
            work.cancel()
