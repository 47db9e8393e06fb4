"""A rank's real loading, kernel check, warm-up, capture and steps, on a GPU that is not there."""

import contextlib
import json
import math
from types import SimpleNamespace
from unittest import mock

import torch

from shardmesh_models.checkpoints.pooling_files import read_pooling
from shardmesh_models.json_files import read_object
from shardmesh_models.sharding import blocks_for
from shardmesh_models.specs.vision import PROCESSOR_KEY
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.hosts_pb2 import WeightsCopy
from shardmesh_protos.v1.tokens_pb2 import Sampling
from shardmesh_worker.agent.rank_process import RankSpec
from shardmesh_worker.backends.cuda import kernel_check
from shardmesh_worker.distributed.collectives import SingleRank, TorchGroup
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.progress import Progress
from shardmesh_worker.rank.loading import Loader
from shardmesh_worker.rank.preparation import Preparation
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.speculation import device_speculation
from tests.fake_cuda.fake_driver import FakeDriver
from tests.fake_cuda.fake_tensors import FakeCuda

DEVICE = torch.device("cuda:0")
_SETTINGS = {
    "dtype": "bfloat16",
    "backend": "auto",
    "gpu_memory_utilization": 0.9,
    "min_kv_tokens": 256,
    "max_kv_tokens": 1024,
    "step_tokens": 64,
    "sequences": 4,
    "max_length": 256,
}
# Between them, they ask for all that the sampler can do.
_STYLES = [
    {"logprobs": 3, "logit_bias": {9: 3}, "stop_token_ids": [9], "min_tokens": 3},
    {"temperature": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "first_padding": 99},
    {"repetition_penalty": 2, "frequency_penalty": 1, "prompt_logprobs": 2},
]
_PROMPT = range(3, 15)


class FakeRank:
    def __init__(self, monkeypatch):
        self.tensors = FakeCuda()
        self.driver = FakeDriver(self.tensors, monkeypatch)
        # Only these may read: the votes of a group, and the comparisons with the reference.
        for owner, name in [
            (Loader, "load"),
            (kernel_check._Check, "compare"),
            (kernel_check, "agree_on_replacements"),
        ]:
            monkeypatch.setattr(owner, name, self.tensors.reading()(getattr(owner, name)))

    def start(self, folder, *, number=0, size=1, draft=None, **settings):
        """Returns what it tells the scheduler once it is ready."""
        config = read_object(folder / "config.json")
        if pooling := read_pooling(folder, config, "auto"):
            config = pooling.added_to(config)
        if (processor := folder / "processor_config.json").exists():
            config[PROCESSOR_KEY] = read_object(processor)["image_processor"]
        elif (processor := folder / "preprocessor_config.json").exists():
            config[PROCESSOR_KEY] = read_object(processor)
        if draft:
            settings["draft_config_json"] = (draft / "config.json").read_text()
        place = pb.Assignment(
            rank=number,
            size=size,
            cpu_sharers=1,
            config_json=json.dumps(config),
            settings=pb.RankSettings(**_SETTINGS | settings),
        )
        sent, progress = {}, Progress.create()
        link = SimpleNamespace(send=sent.update, receive=pb.JoinRankResponse)
        spec = RankSpec("", "", 0, 0, str(DEVICE), 1)
        weights = WeightsCopy(folder=str(folder), draft_folder=str(draft or ""))
        self.driver.is_warm, self.driver.variants = False, set()
        with self._on_the_gpu():
            self.stage = _stage(place, progress)
            self._runner = Preparation(spec, place, self.stage, link, progress).run(weights)
        self.driver.is_warm, self.backend = True, self._runner.executor.backend
        return sent["ready"]

    def serve(self, images=()):
        """Prompts, then a prompt beside decoding, then three rows that a graph pads to four."""
        with self._on_the_gpu():
            running, tables = [], self._runner.executor.cache.table_count
            for new in ([0, 1], [2], []):
                step = pb.Step()
                for number in running:
                    _add_chunk(step, number, 1, [])
                for number in new:
                    step.admissions.append(_admission(number, images))
                    _add_chunk(
                        step, number, len(_PROMPT), range(number * tables, 3 * tables)[:tables]
                    )
                running += new
                if self.stage.everyone is not self.stage.group:
                    step.chunks.last_tokens.extend(running)
                result = self._runner.launch(step)()
                assert len(result.token_ids) == len(running) * self.stage.samples

    def serve_every_size(self):
        """Prompts and batches whose sizes lie closer together than those of any two tilings."""
        limits = self._runner.executor.limits
        lengths = {math.ceil(1.4**power) for power in range(30)}
        for length in sorted(one for one in lengths if one < min(limits.tokens, limits.length - 9)):
            self._serve_together([length], 1)
        for count in sorted(one for one in lengths if 1 < one <= limits.sequences):
            self._serve_together([2] * count, count % len(_STYLES))

    def _serve_together(self, lengths, style):
        """A step with the prompts and one that decodes. Then the sequences are released."""
        numbers, tables = range(len(lengths)), self._runner.executor.cache.table_count
        steps = pb.Step(), pb.Step(passes=2), pb.Step(released_ids=numbers)
        for number, length in enumerate(lengths):
            admission = _admission(style, ())
            admission.sequence_id = admission.state.slot = number
            admission.token_ids[:], admission.prompt_length = [3] * length, length
            admission.max_length = length + 9
            admission.state.ClearField("snapshots")
            steps[0].admissions.append(admission)
            _add_chunk(steps[0], number, length, [0] * blocks_for(length + 9) * tables)
            _add_chunk(steps[1], number, 1, [])
        # Speculation would pause, since no fake draft is right.
        with self._on_the_gpu(), mock.patch.object(device_speculation, "adapt"):
            for step in steps:
                self._runner.launch(step)()

    def load_adapter(self, factors):
        with self._on_the_gpu():
            part = pb.AdapterPart(slot=1, is_first=True, modules=[factors])
            self._runner.executor.model.adapters.load(part)

    def pool(self):
        step = pb.Step(admissions=[_admission(1, ())])
        _add_chunk(step, 1, len(_PROMPT), [0])
        with self._on_the_gpu():
            return self._runner.launch(step)()

    def launches_to_decode(self, rows):
        executor, before = self._runner.executor, self.tensors.launches + self.driver.calls.total()
        with self._on_the_gpu():
            executor._stage_decodes(Batch(), rows)
            executor._decode(rows)
        return self.tensors.launches + self.driver.calls.total() - before

    def drafts_alone(self):
        """The one request that can speculate makes two passes. Returns how many had drafts."""
        step, verifier = pb.Step(passes=2), self._runner._on_device.verifier
        _add_chunk(step, 1, 1, [3])
        with (
            self._on_the_gpu(),
            mock.patch.object(verifier, "launch", wraps=verifier.launch) as launch,
        ):
            self._runner.launch(step)()
        return launch.call_count

    @contextlib.contextmanager
    def _on_the_gpu(self):
        with torch.inference_mode(), self.tensors:
            yield


def _stage(place, progress):
    if place.size == 1:
        return Stage(SingleRank())
    everyone = TorchGroup(place, None, DEVICE, progress, Stopwatch(DEVICE))
    if not (stages := len(place.settings.stage_layers)):
        return Stage(everyone)
    own = SingleRank() if stages == place.size else everyone.part(place.size // stages)
    return Stage(own, everyone)


def _admission(number, images):
    return pb.Admission(
        sequence_id=number,
        token_ids=_PROMPT,
        prompt_length=len(_PROMPT),
        max_length=_SETTINGS["max_length"],
        sampling=Sampling(**{"top_p": 1, "repetition_penalty": 1} | _STYLES[number]),
        images=images,
        state={"slot": number, "snapshots": {4: len(_STYLES) + number}},
    )


def _add_chunk(step, number, count, blocks):
    chunks = step.chunks
    chunks.sequence_ids.append(number)
    chunks.counts.append(count)
    chunks.block_counts.append(len(blocks))
    chunks.new_blocks.extend(blocks)
