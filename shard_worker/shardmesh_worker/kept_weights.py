"""Shared memory in which a CPU rank packs its weights. Its agent keeps it for the next rank."""

import hashlib
import os
from typing import Self


class KeptWeights:
    """It starts with a digest of what it holds, which is written last. The kernels own the rest."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> Self:
        return cls(os.memfd_create("shardmesh-weights"))

    @property
    def nbytes(self) -> int:
        return 512 * os.fstat(self.descriptor).st_blocks

    def holds(self, key: bytes) -> bool:
        digest = hashlib.sha256(key).digest()
        return os.pread(self.descriptor, len(digest), 0) == digest

    def label(self, key: bytes) -> None:
        os.pwrite(self.descriptor, hashlib.sha256(key).digest(), 0)

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
