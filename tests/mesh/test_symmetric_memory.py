"""The trial of symmetric memory, on made-up GPUs with NVLink whose ranks compute on the CPU."""

import pytest

from tests.support.mesh import WITH_TOKEN, Mesh, greedy
from tests.support.oracle import PROMISED, assert_matches_transformers
from tests.support.sabotage import Sabotage, gpu


@pytest.mark.parametrize(
    ("behaviour", "flags", "transport", "words"),
    [
        ("right", [], "nccl+nvlink", "is serving"),
        ("stall", ["--disable-custom-all-reduce"], "gloo", "is serving"),
        ("missing", [], "gloo", "Symmetric memory cannot be used"),
        ("one bit", [], "gloo", "Symmetric memory gave wrong sums"),
        ("stall", ["--distributed-timeout-seconds=4"], "gloo", "leave all all-reduces to NCCL"),
    ],
    ids=["right", "turned off", "missing", "ranks differ", "stall"],
)
def test_a_group_serves_with_it_only_if_it_passes(
    tied_model, tmp_path, behaviour, flags, transport, words
):
    sabotage = Sabotage(tmp_path, gpus=[gpu("a"), gpu("b")], nvlink=behaviour)
    with Mesh() as mesh:
        scheduler = mesh.start("scheduler", tied_model, "-tp=2", "--backend=reference", *flags)
        mesh.start("router")
        worker = mesh.start("worker", env=WITH_TOKEN | sabotage.env)
        mesh.wait_until_ready()
        assert [rank.transport for rank in mesh.group().ranks] == [transport] * 2
        reply = mesh.client.generate([5, 6], greedy(4, logprobs=3))
        assert_matches_transformers(tied_model, [5, 6], reply, PROMISED)
        assert words in scheduler.log + worker.log
