"""Passes one line from torchrun's first process to the others, through torchrun's own store.

It runs as a process of its own, because an agent never imports torch.
Usage: SECONDS, with the line on the first process's standard input.
"""

import os
import sys
from datetime import timedelta

from torch.distributed.rendezvous import rendezvous

timeout = timedelta(seconds=float(sys.argv[1]))
store, rank, size = next(rendezvous("env://", timeout=timeout))
key = f"shardmesh-doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
if rank == 0:
    store.set(key, sys.stdin.readline())
    # This process may be the one that serves the store.
    store.wait([key, *(f"{key}/{other}" for other in range(1, size))], timeout)
else:
    print(store.get(key).decode(), flush=True)
    store.set(f"{key}/{rank}", "")
