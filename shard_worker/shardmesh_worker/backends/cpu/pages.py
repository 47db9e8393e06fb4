"""Memory from the system, in huge pages where they pay."""

import contextlib
import mmap

HUGE_PAGE_BYTES = 2 * 2**20


def untouched(size: int, small_pages: int = 2 * HUGE_PAGE_BYTES) -> mmap.mmap:
    """Zeros that take memory only as they are written.

    The first bytes have small pages, so that a cache that is hardly used stays small.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages refuses the advice
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        if size > small_pages:
            memory.madvise(mmap.MADV_HUGEPAGE, small_pages)
    return memory
