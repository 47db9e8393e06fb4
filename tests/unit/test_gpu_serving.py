"""What a GPU rank tells its agent while it queues a step."""

from types import SimpleNamespace

import pytest
import torch

from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_worker.backends.interface import Capabilities
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.serving import serve_steps


@pytest.mark.parametrize(
    ("passes", "ranks", "activity"),
    [(1, 2, Activity.COMPUTING), (8, 1, Activity.COMPUTING), (8, 2, Activity.WAITING_FOR_PEERS)],
)
def test_a_host_that_may_wait_for_its_gpu_is_not_blamed_for_a_peer(passes, ranks, activity):
    progress, seen = Progress.create(), []

    def launch(_):
        progress.advance(Activity.COMPUTING)  # as each layer does without a graph
        seen.append(progress.read()[1])
        return pb.StepResult

    backend = SimpleNamespace(capabilities=Capabilities((), is_synchronous=False))
    runner = SimpleNamespace(
        launch=launch,
        grammars=None,
        executor=SimpleNamespace(backend=backend, model=SimpleNamespace(adapters=None)),
        stage=SimpleNamespace(everyone=SimpleNamespace(size=ranks)),
    )
    messages = iter([pb.JoinRankResponse(step={"passes": passes}), None])
    link = SimpleNamespace(receive=messages.__next__, send=lambda **_: None)
    serve_steps(runner, link, progress, Stopwatch(torch.device("cpu")))
    assert seen == [activity]
