"""A rank's loop: take a step from the scheduler, and give back its result."""

from typing import Any

from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.rank.runner import Runner


def serve_steps(runner: Runner[Any], link: SchedulerLink, progress: Progress) -> None:
    progress.advance(Activity.IDLE)
    while message := link.receive():
        progress.advance(Activity.COMPUTING)
        link.send(result=runner.run(message.step))
        progress.advance(Activity.IDLE)
