"""The agent's deadline, on a real process that works for a while and then hangs."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict

import pytest

from shardmesh_common import lifeline
from shardmesh_common.network.credentials import TOKEN_VARIABLE
from shardmesh_worker.agent.device_slot import DeviceSlot
from shardmesh_worker.agent.rank_process import RankProcess, RankSpec
from shardmesh_worker.agent.standby import Standby
from shardmesh_worker.kept_weights import KeptWeights
from shardmesh_worker.progress import STALL_SECONDS, Activity, Progress
from tests.support.processes import PATIENCE

SPEC = RankSpec("", "", 0, 0, "cpu", None)
ONE_SLOW_TENSOR_THEN_STUCK = """
import os, signal, sys, time
from shardmesh_worker.progress import Activity, Progress
signal.signal(signal.SIGTERM, signal.SIG_IGN)
Progress(int(sys.argv[2])).advance(Activity.LOADING)
tensor = []
for _ in range(40):
    tensor.append(os.urandom(2**21))
    time.sleep(0.1)
with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
    print("host:1:1 [0] misc/socket.cc:1 NCCL WARN all is read", file=log)
while True:
    pass
"""


def test_slow_progress_is_waited_for_and_spinning_is_not(monkeypatch):
    monkeypatch.setitem(STALL_SECONDS, Activity.LOADING, 2)
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    program = [sys.executable, "-c", ONE_SLOW_TENSOR_THEN_STUCK]
    monkeypatch.setattr(lifeline, "child_command", lambda _, *arguments: [*program, *arguments])

    async def supervise():
        rank = await RankProcess(SPEC, KeptWeights.create()).start("", Standby({}))
        async with asyncio.timeout(PATIENCE):
            while (stalled := await rank.look()).quiet_seconds <= stalled.limit_seconds:
                assert not stalled.ending
        await rank.stop(gently=True)
        return stalled, rank.state()

    stalled, stopped = asyncio.run(supervise())
    assert (stalled.ending, stalled.activity, stalled.nccl_warnings) == (
        "",
        "loading",
        "all is read",
    )
    assert stalled.quiet_seconds > stalled.limit_seconds == 2
    assert "SIGKILL" in stopped.ending


@pytest.mark.parametrize("turns", range(8))
def test_a_slot_ends_when_it_is_cancelled_just_as_its_rank_does(monkeypatch, turns):
    """At one of these turns of the loop, Python 3.11's wait_for would lose the cancellation."""
    monkeypatch.setattr(lifeline, "child_command", lambda *_: ["sleep", "60"])

    async def replace_and_cancel():
        slot = DeviceSlot("", Standby({}))
        running = asyncio.create_task(slot.run(SPEC, lambda _: None))
        rank = await slot.settled()
        slot.restart(1, may_reuse=False)
        async with asyncio.timeout(PATIENCE):
            while not rank.state().ending:  # noqa: ASYNC110 (it counts the loop's turns)
                await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running], timeout=PATIENCE)
        await slot.close()
        return running.cancelled()

    assert asyncio.run(replace_and_cancel())


def test_a_rank_ends_quietly_however_often_it_is_told_to():
    """Its agent and its lifeline each send SIGTERM, and the second may come during the exit."""
    progress, stacks = Progress.create(), os.memfd_create("stacks")
    with socket.create_server(("127.0.0.1", 0)) as scheduler:
        spec = RankSpec(f"127.0.0.1:{scheduler.getsockname()[1]}", "", 0, 0, "cpu", 1)
        arguments = json.dumps(asdict(spec)), str(progress.descriptor), *[str(stacks)] * 3
        with subprocess.Popen(
            lifeline.child_command("shardmesh_worker.rank", *arguments),
            env=os.environ | {TOKEN_VARIABLE: "a-token-for-this-test"},
            pass_fds=[progress.descriptor, stacks],
            stderr=subprocess.PIPE,
        ) as rank:
            scheduler.settimeout(PATIENCE)
            with scheduler.accept()[0]:
                deadline = time.monotonic() + PATIENCE
                while rank.poll() is None and time.monotonic() < deadline:
                    rank.send_signal(signal.SIGTERM)
                rank.kill()
            assert (rank.wait(), rank.stderr.read()) == (0, b"")
    os.close(stacks)
