"""A cell on two hosts, and all that can befall it there."""

import contextlib
import random
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tests.support.hosts import Cluster
from tests.support.processes import Service, eventually
from tests.support.site import SCHEDULER, Site


class Scenario(NamedTuple):
    family: str
    flags: str
    ranks: tuple[int, int]  # on node-a and on node-b


class Cell:
    def __init__(self, place: Site, model: str, scenario: Scenario, env: dict[str, str]) -> None:
        self._place, self._scenario, self._env = place, scenario, env
        self._arguments = model, *scenario.flags.split(), "--kv-cache-memory=16MiB"
        self.mesh = Cluster(place.a, *self._arguments, listen=SCHEDULER, env=env)
        self._scheduler = self.mesh.scheduling
        self._workers = [self._start_worker(host) for host in range(2)]

    def faults(self) -> dict[str, Callable[[random.Random, Callable[[], None]], None]]:
        """A fault that lasts waits for the streams to go on, with its second argument."""
        return {
            "a rank is killed": lambda chance, _: self._signal_rank(chance, signal.SIGKILL),
            "a rank freezes": lambda chance, _: self._signal_rank(chance, signal.SIGSTOP),
            "a worker is killed and restarted": lambda chance, _: self._lose(
                chance, signal.SIGKILL
            ),
            "a worker is stopped and restarted": lambda c, _: self._lose(c, signal.SIGTERM),
            "a host dies, and returns later": lambda c, wait: self._lose(c, signal.SIGKILL, wait),
            "a host is cut off, and returns later": lambda _, wait: self._cut("host", wait),
            "the link between ranks is cut": lambda _, wait: self._cut("link", wait),
            "the connections of ranks are cut": lambda _, wait: self._cut("connections", wait),
            "the scheduler is killed": lambda *_: self._replace_scheduler(),
        }

    def wait_until_whole(self) -> None:
        def is_whole() -> bool:
            status = self.mesh.status()
            serve = all(one.state == "serving" and not one.degraded for one in status.groups)
            return status.ready and serve and len(status.workers) == 2

        eventually(is_whole, "the whole layout")

    def _start_worker(self, host: int) -> Service:
        arguments = "worker", f"--scheduler={SCHEDULER}", f"--ranks={self._scenario.ranks[host]}"
        return self.mesh.on((self._place.a, self._place.b)[host], *arguments, env=self._env)

    def _signal_rank(self, chance: random.Random, number: int) -> None:
        def sent() -> bool:
            pids = [rank.pid for one in self.mesh.status().groups for rank in one.ranks if rank.pid]
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                rank = psutil.Process(chance.choice(pids))
                if any(rank.ppid() == worker.process.pid for worker in self._workers):
                    return rank.send_signal(number) is None
            return False

        eventually(sent, "a rank")

    def _lose(self, chance: random.Random, number: int, wait: Callable[[], None] = bool) -> None:
        self._end(self._workers[host := chance.randrange(2)], number)
        wait()
        self._workers[host] = self._start_worker(host)

    def _cut(self, what: str, wait: Callable[[], None]) -> None:
        with self._place.cut(what):
            time.sleep(0.1)  # for tokens that are on their way
            wait()

    def _replace_scheduler(self) -> None:
        self._end(self._scheduler, signal.SIGKILL)
        arguments = "scheduler", *self._arguments, f"--listen={SCHEDULER}"
        self._scheduler = self.mesh.on(self._place.a, *arguments, env=self._env)

    def _end(self, service: Service, number: int) -> None:
        """A rank that a fault has frozen would outlast its agent, as it would not its host."""
        assert service.process.poll() is None, service.log
        family = service.family()
        service.process.send_signal(number)
        service.process.wait(30)
        for process in family[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
