import gc
import subprocess
import sys

import pytest

from shardmesh_common.imports import gc_paused


def test_collection_resumes_after_the_outermost_pause_even_if_an_import_fails():
    with pytest.raises(ImportError), gc_paused():
        with gc_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


def test_what_a_standby_imports_asks_nothing_of_cuda_and_starts_no_thread():
    """A fork could not use its GPU after even `is_available`."""
    program = """
import os, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: os._exit(3)
import shardmesh_worker.rank.lifecycle
assert len(os.listdir("/proc/self/task")) == 1
"""
    subprocess.run([sys.executable, "-c", program], env={"OPENBLAS_NUM_THREADS": "1"}, check=True)
