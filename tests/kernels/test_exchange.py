import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardmesh_worker._kernels import Exchange


def exchanges(ranks, timeout=30):
    memory = np.frombuffer(mmap.mmap(-1, Exchange.bytes_needed(ranks)), np.uint8)
    return [Exchange(memory, rank, ranks, timeout) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_every_rank_gets_the_sum_in_rank_order_and_every_part(ranks):
    generator = np.random.default_rng(0)
    sizes = [1, 576, 65_536, 65_537, 200_001, *[7] * 200]
    rounds = [generator.standard_normal((ranks, 1, size), np.float32) for size in sizes]

    def take_part(rank, exchange):
        for parts in rounds:
            total, gathered = parts[rank].copy(), np.empty_like(parts[:, 0])
            exchange.all_gather(total[0].view(np.uint8), gathered.view(np.uint8))
            exchange.all_reduce(total)
            assert_array_equal(gathered, parts[:, 0])
            assert_array_equal(total, functools.reduce(np.add, parts))

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(take_part, range(ranks), exchanges(ranks)))


def test_a_wait_ends_and_names_the_late_rank():
    with pytest.raises(RuntimeError, match="rank 1 did not reach"):
        exchanges(2, timeout=0.2)[0].all_reduce(np.ones((1, 4), np.float32))
