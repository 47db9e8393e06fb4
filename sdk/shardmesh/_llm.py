"""Offline inference: a model in child processes of the caller."""

import contextlib
import dataclasses
import json
import os
import queue
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack

from shardmesh import _replies, _requests
from shardmesh._client import Client
from shardmesh._errors import InvalidRequestError, ShardmeshError, translated_errors
from shardmesh._llm_adapters import Adapters, LoadedAdapters
from shardmesh._llm_pooling import responses
from shardmesh._mesh import PrivateMesh
from shardmesh._outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    by_token_id,
    completion_output,
)
from shardmesh._params import (
    ChatOptions,
    Messages,
    Params,
    PoolingParams,
    Prompt,
    SamplingParams,
    merged,
)
from shardmesh._types import Completion
from shardmesh_protos.v1.inference_pb2 import EmbedRequest, GenerateRequest, ScoreRequest

AnyPrompt = Prompt | Mapping[str, Any]
Settings = Params | Sequence[Params]
Bar = bool | Callable[..., Any]
# Enough to keep any batch full, and well within a group's queue.
_ANSWERS_IN_FLIGHT = 1024


class Answered(NamedTuple):
    completion: Completion
    metrics: RequestMetrics


Result = Answered | InvalidRequestError


class LLM:
    """Runs a model on this host until `close`, or until the object or the process is gone.

    Each keyword argument is a flag of `shardmesh serve`, such as tensor_parallel_size=2. The model
    runs in processes of its own, so it does not matter what the caller has done with torch.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: object) -> None:
        given = {"model": os.fspath(model), "trust_request_chat_template": True} | flags
        has_lora = any(map(flags.get, ("enable_lora", "lora_modules", "allowed_lora_sources")))
        if has_lora and "api_key" not in flags:  # then only the caller can reach it
            given.setdefault("allowed_lora_sources", "*")
        self._files = {name: flags.get(name) for name in ("tokenizer", "revision", "download_dir")}
        self._model = os.fspath(model)
        mesh = self._start([_argument(*one) for one in given.items() if one[1] is not None])
        self.base_url = f"http://{mesh.http}/v1"
        self.grpc_address = str(mesh.grpc)
        self.api_key = mesh.api_key
        self._client = _BatchClient(str(mesh.grpc), api_key=mesh.api_key)
        self._adapters = LoadedAdapters(self._client, is_enabled=has_lora)
        self._stop = weakref.finalize(self, _stop, os.getpid(), self._client, mesh)

    def generate(
        self,
        prompts: AnyPrompt | Iterable[AnyPrompt],
        sampling_params: Settings = None,
        *,
        use_tqdm: Bar = True,
        lora_request: Adapters = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, and return their results in order.

        A prompt is a text, a list of token ids, {"prompt": ...} or {"prompt_token_ids": ...}.
        """
        given = _prompts(prompts)
        return self._answer(given, sampling_params, use_tqdm, keywords, lora_request, chat=False)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Settings = None,
        use_tqdm: Bar = True,
        lora_request: Adapters = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or many, and return their results in order."""
        chats = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
        return self._answer(chats, sampling_params, use_tqdm, options, lora_request, chat=True)

    def embed(
        self,
        prompts: AnyPrompt | Iterable[AnyPrompt],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: Bar = True,
        lora_request: Adapters = None,
        **keywords: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Embed one prompt or many. Each further keyword is a field of PoolingParams."""
        given = [one if isinstance(one, str) else list(one) for one in _prompts(prompts)]

        def request(part: slice) -> EmbedRequest:
            return _requests.embed_request(given[part], pooling_params, keywords)

        found = self._pool("Embed", [*map(len, given)], request, lora_request, use_tqdm)
        return [
            EmbeddingRequestOutput(**about, outputs=EmbeddingOutput(embedding=one.values[:]))
            for about, one in found
        ]

    def score(
        self,
        text_1: str | Iterable[str],
        text_2: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: Bar = True,
        lora_request: Adapters = None,
        **keywords: Any,
    ) -> list[ScoringRequestOutput]:
        """Score each of the second texts against one first text, or against its own."""
        queries, documents = ([one] if isinstance(one, str) else [*one] for one in (text_1, text_2))
        if len(queries) not in (1, len(documents)):
            wrong = f"documents: There are {len(documents)} for {len(queries)} queries."
            raise InvalidRequestError(wrong, "documents")

        def request(part: slice) -> ScoreRequest:
            own = queries[part] if queries[1:] else queries
            return _requests.score_request(own, documents[part], pooling_params, keywords)

        sizes = [len(f"{queries[i % len(queries)]}{one}") for i, one in enumerate(documents)]
        found = self._pool("Score", sizes, request, lora_request, use_tqdm)
        return [
            ScoringRequestOutput(**about, outputs=ScoringOutput(score=one.score))
            for about, one in found
        ]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        from transformers import AutoTokenizer

        other, revision, folder = self._files.values()
        return AutoTokenizer.from_pretrained(
            other or self._model,
            revision=None if other else revision,
            cache_dir=folder,
            trust_remote_code=False,
        )

    def close(self) -> None:
        """Stop the model's processes, and return once their memory is free."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, arguments: Sequence[str]) -> PrivateMesh:
        return PrivateMesh(arguments)

    def _answer(
        self,
        prompts: Sequence[Any],
        given: Settings,
        bar: Bar,
        options: Mapping[str, Any],
        adapters: Adapters,
        *,
        chat: bool,
    ) -> list[RequestOutput]:
        models = self._models(adapters, len(prompts))
        asked = list(zip(prompts, _for_each(given, len(prompts), options), strict=True))
        options = merged(None, options)[1]

        def requests() -> Iterator[GenerateRequest]:
            for index, one in enumerate(asked):
                with _naming_prompt(index):
                    request = _requests.generate_request(*one, options, chat=chat)
                request.model = models[index]
                yield request

        replies, outputs = self._run(requests(), len(asked), bar), []
        for (prompt, params), reply in zip(asked, replies, strict=True):
            token_ids = reply.completion.choices[0].prompt_token_ids
            text = self._client.detokenize(token_ids) if chat else prompt
            outputs.append(_output(reply, text if isinstance(text, str) else None, params))
        return outputs

    def _models(self, adapters: Adapters, count: int) -> list[str]:
        if not self._stop.alive:
            raise ShardmeshError("This LLM is closed. Create a new one.")
        return self._adapters.names(adapters, count)

    def _pool(
        self,
        method: str,
        sizes: list[int],
        request: Callable[[slice], Any],
        adapters: Adapters,
        bar: Bar,
    ) -> list[tuple[dict[str, Any], Any]]:
        """Each input's id and tokens, and its message."""
        models, found = self._models(adapters, len(sizes)), []

        def send(part: slice) -> Any:
            return self._client.start(method, request(part), models[part.start])

        with (
            _progress(bar, len(sizes)) as progress,
            contextlib.closing(responses(sizes, models, send, self.grpc_address)) as replies,
        ):
            for reply in replies:
                items = reply.embeddings if method == "Embed" else reply.scores
                for index, one in enumerate(items):
                    about = {"request_id": f"{reply.id}-{index}"}
                    found.append((about | {"prompt_token_ids": one.prompt_token_ids[:]}, one))
                progress.update(len(items))
        return found

    def _run(self, requests: Iterator[GenerateRequest], count: int, bar: Bar) -> list[Answered]:
        """An error, or Ctrl-C, cancels all that still runs."""
        replies: dict[int, Answered] = {}
        with (
            _progress(bar, count) as progress,
            contextlib.closing(self._client.results(enumerate(requests))) as results,
        ):
            for index, result in results:
                if isinstance(result, InvalidRequestError):
                    with _naming_prompt(index):
                        raise result
                replies[index] = result
                progress.update()
        return [replies[index] for index in range(count)]


class _BatchClient(Client):
    def start(self, method: str, request: Any, model: str = "") -> Any:
        return self._send(getattr(self._stub, method).future, request, None, model)

    def results(
        self, requests: Iterator[tuple[int, GenerateRequest]]
    ) -> Generator[tuple[int, Result], None, None]:
        """Each with its request's index, as they finish. Closing this cancels the rest."""
        running: dict[Any, tuple[int, int, float]] = {}  # a call's index, answers and start
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        answers = 0
        try:
            while True:
                while answers < _ANSWERS_IN_FLIGHT and (upcoming := next(requests, None)):
                    index, request = upcoming
                    sent = time.time()
                    call = self.start("Generate", request)
                    running[call] = index, request.params.n, sent
                    answers += request.params.n
                    call.add_done_callback(finished.put)
                if not running:
                    return
                index, n, sent = running.pop(call := finished.get())  # keepalives bound the wait
                answers -= n
                yield index, self._result(call, sent)
        finally:
            for call in running:
                call.cancel()

    def _result(self, call: Any, sent: float) -> Result:
        try:
            with translated_errors(self._address):
                response = call.result()
        except InvalidRequestError as error:
            return error
        metrics = RequestMetrics(
            arrival_time=sent,
            first_token_time=sent + response.first_token_seconds,
            last_token_time=sent + response.last_token_seconds,
            finished_time=time.time(),
            num_generation_tokens=response.usage.completion_tokens,
        )
        return Answered(_replies.completion(response), metrics)


def _progress(bar: Bar, count: int) -> contextlib.closing[Any]:
    from tqdm.auto import tqdm

    options: Any = {"total": count, "desc": "Processed prompts", "disable": not bar}
    return contextlib.closing((bar if callable(bar) else tqdm)(**options))


def _prompts(prompts: AnyPrompt | Iterable[AnyPrompt]) -> list[Any]:
    many: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    given = []
    for index, prompt in enumerate([many] if many and isinstance(many[0], int) else many):
        with _naming_prompt(index):
            given.append(_unwrapped(prompt))
    return given


def _argument(name: str, value: object) -> str:
    if name == "lora_modules" and isinstance(value, Mapping):
        value = [f"{one}={path}" for one, path in value.items()]
    if name == "api_key" and isinstance(value, list | tuple):
        value = ",".join(value)
    text = json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else str(value)
    return f"--{name.replace('_', '-')}={text.removeprefix('torch.')}"


@contextlib.contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error} The prompt's index is {index}.", error.field) from None


def _stop(owner: int, client: Client, mesh: PrivateMesh) -> None:
    if os.getpid() == owner:  # a forked child has a copy of the object, but does not own the mesh
        client.close()
        mesh.close()


def _unwrapped(prompt: Any) -> Any:
    if isinstance(prompt, Mapping) and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    is_ids = isinstance(prompt, Iterable) and not any(isinstance(x, str | Iterable) for x in prompt)
    if not isinstance(prompt, str) and not is_ids:
        kinds = 'a text, token ids, {"prompt": ...} or {"prompt_token_ids": ...}'
        raise InvalidRequestError(f"prompt: Each must be {kinds}.", "prompt")
    return prompt


def offline(params: SamplingParams) -> SamplingParams:
    """As in vLLM, the context's end is the end of an answer and no error."""
    return dataclasses.replace(params, stop_at_context_end=params.stop_at_context_end is not False)


def _for_each(settings: Settings, count: int, keywords: Mapping[str, Any]) -> list[SamplingParams]:
    def complete(params: Params) -> SamplingParams:
        return offline(merged(params, {**keywords, "return_token_ids": True})[0])

    if not isinstance(settings, Sequence):
        return [complete(settings)] * count
    if len(settings) != count:
        wrong = f"sampling_params: There are {len(settings)} for {count} prompts."
        raise InvalidRequestError(wrong, "sampling_params")
    return list(map(complete, settings))


def _output(answered: Answered, prompt: str | None, params: SamplingParams) -> RequestOutput:
    reply = answered.completion
    first = reply.choices[0]
    scores = [None, *map(by_token_id, first.prompt_logprobs)]
    return RequestOutput(
        request_id=reply.id,
        prompt=prompt,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=None if params.prompt_logprobs is None else scores,
        outputs=list(map(completion_output, reply.choices)),
        num_cached_tokens=reply.usage.cached_tokens,
        metrics=answered.metrics,
    )
