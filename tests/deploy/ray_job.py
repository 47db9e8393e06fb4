"""Two Ray Data jobs of one driver. The first one's actor is killed, as when memory runs out."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import ray

from shardmesh import RayPredictor, SamplingParams

model, folder = sys.argv[1], Path(sys.argv[2])
tests = os.getppid()  # which have started the nodes too


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


class Mortal(RayPredictor):
    def __call__(self, batch):
        if not (folder / "killed").exists():
            family = psutil.Process(tests).children(recursive=True)
            ranks = [one for one in family if "shardmesh_worker.rank" in command_of(one)]
            ranks = [one for one in ranks if "--standby" not in command_of(one)]
            assert sum("OF_THE_JOB" in rank.environ() for rank in ranks) == 2
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch)


def answers(questions, predictor, flags, **resources):
    rows = [{"id": number, "question": one} for number, one in enumerate(questions)]
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    flags |= {"model": model, "tensor_parallel_size": 2, "max_model_len": 128}
    found = ray.data.from_items(rows).map_batches(
        predictor,
        fn_constructor_kwargs={"column": "question", "sampling_params": params, **flags},
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=4,
        **resources,
    )
    ordered = sorted(found.take_all(), key=lambda row: row["id"])
    return [{k: v for k, v in row.items() if k not in ("id", "question")} for row in ordered]


ray.init(runtime_env={"env_vars": {"OF_THE_JOB": "yes"}})
texts, chats = json.loads((folder / "questions.json").read_text())
off_the_head = {"num_cpus": 0, "resources": {"node:172.18.0.3": 0.01}}
found = answers(texts, Mortal, {"device": "cpu", "threads_per_rank": 2}, **off_the_head)
deadline = time.monotonic() + 60
while any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()):
    assert time.monotonic() < deadline, "The ranks' places outlast their dataset"
    time.sleep(0.2)
found += answers(chats, RayPredictor, {}, num_gpus=2)
(folder / "answers.json").write_text(json.dumps(found))
