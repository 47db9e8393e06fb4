"""A rank's loop: take a step from the scheduler, and give back its result."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

from shardmesh_protos.v1.membership_pb2 import Step, StepResult
from shardmesh_worker.distributed.stopwatch import Stopwatch
from shardmesh_worker.progress import Activity, Progress
from shardmesh_worker.rank.link import SchedulerLink
from shardmesh_worker.runner.runner import Runner


def serve_steps(
    runner: Runner, link: SchedulerLink, progress: Progress, stopwatch: Stopwatch
) -> None:
    progress.advance(Activity.IDLE)
    steps = _steps(link, runner)
    if runner.executor.backend.capabilities.is_synchronous:  # a second thread would take a core
        for step in steps:
            progress.advance(Activity.COMPUTING)
            stopwatch.start()
            result = runner.launch(step)()
            link.send(result=stopwatch.stop()(result))
            progress.advance(Activity.IDLE)
        return

    # A GPU that waits for a peer looks like one that is stuck, so it gets the longer deadline.
    reporter = _Reporter(link, progress, has_peers=runner.stage.everyone.size > 1)
    with contextlib.closing(reporter):
        for step in steps:
            reporter.expect()
            stopwatch.start()
            with reporter.launching(step):
                awaited = runner.launch(step)
            reporter.add(awaited, stopwatch.stop())
    reporter.wait()
    if reporter.failure:
        raise reporter.failure


def _steps(link: SchedulerLink, runner: Runner) -> Iterator[Step]:
    grammars, adapters = runner.grammars, runner.executor.model.adapters
    while message := link.receive():
        if message.HasField("vocabulary"):
            grammars.load(message.vocabulary)
        elif message.HasField("grammar"):
            grammars.compile(message.grammar, lambda id: link.send(compiled_grammar_id=id))
        elif adapters and message.HasField("adapter"):
            adapters.load(message.adapter)
            link.send(adapter_slot=message.adapter.slot)
        else:
            yield message.step


class _Reporter:
    """Waits for the GPU in a thread of its own, so that the next step is queued meanwhile."""

    def __init__(self, link: SchedulerLink, progress: Progress, *, has_peers: bool) -> None:
        self.failure: Exception | None = None
        self._link = link
        self._progress = progress
        self._waiting = Activity.WAITING_FOR_PEERS if has_peers else Activity.COMPUTING
        # Holds no more than the steps that the scheduler has in flight.
        self._results: queue.SimpleQueue[Callable[[], StepResult] | None] = queue.SimpleQueue()
        self._unreported = 0
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._report, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._results.put(None)

    def wait(self) -> None:
        """Once it is closed. If the GPU is stuck, the agent ends this."""
        self._thread.join()

    def expect(self) -> None:
        with self._lock:
            self._unreported += 1
            self._progress.advance(Activity.COMPUTING)

    def launching(self, step: Step) -> contextlib.AbstractContextManager[None]:
        """The host can queue only a few passes, and then waits for the GPU."""
        if step.passes > 1:
            return self._progress.counting_as(self._waiting)
        return contextlib.nullcontext()

    def add(
        self, result: Callable[[], StepResult], stamp: Callable[[StepResult], StepResult]
    ) -> None:
        self._progress.advance(self._waiting)
        self._results.put(lambda: stamp(result()))

    def _report(self) -> None:
        try:
            for result in iter(self._results.get, None):
                self._link.send(result=result())
                with self._lock:
                    self._unreported -= 1
                    self._progress.advance(self._waiting if self._unreported else Activity.IDLE)
        except Exception as error:
            self.failure = error
            self._link.close()
