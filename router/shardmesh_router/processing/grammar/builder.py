"""Compiles grammars in child processes, and caches the outcomes."""

import asyncio
import contextlib
import json
import signal
import subprocess
import threading
from typing import NamedTuple

from shardmesh_common import lifeline
from shardmesh_common.tasks import in_background
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_router.bounded_cache import BoundedCache
from shardmesh_router.errors import Invalid, Overloaded, Unavailable
from shardmesh_router.processing.grammar.compiler import COMPILE_SECONDS
from shardmesh_router.processing.grammar.lark import check_size
from shardmesh_router.processing.grammar.specs import GrammarSpec

_PROCESSES = 4
_MAX_WAITING = 512
_REMEMBERED = 128
_TIMEOUT_SECONDS = 60
# How a child ends when a grammar takes too much time, stack or memory.
_OVER_LIMITS = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, 0)


class _Outcome(NamedTuple):
    grammar: str = ""
    error: str = ""
    failure: str = ""  # no fault of the spec, so it is not remembered


class GrammarBuilder:
    def __init__(self, vocabulary: GrammarVocabulary | None) -> None:
        self.vocabulary = vocabulary
        self._outcomes = BoundedCache[GrammarSpec, _Outcome](_REMEMBERED)
        self._compilations: dict[GrammarSpec, asyncio.Task[_Outcome]] = {}
        self._idle: list[_Compiler] = []
        self._processes = asyncio.Semaphore(_PROCESSES)

    async def build(self, spec: GrammarSpec, field: str) -> str:
        if not self.vocabulary:
            needs = "Grammars need a model with a tokenizer.json and an end-of-text token."
            raise Invalid(f"It cannot be enforced. {needs}", field)
        check_size(sum(map(len, spec)), field)
        outcome = self._outcomes.get(spec) or await self._await_compilation(spec)
        if outcome.failure:
            raise Unavailable(f"The router's grammar compiler {outcome.failure}. Try again.")
        self._outcomes.put(spec, outcome)
        if outcome.error:
            raise Invalid("It cannot be enforced.", field, f"{outcome.error[:300].rstrip('.')}.")
        return outcome.grammar

    async def _await_compilation(self, spec: GrammarSpec) -> _Outcome:
        if spec not in self._compilations:
            if len(self._compilations) >= _MAX_WAITING:
                raise Overloaded(f"{_MAX_WAITING} grammars are being compiled. Try again later.")
            self._compilations[spec] = asyncio.create_task(self._compile(spec))
            self._compilations[spec].add_done_callback(lambda _: self._compilations.pop(spec))
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await asyncio.shield(self._compilations[spec])
        except TimeoutError:
            late = f"The grammar was not compiled within {_TIMEOUT_SECONDS} s. Try again later."
            raise Overloaded(late) from None

    async def _compile(self, spec: GrammarSpec) -> _Outcome:
        assert self.vocabulary
        async with self._processes:
            compiler = self._idle.pop() if self._idle else _Compiler(self.vocabulary)
            outcome = await in_background(lambda: compiler.compile(spec))
            self._idle.append(compiler)
            return outcome


class _Compiler:
    """One child at a time. It ends when its input closes, so also when this process dies."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._child: subprocess.Popen[bytes] | None = None

    def compile(self, spec: GrammarSpec) -> _Outcome:
        outcome = self._compile_once(spec)
        return self._compile_once(spec) if outcome.failure else outcome

    def _compile_once(self, spec: GrammarSpec) -> _Outcome:
        if not self._child or self._child.poll() is not None:
            try:
                if any(ready := self._start()):
                    return ready
            except OSError as error:
                return _Outcome(failure=f"cannot be started: {error.strerror}")
        outcome = self._ask(spec)
        if outcome.failure and self._child and self._child.returncode in _OVER_LIMITS:
            limits = f"over {COMPILE_SECONDS} s to compile, or too much memory"
            return _Outcome(error=f"It takes {limits}. Simplify it.")
        return outcome

    def _start(self) -> _Outcome:
        vocabulary = self._vocabulary
        self._child = subprocess.Popen(
            lifeline.child_command("shardmesh_router.processing.grammar.compiler"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it may quote the client
            start_new_session=True,
        )
        fields = {"tokenizer_json": vocabulary.tokenizer_json, "size": vocabulary.size}
        ready = self._ask(fields | {"eos_token_ids": list(vocabulary.eos_token_ids)})
        if ready.error:
            self._stop()
        return ready

    def _ask(self, question: object) -> _Outcome:
        child, line = self._child, b""
        assert child and child.stdin and child.stdout
        deadline = threading.Timer(_TIMEOUT_SECONDS, child.kill)
        deadline.daemon = True
        deadline.start()
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(question).encode() + b"\n")
            child.stdin.flush()
            line = child.stdout.readline()
        if line.endswith(b"\n"):
            deadline.cancel()
            return _Outcome(**json.loads(line))
        child.wait()  # it has closed its output, and the deadline still stands
        deadline.cancel()
        self._stop()
        return _Outcome(failure=lifeline.describe_exit(child.returncode))

    def _stop(self) -> None:
        assert self._child
        with contextlib.suppress(BrokenPipeError), self._child as child:
            child.kill()
