"""The runner with CUDA graphs, fed by the real planner with two steps in flight."""

import collections
import functools
import gc
import json
import random
from array import array

import numpy as np
import pytest
import torch
import triton

from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.pieces import layer_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_protos.v1.membership_pb2 import Step
from shardmesh_protos.v1.tokens_pb2 import SampledToken, Sampling
from shardmesh_scheduler.core.plan import Limits
from shardmesh_scheduler.core.planner import Planner
from shardmesh_scheduler.core.sequence import Sequence
from shardmesh_worker.backends.interface import Norm
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.model.kv_cache import SequenceSpan
from shardmesh_worker.runner import graph_executor
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.graph_executor import GraphExecutor
from shardmesh_worker.runner.graphs import (
    Graphs,
    capture_sizes,
    leave_default_stream,
    prompt_capture_sizes,
)
from shardmesh_worker.runner.runner import Runner
from shardmesh_worker.weights.reader import RandomWeights
from tests.gpu.device import CPU_REFERENCE, DEVICE, FULL_SIZE, HALF_TYPES, backend
from tests.gpu.layers import few_layers
from tests.gpu.near_ties import WITHOUT_TIES, assert_answer_follows
from tests.support.checkpoints import VOCABULARY
from tests.support.families import save_family
from tests.support.oracle import PROMISED
from tests.support.threads import context_of, decoder_of

SEQUENCES, STEP_TOKENS, BLOCKS = (20, 100, 50) if FULL_SIZE else (4, 40, 5)
STYLES = [
    {"logprobs": 3, "logit_bias": {9: 3, 40: -9}, "stop_token_ids": [9], "min_tokens": 3},
    {"temperature": 1, "top_k": 20, "top_p": 0.9, "logprobs": 0, "first_padding": 99},
    {"temperature": 0.5, "presence_penalty": 1, "frequency_penalty": 2},
    {"repetition_penalty": 3, "logprobs": 20, "prompt_logprobs": 2},
]


def architecture(folder):
    return Architecture.from_config(json.loads((folder / "config.json").read_text()))


def decoder(folder, on):
    return decoder_of(folder, on, SingleRank())


def device_runner(folder, dtype, *, graphs, graph_tokens=STEP_TOKENS):
    """Its `launch`, and the sizes of the graphs that it has replayed since it started."""

    def replay(graphs, sizes, size):
        sizes.append(size)
        Graphs.replay(graphs, size)

    gc.collect()  # an earlier test's graphs must not be freed while these live
    on = backend(dtype, StepLimits(STEP_TOKENS, SEQUENCES, 256, graph_tokens))
    leave_default_stream(DEVICE)
    executor = GraphExecutor(
        decoder(folder, on), Stage(SingleRank()), on.limits, KvLayout(), BLOCKS
    )
    if FULL_SIZE:
        executor.warm_up()
    if graphs:
        executor.capture()
    replayed = {"decodes": [], "prompts": []}
    for kind, sizes in zip(
        (executor.graphs, executor.prompt_graphs), replayed.values(), strict=True
    ):
        kind.replay = functools.partial(replay, kind, sizes)
    return Runner(executor, Stage(SingleRank())).launch, replayed


def reference_logits(model, prompt, answer):
    """A row for each token of the answer, given all tokens before it."""
    ids = prompt + [token.token_id for token in answer[:-1]]
    context = context_of(model, BLOCKS)
    context.cache.begin_step([SequenceSpan(0, len(ids), [range(BLOCKS)])])
    return model.logits(model.forward(torch.tensor(ids), context, None)[-len(answer) :])


class Cell:
    def __init__(self, requests):
        """Each request is a prompt, a count of tokens to generate, and a style."""
        self.planner = Planner(Limits(BLOCKS, SEQUENCES, STEP_TOKENS))
        self.sampling = []
        for number, (prompt, count, style) in enumerate(requests):
            self.planner.add(Sequence(number, prompt, count))
            plain = {"top_p": 1, "repetition_penalty": 1, "seed": number}
            self.sampling.append(Sampling(**plain | style))

    def step(self, plan):
        step = Step(released_ids=plan.released_ids)
        for one in plan.admitted:
            step.admissions.add(
                sequence_id=one.id,
                token_ids=one.tokens,
                prompt_length=one.prompt_length,
                max_length=one.max_length,
                cached_tokens=one.computed,
                sampling=self.sampling[one.id],
            )
        for sequence, length, new_blocks, _ in plan.chunks:
            step.chunks.sequence_ids.append(sequence.id)
            step.chunks.counts.append(length)
            step.chunks.block_counts.append(len(new_blocks))
            step.chunks.new_blocks.extend(new_blocks)
        return step

    def answers(self, launch):
        answers, in_flight = [[] for _ in self.sampling], collections.deque()
        while True:
            while len(in_flight) < 2 and (plan := self.planner.plan()):
                in_flight.append((plan, launch(self.step(plan))))
            if not in_flight:
                return answers
            plan, result = in_flight.popleft()
            token_ids, details = (done := result()).token_ids, dict(done.details)
            for sequence, row, _ in self.planner.apply(plan, token_ids, done.counts):
                answers[sequence.id].append(details.get(row, SampledToken(token_id=token_ids[row])))


def crowd():
    rng = random.Random(0)
    if FULL_SIZE:
        shapes = [(rng.randint(1, 16), rng.randint(40, 80)) for _ in range(30)] + [(130, 99)]
    else:
        shapes = [(13, 8), (13, 8), (13, 8), (1, 2)]
    return [
        (rng.choices(range(VOCABULARY), k=prompt), count, STYLES[number % len(STYLES)])
        for number, (prompt, count) in enumerate(shapes)
    ]


@pytest.mark.parametrize("graphs", [True, False] if FULL_SIZE else [True])
def test_a_crowd_gets_the_answers_of_the_reference(untied_model, graphs):
    launch, replayed = device_runner(untied_model, torch.float32, graphs=graphs)
    cell = Cell(crowd())
    answers = cell.answers(launch)
    assert cell.planner.preemptions
    assert set(replayed["decodes"]) == (set(capture_sizes(SEQUENCES)) if graphs else set())
    assert (len(set(replayed["prompts"])) > 1) == graphs

    reference = decoder(untied_model, CPU_REFERENCE)
    for (prompt, count, _), sampling, answer in zip(crowd(), cell.sampling, answers, strict=True):
        assert len(answer) == count
        assert_answer_follows(reference_logits(reference, prompt, answer), sampling, prompt, answer)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_graphs_give_the_same_bits_as_eager_steps(tied_model, dtype):
    """Prompts run eagerly in both, since a graph's padding would change cuBLAS's kernels."""
    requests = [([number, 7], 30 if FULL_SIZE else 3, STYLES[number]) for number in range(2)]
    (with_graphs, replayed), (eager, not_replayed) = (
        device_runner(tied_model, dtype, graphs=graphs, graph_tokens=0) for graphs in (True, False)
    )
    assert Cell(requests).answers(with_graphs) == Cell(requests).answers(eager)
    assert (set(replayed["decodes"]), not_replayed["decodes"]) == ({2}, [])


@pytest.mark.parametrize(
    "family", ["qwen3_5_text"] + ["gemma4_text", "glm_moe_dsa", "nemotron_h"] * FULL_SIZE
)
def test_a_padded_graph_keeps_each_rows_state_slot_and_rope_positions(
    tmp_path, monkeypatch, family
):
    def decoded(executor):
        batch, rows = Batch(), range(3)
        for row in rows:
            span = SequenceSpan(0, 2, [[row]], 2 - row)
            batch.add_prefill(span, array("q", [5 + row, 9]), scored=0, samples=True)
        executor.forward(batch)
        executor.sampler.last_tokens[:3] = executor.backend.indices([7, 8, 9])
        for start in (2, 3):
            batch = Batch()
            for row in rows:
                rope = np.full((3, 1), start + 10 * row, np.int32)
                batch.add_decode(SequenceSpan(start, 1, [[row]], 2 - row, (), rope), row, [])
            if start == 2:
                span = SequenceSpan(0, 3, [[3]], 3)
                batch.add_prefill(span, array("q", [4, 5, 6]), scored=0, samples=True)
            logits = executor.logits(executor.forward(batch))
        return logits.log_softmax(-1).cpu()

    gc.collect()
    leave_default_stream(DEVICE)
    monkeypatch.setattr(graph_executor, "capture_sizes", lambda _: [4])
    save_family(tmp_path, family, **few_layers(family, 2), **WITHOUT_TIES.get(family, {}))
    limits = StepLimits(8, 4, 16, graph_tokens=8)
    sizes = Stage(SingleRank()), limits, KvLayout(), 4, 4
    ours = GraphExecutor(decoder(tmp_path, backend(torch.float32, limits)), *sizes)
    ours.capture()
    expected = decoded(EagerExecutor(decoder(tmp_path, CPU_REFERENCE), *sizes))
    assert (decoded(ours) - expected).abs().max() <= PROMISED
    assert (ours._size, ours.prompt_graphs.sizes) == (4, [8])


@pytest.mark.parametrize("sequences", [1, 3, 8, 100, 256, 5000])
def test_the_captured_sizes_cover_every_batch_with_little_padding(sequences):
    sizes = capture_sizes(sequences)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == min(sequences, 512)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) - rows <= max(7, rows / 4)


@pytest.mark.parametrize("tokens", [2, 100, 1024])
def test_the_sizes_for_prompts_cover_every_step_with_little_padding(tokens):
    sizes = prompt_capture_sizes(tokens)
    assert (sizes, sizes[-1]) == (sorted(set(sizes)), tokens)
    for rows in range(1, tokens + 1):
        assert min(size for size in sizes if size >= rows) - rows <= max(15, rows / 4)


def test_random_weights_are_the_same_model_on_any_layout(tied_model):
    def read(role, rank, ranks):
        shard = Shard(architecture(tied_model), rank, ranks)
        piece = layer_pieces(shard, 0)[role].under(shard.model.family.layer.format(0))
        return RandomWeights(shard, "float16", DEVICE, lambda _: None).linear(piece).matrix.weights

    assert torch.equal(read("up", 0, 1), torch.cat([read("up", 0, 2), read("up", 1, 2)]))
    assert not torch.equal(read("up", 0, 1), read("gate", 0, 1))


@pytest.mark.hardware
def test_steps_are_queued_while_the_gpu_is_busy(untied_model):
    launch, replayed = device_runner(untied_model, torch.float16, graphs=True)
    requests = [([number, 7, 8], 5, style) for number, style in enumerate(STYLES)]
    Cell(requests).answers(launch)  # torch's store of pinned memory fills
    cell, busy = Cell(requests), torch.cuda.Event()
    for sizes in replayed.values():
        sizes.clear()

    torch.cuda._sleep(4 * 10**9)  # cycles
    busy.record()
    prefill, decode = (launch(cell.step(cell.planner.plan())) for _ in range(2))
    assert not busy.query()
    assert replayed == {"decodes": [4], "prompts": [16]}
    assert len(prefill().token_ids) == len(decode().token_ids) == 4


@pytest.mark.hardware
def test_no_kernel_is_compiled_after_warming_up(tied_model, monkeypatch):
    launch, _ = device_runner(tied_model, torch.float32, graphs=False)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"])
    )
    Cell(crowd()).answers(launch)
    assert compiled == []
    backend(torch.float32).add_norm(Norm(torch.ones(3), 1))(*torch.ones(2, 1, 3, device=DEVICE))
    assert compiled
