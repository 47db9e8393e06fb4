"""Batch inference under Ray Data. Ray is imported only once it is used."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardmesh import _requests
from shardmesh._errors import InvalidRequestError, ShardmeshError
from shardmesh._llm import LLM, Result, offline
from shardmesh._mesh import PrivateMesh
from shardmesh._params import ChatOptions, SamplingParams, merged
from shardmesh_protos.v1.inference_pb2 import GenerateRequest

_log = logging.getLogger(__name__)
GROUP_PREFIX = "shardmesh-"
# Further arguments of ray.init for the cell's job. They may hold secrets, so they are no flags.
INIT_VARIABLE = "_SHARDMESH_RAY_INIT"
_NO_ANSWER = {
    "generated_text": "",
    "finish_reason": "error",
    "num_input_tokens": 0,
    "num_generated_tokens": 0,
}


class RayPredictor:
    """A class for `Dataset.map_batches`. Each actor of the pool serves one cell to its batches.

    A row of `column` is a text, token ids or a conversation. Each further keyword argument is a
    flag of `shardmesh ray`, such as tensor_parallel_size=2.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        sampling_params: SamplingParams | None = None,
        column: str = "prompt",
        chat_options: ChatOptions | None = None,
        **flags: object,
    ) -> None:
        import ray

        self._params = offline(merged(sampling_params, {})[0])
        self._column, self._chat_options = column, chat_options or {}
        if self._params.n != 1:
            raise InvalidRequestError("n: A row gets one answer. Repeat the row for more.", "n")
        if not ray.is_initialized():
            raise ShardmeshError("Pass RayPredictor itself to map_batches, or use LLM without Ray.")
        self._llm = _RayLLM(model, **flags)
        # A bad parameter must end the job, not become the error of every row.
        trial = dataclasses.replace(self._params, max_tokens=1, min_tokens=0)
        self._llm.generate("Hello", trial, use_tqdm=False)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Add the answers' columns. A row that is refused gets an `error`, and the job goes on."""
        if not isinstance(batch, Mapping):
            raise ShardmeshError("RayPredictor takes numpy batches. Leave batch_format out.")
        if self._column not in batch:
            found = f"The dataset has no column {self._column!r}, only {list(batch)}."
            raise ShardmeshError(f"{found} Name the one with the prompts as `column`.")
        prompts = list(map(_plain, batch[self._column]))
        rows = list(map(_columns, self._llm.answer_each(prompts, self._params, self._chat_options)))
        if errors := [row["error"] for row in rows if row["error"]]:
            _log.warning("%d of %d rows were refused, e.g. %s", len(errors), len(rows), errors[0])
        return {**batch, **{name: [row[name] for row in rows] for name in (*_NO_ANSWER, "error")}}


class _RayLLM(LLM):
    def answer_each(
        self, prompts: Sequence[Any], params: SamplingParams, options: ChatOptions
    ) -> list[Result]:
        requests, results = {}, dict[int, Result]()
        for index, prompt in enumerate(prompts):
            try:
                requests[index] = _request(prompt, params, options)
            except InvalidRequestError as error:
                results[index] = error
        results.update(self._client.results(iter(requests.items())))
        return [results[index] for index in range(len(prompts))]

    def _start(self, arguments: Sequence[str]) -> PrivateMesh:
        import ray

        context = ray.get_runtime_context()
        if context.get_accelerator_ids().get("GPU"):  # or it would wait for as many again
            return super()._start(arguments)
        # As a Ray job of its own, whose placement group Ray frees however this actor ends.
        init = {
            "runtime_env": dict(context.runtime_env),
            "_node_ip_address": ray.util.get_node_ip_address(),  # a machine may have several nodes
        }
        mesh = PrivateMesh(
            [*arguments, f"--ray-address={context.gcs_address}"],
            "ray",
            {INIT_VARIABLE: json.dumps(init)},
        )
        if _spare_cpus() < 1:
            mesh.close()
            raise ShardmeshError(
                "The ranks and their actors would take every CPU of the Ray cluster, and Ray Data "
                "would wait for ever to read and write. Pass num_cpus=0 to map_batches, lower "
                "threads_per_rank or the size of the pool, or add a node."
            )
        return mesh


def _spare_cpus() -> float:
    """Ray Data does not count what placement groups hold."""
    import ray

    context = ray.get_runtime_context()
    own = context.get_assigned_resources().get("CPU", 0) if context.get_actor_id() else 0
    held = (
        own + sum(bundle.get("CPU", 0) for bundle in group["bundles"].values())
        for group in ray.util.placement_group_table().values()
        if group["name"].startswith(GROUP_PREFIX) and group["state"] == "CREATED"
    )
    return float(ray.cluster_resources().get("CPU", 0) - sum(held))


def _plain(value: Any) -> Any:
    """Undo Arrow and numpy, which make arrays of lists and give all messages the same keys."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items() if one is not None}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _request(prompt: Any, params: SamplingParams, options: ChatOptions) -> GenerateRequest:
    if isinstance(prompt, list) and any(isinstance(item, str | list) for item in prompt):
        raise InvalidRequestError(
            "prompt: A row must hold one prompt, not a list of them.", "prompt"
        )
    return _requests.generate_request(prompt, params, options, chat=bool(options))


def _columns(result: Result) -> dict[str, Any]:
    if isinstance(result, InvalidRequestError):
        return {**_NO_ANSWER, "error": str(result)}
    reply = result.completion
    return {
        "generated_text": reply.text,
        "finish_reason": reply.finish_reason,
        "num_input_tokens": reply.usage.prompt_tokens,
        "num_generated_tokens": reply.usage.completion_tokens,
        "error": "",  # not None, or blocks would differ in this column's type
    }
