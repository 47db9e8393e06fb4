"""The kernels, compiled for real GPUs at the shapes of real models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.layers import kernel_names
from tests.gpu.real_shapes import MODELS

SPILL_BUDGET = 128  # bytes a thread. Without any spill, sine and cosine take 32.
# Between them, these have every kernel, and the largest tiles of each.
HARDEST = ["Llama-3.1-8B, GPTQ with act-order", "Gemma-3-12B, global"]
HARDEST += ["DeepSeek-V3.2", "Gemma-4-31B, global, int8", "Nemotron-3-Nano, FP8 cache"]
_SECONDS = 900  # far more than any takes, even beside other tests
pytestmark = pytest.mark.timeout(_SECONDS + 30)


def lines_of(module, *arguments):
    output = subprocess.check_output(
        [sys.executable, "-m", f"tests.gpu.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        timeout=_SECONDS,
    )
    return list(map(json.loads, output.splitlines()))


@pytest.mark.parametrize(
    ("capability", "shared_kib", "dtype", "models"),
    [
        pytest.param(90, 227, "bfloat16", MODELS, id="sm_90"),
        pytest.param(80, 163, "bfloat16", HARDEST, id="sm_80"),
        pytest.param(86, 99, "float16", HARDEST, id="sm_86"),
        pytest.param(75, 64, "float16", HARDEST, id="sm_75"),
    ],
)
def test_every_kernel_compiles_to_code_that_suits_the_gpu(capability, shared_kib, dtype, models):
    compiled = lines_of("compile_kernels", capability, shared_kib * 1024, dtype, *models)
    unused = set() if capability >= 80 else {"scan_chunks"}
    assert {one["kernel"] for one in compiled} == kernel_names() - unused
    assert [one for one in compiled if one["shared_bytes"] > shared_kib * 1024] == []
    assert [one for one in compiled if one["stack_bytes"] > SPILL_BUDGET] == []

    with_dots = "attend", "multiply", "score_tokens", "scan_chunks", "shrink", "expand"
    matmuls = [one for one in compiled if one["kernel"] in with_dots]
    assert {one["uses_tensor_cores"] for one in matmuls} == {capability >= 80}

    # The exponents of sigmoids and decays are no differences of large numbers.
    others = "gate", "multiply", "multiply_row", "convolve", "scan", "scan_chunks"
    softmaxes = [one for one in compiled if one["kernel"] not in others]
    softmaxes = [one for one in softmaxes if one["fused_exponents"] is not None]
    assert {one["kernel"] for one in softmaxes} == {
        "attend",
        "merge_parts",
        "route",
        "adjust_logits",
        "find_floors",
    }
    assert [one for one in softmaxes if one["fused_exponents"]] == []


def test_a_softmax_that_scales_first_and_spills_is_noticed():
    ((fused_exponents, stack_bytes),) = lines_of("flawed_kernels")
    assert fused_exponents == 512
    assert stack_bytes > SPILL_BUDGET
