import json
import re
import sys
from pathlib import Path

import pytest

from shardmesh_worker.backends import cuda
from tests.support.processes import run

KERNELS = {
    name
    for file in Path(cuda.__file__).parent.glob("*.py")
    for name in re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", file.read_text())
}


@pytest.mark.parametrize(
    ("capability", "shared_kib", "dtype"),
    [(75, 64, "float16"), (80, 163, "bfloat16"), (86, 99, "float16"), (90, 227, "bfloat16")],
)
def test_every_kernel_compiles_and_fits_the_cards_shared_memory(capability, shared_kib, dtype):
    result = run(
        *(capability, shared_kib * 1024, dtype),
        command=(sys.executable, "-m", "tests.gpu.compile_kernels"),
        env={"TRITON_INTERPRET": "0"},
    )
    assert result.returncode == 0, result.stderr
    compiled = [json.loads(line) for line in result.stdout.splitlines()]
    assert {name for name, _ in compiled} == KERNELS
    assert [(name, shared) for name, shared in compiled if shared > shared_kib * 1024] == []
