"""No step of any size needs a kernel that the warm-up has not compiled."""

import pytest

from shardmesh_worker.backends.cuda import kernel_check, tuning
from shardmesh_worker.backends.cuda.operations import LaunchSettings
from shardmesh_worker.rank import kernel_setup
from tests.fake_cuda.fake_driver import LateCompilation
from tests.gpu.layers import few_layers
from tests.support.families import save_family
from tests.support.mtp import save_with_head
from tests.support.scaled import save_fp8

# Past the most rows that a graph or a quantized matmul takes.
LARGE = {"step_tokens": 1100, "max_length": 1200, "sequences": 20, "max_kv_tokens": 4096}
# Capture would compile kernels for many sizes, and so hide what the warm-up misses.
EAGER = LARGE | {"enforce_eager": True}


def test_recurrent_layers_and_experts(rank, tmp_path):
    family = "qwen3_5_moe_text"
    rank.start(save_family(tmp_path, family, **few_layers(family, 2)), **EAGER)
    rank.serve_every_size()
    assert rank.driver.calls["scan_chunks"]


def test_quantized_experts_with_adapters(rank, every_kernel):
    rank.start(every_kernel, lora_slots=2, lora_rank=4, lora_experts=True, **EAGER)
    rank.serve_every_size()
    assert rank.driver.calls["tile_rows"]


def test_a_quantized_draft_model(rank, llama, every_kernel):
    rank.start(llama, draft=every_kernel, draft_tokens=2, **EAGER)
    rank.driver.calls.clear()
    rank.serve_every_size()
    assert rank.driver.calls["widen"]  # the draft model has read a long prompt


def test_a_quantized_mtp_head(rank, tmp_path):
    source, _ = save_with_head(tmp_path, "deepseek_v32", intermediate_size=64)
    rank.start(save_fp8(source, (4, 8))[0], draft_tokens=2, mtp=True, **EAGER)
    rank.serve_every_size()
    assert rank.driver.calls["choose_tokens"]


def test_tuned_settings(rank, every_kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_setup, "LEAST_TUNED_WIDTH", 0)
    monkeypatch.setattr(tuning, "SECONDS", 3600)
    # What ranks exchange would be read as zeros.
    monkeypatch.setattr(tuning.Tuner, "_from_all", lambda _, values: [values])
    monkeypatch.setattr(tuning.Tuner, "_is_right", rank.tensors.reading()(tuning.Tuner._is_right))
    rank.start(every_kernel, **LARGE | {"step_tokens": 40, "sequences": 4})
    assert LaunchSettings(2, 2, 2) in rank.backend.operations.settings
    rank.serve_every_size()


def test_a_tiling_that_the_warm_up_misses_is_found(rank, every_kernel, monkeypatch):
    monkeypatch.setattr(kernel_check, "check_kernels", lambda *_: [])
    rank.start(every_kernel, **EAGER)
    with pytest.raises(LateCompilation, match="multiply"):
        rank.serve_every_size()
