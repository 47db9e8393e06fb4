"""Threads for templates and the tokenizer, so that streams go on meanwhile."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardmesh_router.request import Caller

T = TypeVar("T")
_LARGE_BYTES = 2**16
# Large requests have a thread of their own, or a few of them would keep every small one waiting.
_FOR_LARGE = ThreadPoolExecutor(1)


async def in_thread(caller: Caller, work: Callable[[], T]) -> T:
    pool = _FOR_LARGE if caller.request_bytes > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(pool, work)
