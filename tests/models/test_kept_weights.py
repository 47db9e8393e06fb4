"""A rank that takes over packed weights, or a loaded model, gives the same bits without reading."""

import contextlib
import os
from unittest import mock

import pytest

from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.rank.retained import GroupHandle, Retained
from shardmesh_worker.weights.grouped import Grouped
from shardmesh_worker.weights.matrix import Dense
from tests.support.engine import seeded_replies
from tests.support.families import save_family
from tests.support.quantized import save_quantized


@pytest.fixture
def files():
    kept = [Retained(KeptWeights.create()) for _ in range(2)]
    yield kept
    for one in kept:
        os.close(one.file.descriptor)


@contextlib.contextmanager
def without_reading():
    error = AssertionError("a matrix was read")
    with (
        mock.patch.object(Dense, "load", side_effect=error),
        mock.patch.object(Grouped, "load", side_effect=error),
    ):
        yield


@pytest.mark.parametrize("family", ["gemma4_text", "gpt2", "gpt_oss", "nemotron_h", "qwen3_next"])
def test_packed_weights_are_mapped(tmp_path, files, family):
    expected = seeded_replies(save_family(tmp_path, family), 2, kept=files)
    with without_reading():
        assert seeded_replies(tmp_path, 2, kept=files) == expected


def test_latent_attention_which_reads_two_matrices_itself(tmp_path, files):
    expected = seeded_replies(save_family(tmp_path, "deepseek_v32"), 2, kept=files)
    assert seeded_replies(tmp_path, 2, kept=files) == expected == seeded_replies(tmp_path)


def test_quantized_weights_in_another_order_and_a_draft_model(tmp_path, files, tied_model):
    source = save_family(tmp_path / "source", "llama", intermediate_size=96)
    folder, _ = save_quantized(source, tmp_path, "gptq", 16, "own")
    flags = {"speculative_model": str(tied_model), "kept": files}
    expected = seeded_replies(folder, 2, **flags)
    with without_reading():
        assert seeded_replies(folder, 2, **flags) == expected


@pytest.mark.parametrize(
    "change", [{"tensor_shares": "1,3"}, {"quantization": "int8"}, {"dtype": "float32"}], ids=str
)
def test_another_slice_is_read(tied_model, files, change):
    seeded_replies(tied_model, 2, kept=files)
    expected = seeded_replies(tied_model, 2, **change)
    assert seeded_replies(tied_model, 2, kept=files, **change) == expected
    assert seeded_replies(tied_model, 2, kept=files[::-1], **change) == expected


def test_a_load_that_was_cut_short_leaves_nothing_to_map(tied_model, files):
    expected = seeded_replies(tied_model, kept=files)
    with without_reading(), pytest.raises(AssertionError, match="was read"):
        seeded_replies(tied_model, kept=files, dtype="float32")
    assert seeded_replies(tied_model, kept=files) == expected


def test_a_process_goes_on_with_its_model_in_a_new_group(tied_model):
    kept = [Retained(group=GroupHandle()) for _ in range(4)]
    flags = {"backend": "reference", "kept": kept}
    expected = seeded_replies(tied_model, 2, 2, **flags)
    with without_reading():
        assert seeded_replies(tied_model, 2, 2, **flags) == expected
    kept[1] = Retained(group=GroupHandle())  # that of the rank which has failed
    assert seeded_replies(tied_model, 2, 2, **flags) == expected
    assert seeded_replies(tied_model, **flags) == seeded_replies(tied_model, backend="reference")
