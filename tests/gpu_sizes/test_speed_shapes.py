"""The models whose speed `gpu-check` measures, which only a GPU is given."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.ceilings import Machine, ceiling
from benchmarks.gpu import shapes
from benchmarks.workloads import Workload
from shardmesh_models.families.config import named_dtype
from shardmesh_models.json_files import read_object
from shardmesh_models.specs.architecture import Architecture
from shardmesh_scheduler.memory_plan import Device, MemoryPlan
from shardmesh_scheduler.settings import EngineSettings

_H100 = Device("cuda", 80 * 2**30, 80 * 2**30)


@pytest.mark.parametrize(
    ("name", "published", "active"),
    [("1B", 1.236e9, 1.236e9), ("8B", 8.03e9, 8.03e9), ("30B-A3B", 30.53e9, 3.353e9)],
)
def test_a_shape_has_the_published_size_for_the_peer_and_for_the_ceiling(
    tmp_path, name, published, active
):
    config = shapes.BY_NAME[name]
    saved = read_object(shapes.save(config, tmp_path) / "config.json")
    assert named_dtype(saved) == "bfloat16"
    assert AutoTokenizer.from_pretrained(tmp_path).decode([128_255]) == " w128255"
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(config)
    assert peer.num_parameters() == pytest.approx(published, rel=1e-3)

    only_looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    one_stream = Workload("one stream", clients=1, shared=0, own=1, output=2)
    speed = ceiling(one_stream, Architecture.from_config(saved), Machine(3e12, 7e14))
    assert 3e12 / speed == pytest.approx(2 * (active - only_looked_up), rel=2e-3)


@pytest.mark.parametrize(("name", "published"), [("8B-FP8", 9.08e9), ("8B-4bit", 5.73e9)])
def test_a_quantized_shape_has_the_bytes_of_published_checkpoints(tmp_path, name, published):
    saved = read_object(shapes.save(shapes.BY_NAME[name], tmp_path) / "config.json")
    plan = MemoryPlan(Architecture.from_config(saved), EngineSettings(), [_H100], "bfloat16")
    assert plan.ranks[0].weights == pytest.approx(published, rel=0.02)
