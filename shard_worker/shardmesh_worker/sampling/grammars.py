"""Grammars compile beside the steps, and their masks are made beside the forward pass."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from shardmesh_common.grammars import MASK_SECONDS, load_tokenizer, start_matcher
from shardmesh_protos.v1.membership_pb2 import GrammarOrder
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A mask that overruns cannot be stopped, and keeps its thread until llguidance gives up.
_MASK_THREADS = 32
_COMPILE_THREADS = 2
# llguidance recurses. The router has tried each grammar on a far smaller stack.
_STACK_BYTES = 64 * 2**20
# For each token that a preempted sequence has to go through again.
_REPLAY_SECONDS = 0.002
_POLL_SECONDS = 0.05


class Grammars:
    def __init__(self) -> None:
        self._matchers: dict[int, LLMatcher] = {}
        self._compiling = ThreadPoolExecutor(_COMPILE_THREADS)
        self._masking = ThreadPoolExecutor(_MASK_THREADS)

    def load(self, vocabulary: GrammarVocabulary) -> None:
        """It halts the steps for up to a second, so the scheduler picks the moment.

        A failure stays in the future: the router refuses every grammar for such a tokenizer.
        """
        threading.stack_size(_STACK_BYTES)
        self._tokenizer = self._compiling.submit(load_tokenizer, vocabulary)

    def compile(self, order: GrammarOrder, on_compiled: Callable[[int], None]) -> None:
        for dropped in order.dropped_ids:
            del self._matchers[dropped]

        def work() -> None:
            self._matchers[order.id] = start_matcher(self._tokenizer.result(), order.text)
            on_compiled(order.id)

        self._compiling.submit(work)

    def state(self, grammar_id: int, generated: Iterable[int]) -> "GrammarState":
        return GrammarState(self._matchers[grammar_id].deep_copy(), generated, self._masking)


class GrammarState:
    """One sequence's place in its grammar."""

    def __init__(
        self, matcher: "LLMatcher", generated: Iterable[int], threads: ThreadPoolExecutor
    ) -> None:
        # Tokens that the matcher has yet to be told. A call may wait for the GPU.
        self.unread: list[Callable[[], int]] = []
        self._replayed = list(generated)
        self.fault = ""
        self._matcher = matcher
        self._threads = threads
        self._mask: Future[bytes] = Future()
        self._deadline: tuple[int, float] | None = None  # a thread's clock, and a time on it

    def start_mask(self) -> None:
        tokens, self.unread, self._deadline = self.unread, [], None
        if not self.fault:
            self._mask = self._threads.submit(self._compute, tokens)

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, or None once there is a fault."""
        queued_until = time.monotonic() + 4 * MASK_SECONDS
        while not self.fault and not wait([self._mask], _POLL_SECONDS).done:
            # Processor time, so that a busy machine fails no request.
            if self._deadline and time.clock_gettime(self._deadline[0]) > self._deadline[1]:
                self.fault = f"finding the next tokens took over {MASK_SECONDS} s"
            elif time.monotonic() > queued_until and self._mask.cancel():
                self.fault = "other grammars have left no thread for it"
        if not self.fault and self._matcher.is_error():
            self.fault = self._matcher.get_error().partition("\n")[0][:200]
        return None if self.fault else self._mask.result()

    def _compute(self, unread: list[Callable[[], int]]) -> bytes:
        tokens, self._replayed = self._replayed + [token() for token in unread], []
        clock = time.pthread_getcpuclockid(threading.get_ident())
        allowed = MASK_SECONDS + _REPLAY_SECONDS * len(tokens)
        self._deadline = clock, time.clock_gettime(clock) + allowed
        self._matcher.consume_tokens(tokens)
        return self._matcher.compute_bitmask()
