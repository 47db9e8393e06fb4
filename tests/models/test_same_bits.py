"""A seeded request gives the same bits in every layout."""

import pytest

from shardmesh_worker._kernels import instruction_sets
from shardmesh_worker.backends import choice
from tests.support.checkpoints import REAL_MODEL
from tests.support.downloads import downloaded
from tests.support.engine import assert_serves_like_transformers, engine, seeded_replies
from tests.support.families import FAMILIES, save_family
from tests.support.images import save_mllama
from tests.support.qwen_vl import QWEN_VL, save_qwen_vl


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(tmp_path, family):
    expected = seeded_replies(save_family(tmp_path, family))
    assert seeded_replies(tmp_path, 3) == expected
    unequal = {"tensor_shares": "3,1,1,2", "enable_expert_parallel": True}
    assert seeded_replies(tmp_path, 2, 2, **unequal) == expected


@pytest.mark.parametrize("family", [*QWEN_VL, "mllama"])
def test_text_in_a_family_that_also_takes_images(tmp_path, family):
    folder = save_mllama(tmp_path) if family == "mllama" else save_qwen_vl(tmp_path, family)
    assert seeded_replies(folder, 3) == seeded_replies(folder, 2, 2) == seeded_replies(folder)


def test_the_real_model():
    expected = seeded_replies(folder := downloaded(REAL_MODEL))
    assert seeded_replies(folder, 4) == expected
    assert seeded_replies(folder, 3, tensor_shares="7,1,3") == expected
    assert seeded_replies(folder, 2, 2, pipeline_layers="1,29") == expected


@pytest.mark.parametrize(
    "flags", [{"dtype": "float32"}, {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_other_precisions_and_a_shard_for_each_head(tied_model, flags):
    assert seeded_replies(tied_model, 9, **flags) == seeded_replies(tied_model, **flags)


def test_it_holds_between_instruction_sets_only_if_their_vectors_are_equally_wide(monkeypatch):
    by_set = {}
    for name in instruction_sets():
        monkeypatch.setenv("SHARDMESH_INSTRUCTION_SET", name)
        by_set[name] = seeded_replies(downloaded(REAL_MODEL))
    with_vnni = by_set.pop("avx512", None)
    assert with_vnni is None or with_vnni == by_set["avx512bw"]
    assert len(set(map(repr, by_set.values()))) == len(by_set)


def test_ranks_with_different_instruction_sets_add_their_results(tmp_path, monkeypatch):
    names = iter([instruction_sets()[0], "baseline"])
    monkeypatch.setattr(choice, "_instruction_set", lambda: next(names))
    with engine(save_family(tmp_path, "deepseek_v3"), 2) as running:
        assert not any(one.executor.model.shard.gathers for one in running.runners.values())
        assert_serves_like_transformers(running, lengths=(1, 40))


def test_an_instruction_set_that_the_processor_lacks(tied_model, monkeypatch):
    monkeypatch.setenv("SHARDMESH_INSTRUCTION_SET", "AVX 9")
    with pytest.raises(choice.OperatorError, match=r"'AVX 9'.*one of these: .*baseline"):
        seeded_replies(tied_model)
