"""Rolling upgrades of the chart. Pods are replaced in their controller's order, on test hosts."""

import contextlib
import json
from pathlib import Path

import torch

from shardmesh import Client
from shardmesh_protos.v1 import dispatch_pb2
from tests.deploy.pods import Release, render
from tests.deploy.values import SMALL
from tests.support.hub import hub_with
from tests.support.mesh import greedy
from tests.support.processes import PATIENCE, eventually, free_ports
from tests.support.sabotage import Sabotage, gpu

ON_GPUS = SMALL | {"worker": {"ranks": 1, "device": "cuda"}}


def with_variable(values, name, value):
    return values | {"env": [*values["env"], {"name": name, "value": value}]}


class Rollout:
    def __init__(self, release, client):
        self.release, self.client = release, client
        (self.router,) = self._with("router")
        self.schedulers, self.workers = self._with("scheduler"), self._with("worker")

    def _with(self, container):
        return [pod for pod in self.release.pods if container in pod.containers]

    def status(self, cell=0):
        command = ["shardmesh", "status", "--json"]
        return json.loads(self.schedulers[cell].containers["scheduler"].execute(command).stdout)

    def serving(self, cell=0):
        """The hosts of each group that serves."""
        groups = [one for one in self.status(cell)["groups"] if one["state"] == "serving"]
        return sorted(sorted(rank["host"] for rank in group["ranks"]) for group in groups)

    def wait_until_ready(self, *pods):
        for pod in pods:
            for probe in ("startupProbe", "readinessProbe"):
                eventually(
                    lambda p=pod, k=probe: self.release.passes(p, k), f"{pod.name}'s {probe}"
                )

    def replace_scheduler(self, manifests):
        (pod,) = self.schedulers
        self.release.replace(pod, manifests)
        self.wait_until_ready(pod)
        eventually(lambda: len(self.status()["workers"]) == len(self.workers), "workers to join")

    def replace_workers(self, manifests):
        """As a StatefulSet: from the highest ordinal down, each once all above it are ready.

        Yields each pod when it has become ready.
        """
        for ordinal, pod in reversed(list(enumerate(self.workers))):
            self.release.replace(pod, manifests)
            self.wait_until_ready(*self.workers[ordinal:])
            yield pod

    def answer(self):
        self.client.wait_until_ready(timeout=PATIENCE)
        return self.client.generate([5, 6], greedy(8), timeout=PATIENCE).token_ids

    def new_image(self, file, addition):
        """From now on, containers start with this added to the file."""
        content = Path(file).read_bytes() + f"\n{addition}\n".encode()
        for pod in self.release.pods:
            self.release.exits.enter_context(pod.host.replacing(file, content))


@contextlib.contextmanager
def running(values, model, folder, **orders):
    """`orders` sabotage the made-up GPU that each worker gets, if the values ask for GPUs."""
    (port,) = free_ports(1)
    with (
        Release(render(values), {}, folder) as release,
        hub_with(model, release.node.listener(80)),
        Client(f"127.0.0.1:{port}") as client,
    ):
        for pod in release.pods:
            if any("--device=cuda" in one["args"] for one in pod.spec["containers"]):
                (own := folder / pod.name / "tmp").mkdir(parents=True)
                pod.env |= Sabotage(own, gpus=[gpu(pod.name)], **orders).env
                pod.env["SABOTAGE"] = pod.env["SABOTAGE"].replace(str(own), "/tmp")
            release.start(pod)
        rollout = Rollout(release, client)
        release.exits.enter_context(rollout.router.host.published(50051, port))
        rollout.wait_until_ready(*(pod for pod in rollout.schedulers if pod not in rollout.workers))
        yield rollout


def test_a_new_nccl_variable_reaches_one_group_after_another(tied_model, tmp_path):
    engine = {"tensor-parallel-size": 2, "data-parallel-size": 2, "reshard": False}
    values = ON_GPUS | {"engine": engine}
    upgraded = render(with_variable(values, "NCCL_ALGO", "Ring"))
    with running(values, tied_model, tmp_path) as rollout:
        rollout.replace_scheduler(upgraded)
        eventually(lambda: len(rollout.serving()) == 2, "both groups")
        before, updated = rollout.answer(), []
        for pod in rollout.replace_workers(upgraded):
            updated.append(pod.name)
            if len(updated) == 1:
                messages = [one["message"] for one in rollout.status()["diagnoses"]]
                assert any(f"NCCL_ALGO is Ring on {pod.name}" in one for one in messages)
                assert len(rollout.serving()) == 1
            if len(updated) == 2:  # the update goes on only once a group of new pods serves
                assert sorted(updated) in rollout.serving()
        assert len(rollout.serving()) == 2
        assert not rollout.status()["diagnoses"]
        assert rollout.answer() == before


def test_a_new_image_rolls_out_whenever_the_scheduler_gets_it(tied_model, tmp_path):
    values = SMALL | {"engine": {"tensor-parallel-size": 3}, "worker": {"ranks": 1}}
    with running(values, tied_model, tmp_path) as rollout:
        before = rollout.answer()
        for workers_before in (0, 1, 3):
            upgraded = render(values | {"image": {"tag": f"after-{workers_before}"}})
            rollout.new_image(dispatch_pb2.__file__, f"# after {workers_before}")
            rollout.release.replace(rollout.router, upgraded)
            if not workers_before:
                rollout.replace_scheduler(upgraded)
            for done, _ in enumerate(rollout.replace_workers(upgraded), 1):
                if done == workers_before:
                    rollout.replace_scheduler(upgraded)
            rollout.wait_until_ready(rollout.router, *rollout.workers)
            eventually(lambda: not rollout.status()["diagnoses"], "the whole group")
            eventually(rollout.serving, "it to serve")
            assert rollout.answer() == before


def test_a_new_torch_rolls_through_a_group_of_three_pods(tied_model, tmp_path):
    """A diagnosis names two of them, and the third must be ready too."""
    values = SMALL | {
        "engine": {"tensor-parallel-size": 3, "reshard": False},
        "worker": {"ranks": 1},
    }
    upgraded = render(values | {"image": {"tag": "new-torch"}})
    with running(values, tied_model, tmp_path) as rollout:
        before = rollout.answer()
        rollout.new_image(torch.version.__file__, "__version__ = '2.99.0'")
        states = [bool(rollout.serving()) for _ in rollout.replace_workers(upgraded)]
        assert states == [False, False, True]
        assert rollout.answer() == before


def test_a_leaderworkerset_serves_while_its_cells_are_replaced(tied_model, tmp_path):
    values = ON_GPUS | {"cells": 2, "worker": ON_GPUS["worker"] | {"kind": "LeaderWorkerSet"}}
    upgraded = render(with_variable(values, "NCCL_ALGO", "Ring"))
    with running(values, tied_model, tmp_path) as rollout:
        rollout.wait_until_ready(*rollout.workers)
        before = rollout.answer()
        for cell in (1, 0):
            pods = rollout.workers[2 * cell :][:2]
            for pod in pods:  # the new leader may meet an old pod that is slow to end
                rollout.release.replace(pod, upgraded)
                assert rollout.serving(1 - cell)
                assert rollout.answer() == before
            rollout.wait_until_ready(*pods)
            whole = [[pod.name for pod in pods]]
            eventually(lambda: rollout.serving(cell) == whole, "the whole group")  # noqa: B023


def test_a_variable_that_mends_a_group_reaches_all_its_pods(tied_model, tmp_path):
    """Hosts may differ in this one, and a group fails for as long as one pod lacks it."""
    values = ON_GPUS | {"engine": ON_GPUS["engine"] | {"distributed-timeout-seconds": 10}}
    upgraded = render(with_variable(values, "NCCL_P2P_DISABLE", "1"))
    with running(values, tied_model, tmp_path, trial="stall", cure="NCCL_P2P_DISABLE") as rollout:
        rollout.schedulers[0].containers["scheduler"].wait_for_log("collective-stalled")
        rollout.replace_scheduler(upgraded)
        replaced = rollout.replace_workers(upgraded)
        next(replaced)
        (waiting,) = rollout.status()["diagnoses"]
        assert "are pods of different revisions" in waiting["message"]
        next(replaced)
        assert len(rollout.answer()) == 8
