"""Launch settings that are tuned at warm-up: all ranks choose the same, and only right ones."""

import pytest
import torch

from shardmesh_worker.backends.cuda import tuning
from shardmesh_worker.backends.cuda.kernel_check import linear_calls
from shardmesh_worker.backends.cuda.matmul import Matmul
from shardmesh_worker.backends.cuda.operations import LAYER_KINDS, LaunchSettings
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.progress import Progress
from shardmesh_worker.rank import kernel_setup
from tests.gpu.device import DEVICE, backend
from tests.support.engine import ask, engine
from tests.support.families import save_family
from tests.support.oracle import PROMISED, assert_matches_transformers
from tests.support.quantized import save_quantized
from tests.support.threads import decoder_of, on_ranks

UNTUNED = [LaunchSettings()] * LAYER_KINDS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128}
    return save_quantized(save_family(folder / "source", "llama", **sizes), folder, "awq", 32)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Only of the settings. Compiled kernels stay shared."""
    named = tuning._cache_file
    monkeypatch.setattr(tuning, "_cache_file", lambda *given: tmp_path / named(*given).name)


def tuned(folder, monkeypatch, *clocks):
    """Each rank has all of the model, and a clock that gives the time for its settings."""
    timed = {}
    monkeypatch.setattr(tuning, "_seconds_of", lambda calls, *_: timed[id(calls)]())

    @torch.inference_mode()
    def work(group):
        on = backends[group.rank]
        timed[id(calls[group.rank])] = lambda: clocks[group.rank](on.operations.settings)
        tuning.Tuner(on, calls[group.rank], OnTheHost(group), Progress.create()).run()
        results[group.rank] = on.operations.settings

    backends, results = [backend(torch.float16) for _ in clocks], [None] * len(clocks)
    with torch.inference_mode():
        calls = [linear_calls(decoder_of(folder, on, SingleRank()), on) for on in backends]
    on_ranks(len(clocks), work)
    assert results == [results[0]] * len(clocks)
    return results[0]


class OnTheHost:
    def __init__(self, group):
        self._group = group

    def all_gather(self, x):
        return self._group.all_gather(x.cpu())


def likes_more_lines(settings):
    return 10 - settings[0].row_lines


def test_ranks_choose_by_their_total_time_and_later_starts_use_the_cache(model, monkeypatch):
    # Triton's interpreter runs one thread at a time, so there the kernels are not compared.
    monkeypatch.setattr(tuning.Tuner, "_is_right", lambda *_: True)

    def likes_fewer_warps(settings):
        return 10 + settings[1].row_warps + settings[0].row_lines / 2

    expected = [LaunchSettings(row_lines=2), LaunchSettings(row_warps=0.5), *UNTUNED[2:]]
    assert tuned(model[0], monkeypatch, likes_more_lines, likes_fewer_warps) == expected
    assert tuned(model[0], monkeypatch, lambda _: pytest.fail("it tunes again")) == expected


def test_a_damaged_cache_is_replaced(model, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning.Tuner, "_is_right", lambda *_: True)
    expected = tuned(model[0], monkeypatch, likes_more_lines)
    (file,) = tmp_path.iterdir()
    for damage in ("", "[1, 2]", file.read_text().replace("2", "64")):
        file.write_text(damage)
        assert tuned(model[0], monkeypatch, likes_more_lines) == expected != UNTUNED


def test_no_candidate_starts_after_the_time_is_up(model, monkeypatch):
    monkeypatch.setattr(tuning, "SECONDS", 0)
    assert tuned(model[0], monkeypatch, likes_more_lines) == UNTUNED


def test_faster_settings_with_wrong_results_are_left_out(model, monkeypatch, tmp_path):
    by_rows = Matmul.by_rows

    def wrong_with_more_lines(self, x, settings):
        return by_rows(self, x, settings) * settings.row_lines

    monkeypatch.setattr(tuning, "_ROWS", {"row_lines": 1})
    monkeypatch.setattr(tuning, "_FACTORS", (2,))
    assert tuned(model[0], monkeypatch, likes_more_lines)[0].row_lines == 2
    monkeypatch.setattr(Matmul, "by_rows", wrong_with_more_lines)
    assert tuned(model[0], monkeypatch, likes_more_lines) == UNTUNED  # from the cache
    next(tmp_path.iterdir()).unlink()
    assert tuned(model[0], monkeypatch, likes_more_lines) == UNTUNED


@pytest.mark.hardware
def test_a_tuned_rank_matches_transformers(model, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_setup, "LEAST_TUNED_WIDTH", 0)
    monkeypatch.setattr(tuning, "_LEAST_GAIN", -1)  # so that it changes every setting
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
    with engine(model[0], device=DEVICE, kv_cache_memory="50MiB", **sizes) as running:
        (reply,) = running.generate(ask([5, 6, 7], 8, logprobs=3))
    assert_matches_transformers(model[1], [5, 6, 7], reply, PROMISED)
    assert "2" in next(tmp_path.glob("*.json")).read_text()
