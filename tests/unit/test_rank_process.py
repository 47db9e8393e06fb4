"""The agent's deadline, on a real process that counts for a while and then hangs."""

import asyncio
import sys

from shardmesh_worker.progress import STALL_SECONDS, Activity, Progress
from shardmesh_worker.rank_process import RankProcess

SLOW_THEN_STUCK = """
import signal, sys, time
from shardmesh_worker.progress import Activity, Progress
signal.signal(signal.SIGTERM, signal.SIG_IGN)
progress = Progress(int(sys.argv[1]))
for _ in range(50):
    progress.advance(Activity.LOADING)
    time.sleep(0.1)
time.sleep(100)
"""


def test_slow_progress_is_waited_for_and_none_is_not(monkeypatch):
    monkeypatch.setitem(STALL_SECONDS, Activity.LOADING, 2)
    progress = Progress.create()

    async def supervise():
        command = [sys.executable, "-c", SLOW_THEN_STUCK, str(progress.descriptor)]
        process = await asyncio.create_subprocess_exec(*command, pass_fds=[progress.descriptor])
        rank = RankProcess(process, progress)
        ending = await rank.watch()
        await rank.stop()
        return ending, process.returncode

    ending, returncode = asyncio.run(supervise())
    assert (ending.stalled, ending.cause) == (True, "made no progress for 2 s while loading")
    assert (progress.read()[0], returncode) == (50, -9)
