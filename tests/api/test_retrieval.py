"""One router before the cells of deploy/compose.retrieval.yaml, with real embedder and reranker."""

import base64
import contextlib
import json
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider

from shardmesh import InvalidRequestError
from tests.support.downloads import downloaded
from tests.support.mesh import WITH_TOKEN, Mesh
from tests.support.pooling import (
    EMBEDDER,
    RERANKER,
    assert_same_embeddings,
    their_embeddings,
    their_scores,
)
from tests.support.processes import Service, eventually, run
from tests.support.telemetry import Metrics, grpc_collector

ROOT = Path(__file__).parents[2]
QUERY = "Which bodies attract one another?"
PASSAGES = (ROOT / "benchmarks/opticks.txt").read_text().split(". ")[:12]
TEXTS = [*(one[:600] for one in PASSAGES), "", " Ünïcode 漢字 🙂\n", "a [SEP] b"]
LONG = "word " * 600


@pytest.fixture(scope="module")
def fleet(tied_model, tmp_path_factory):
    """It runs the file's own commands, on loopback. The chat model is a tiny one."""
    adapters = tmp_path_factory.mktemp("adapters")
    with mock.patch.object(sys, "argv", ["", str(adapters), str(tied_model), "2"]):
        runpy.run_path(str(ROOT / "examples/train_adapters.py"))
    services = yaml.safe_load((ROOT / "deploy/compose.retrieval.yaml").read_text())["services"]
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(grpc_collector())
        cells = {name: stack.enter_context(Mesh()) for name in ("chat", "embedder", "reranker")}
        front = cells["chat"]
        front.cells, front.collector, front.services = cells, collector, []
        for name, service in services.items():
            text = re.sub(r"\$\{MODEL.*}", str(tied_model), "\n".join(service["command"]))
            text = re.sub(r"\$\{\w+:-(.*)}", r"\1", text).replace("/adapters", str(adapters))
            text = text.replace("0.0.0.0:50052", f"{name}:50052").replace("0.0.0.0", "127.0.0.1")
            text = re.sub(r"(\w+):50052", lambda found: cells[found[1]].scheduler, text)
            if name == "router":
                text += f"\n--port={front.http_port}\n--grpc-port={front.grpc_port}"
            started = Service(*text.split("\n"), env=WITH_TOKEN | collector.env)
            front.services.append(stack.enter_context(started))
        eventually(lambda: all(cell.status().ready for cell in cells.values()), "the cells")
        eventually(lambda: front.http("/v1/models")[1].count('"id"') == 5, "the models")
        yield front
        for cell in cells.values():
            cell.wait_until_idle()
        assert not any("Traceback" in one.log for one in front.services)


def post(fleet, path, **body):
    status, text = fleet.http(path, body)
    assert status == 200, text
    return json.loads(text)


def test_the_example_uses_all_three_and_both_adapters(fleet):
    result = run(ROOT / "examples/retrieval.py", fleet.grpc, command=(sys.executable,))
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Source: The Moon's gravity")
    assert re.findall(r"^(chat|brief|formal): ", result.stdout, re.M) == ["chat", "brief", "formal"]
    listed = {one.id: (one.task, one.parent) for one in fleet.openai().models.list()}
    assert listed == {
        "chat": ("generate", None),
        "brief": ("generate", "chat"),
        "formal": ("generate", "chat"),
        "embedder": ("embed", None),
        "reranker": ("score", None),
    }


def test_embeddings_match_sentence_transformers_in_every_form(fleet):
    reply = fleet.client.embed([*TEXTS, LONG], truncate_prompt_tokens=-1)
    theirs = their_embeddings(downloaded(EMBEDDER), [*TEXTS, LONG])
    assert_same_embeddings(reply.embeddings, theirs)
    assert (reply.model, len(reply.prompt_token_ids[-1])) == ("embedder", 256)

    create, first = fleet.openai().embeddings.create, reply.embeddings[0]
    by_ids = create(model="embedder", input=reply.prompt_token_ids)  # the client asks for base64
    assert [(one.index, one.embedding) for one in by_ids.data] == [*enumerate(reply.embeddings)]
    assert by_ids.usage.total_tokens == reply.usage.prompt_tokens
    for given in (TEXTS[0], TEXTS[:1], reply.prompt_token_ids[0]):
        assert post(fleet, "/v1/embeddings", input=given)["data"][0]["embedding"] == first
    (short,) = post(
        fleet, "/v1/embeddings", input=TEXTS[0], dimensions=9, encoding_format="base64"
    )["data"]
    values = np.frombuffer(base64.b64decode(short["embedding"]), "<f4")
    np.testing.assert_allclose(values, first[:9] / np.linalg.norm(first[:9]), atol=1e-6)


def test_scores_and_rankings_match_sentence_transformers(fleet):
    documents, cut = [*TEXTS[:12], LONG], {"truncate_prompt_tokens": -1}
    theirs = their_scores(downloaded(RERANKER), QUERY, documents)
    reply = fleet.client.score(QUERY, documents, **cut)
    np.testing.assert_allclose(reply.scores, theirs, atol=0.01)
    assert reply.ranking == np.argsort(-theirs).tolist()

    for body in (
        {"text_1": QUERY, "text_2": documents},
        {"queries": [QUERY] * len(documents), "documents": documents},
    ):
        found = post(fleet, "/v1/score", **body, **cut)["data"]
        assert [one["score"] for one in found] == reply.scores
    ranked = post(fleet, "/v1/rerank", query=QUERY, documents=documents, top_n=2, **cut)["results"]
    assert ranked == [
        {"index": at, "document": {"text": documents[at]}, "relevance_score": reply.scores[at]}
        for at in reply.ranking[:2]
    ]
    (squashed,) = fleet.client.score(QUERY, documents[0], use_activation=True).scores
    assert squashed == pytest.approx(1 / (1 + np.exp(-reply.scores[0])), rel=1e-4)


def test_an_embedder_scores_by_cosine(fleet):
    query, *others = np.array(fleet.client.embed([QUERY, *TEXTS]).embeddings)
    scores = fleet.client.score(QUERY, TEXTS, model="embedder").scores
    np.testing.assert_allclose(scores, others @ query, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "field", "words"),
    [
        ("embeddings", {"input": ["a", "b", LONG]}, "input[2]", "is 256 tokens"),
        ("embeddings", {"input": ["a " * 2**20]}, "input[0]", "has over 512"),
        ("embeddings", {"input": [[5], [30522]]}, "input[1]", "0 to 30521"),
        ("embeddings", {"input": []}, "input[0]", "empty"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("embeddings", {"input": "a\ud800"}, None, ""),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions", "only 384"),
        ("embeddings", {"input": "a", "prompt_name": "x"}, "prompt_name", "prompts are"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, None, "no room"),
        ("embeddings", {"input": "a", "model": "chat"}, "model", "/v1/chat/completions"),
        ("embeddings", {"input": "a", "model": "reranker"}, "model", "/v1/rerank"),
        ("completions", {"prompt": "a", "model": "embedder"}, "model", "/v1/embeddings"),
        ("rerank", {"query": "a", "documents": ["b", LONG]}, "documents[1]", "is 512 tokens"),
        ("rerank", {"query": "a\ud800", "documents": ["b"]}, None, ""),
        ("rerank", {"query": "a", "documents": ["b"], "model": "brief"}, "model", "generates"),
        ("score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_2", "3 for 2 queries"),
    ],
    ids=range(16),
)
def test_a_refusal_names_its_field_and_its_cause(fleet, path, body, field, words):
    status, text = fleet.http(f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, field or error["param"]) and words in error["message"]


def test_the_sdk_names_the_input_too(fleet):
    with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens") as raised:
        fleet.client.embed(["a", LONG])
    assert raised.value.field == "input[1]"


def test_batch_takes_rows_for_all_three(fleet, tmp_path):
    rows = [
        {"input": "a"},
        {"url": "/v1/embeddings", "body": {"input": ["a", LONG]}},
        {"query": "a", "documents": ["b", "a"]},
        {"prompt": "a", "model": "brief"},
    ]
    source, out, plain = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "in.txt"))
    source.write_text("\n".join(map(json.dumps, rows)))
    plain.write_text("a\n")
    url = f"--base-url=http://127.0.0.1:{fleet.http_port}/v1"
    run("batch", source, "-o", out, url, "--max-tokens=2")
    assert run("batch", plain, "-o", tmp_path / "plain.jsonl", url, "--embed").returncode == 0
    results = sorted(map(json.loads, out.read_text().splitlines()), key=lambda x: x["custom_id"])
    embedded, refused, ranked, answered = (one["response"]["body"] for one in results)
    assert [embedded["data"][0]["embedding"]] == fleet.client.embed("a").embeddings
    assert (
        json.loads((tmp_path / "plain.jsonl").read_text())["response"]["body"]["data"]
        == (embedded["data"])
    )
    assert refused["error"]["param"] == "input[1]"
    assert (ranked["results"][0]["index"], answered["model"]) == (1, "brief")


def test_a_request_is_traced_and_counted_without_its_text(fleet):
    def counted():
        return Metrics(fleet.http_port)("prompt_tokens_total", model="embedder")

    before, tracer = counted(), TracerProvider(shutdown_on_exit=False).get_tracer("caller")
    with tracer.start_as_current_span("caller") as span:
        reply = fleet.client.embed(["a very private text"] * 50)
    assert counted() - before == reply.usage.prompt_tokens
    root = fleet.collector.trace(f"{span.get_span_context().trace_id:032x}", schedules=8)
    assert root.name == "embeddings embedder"
    assert root.attributes["gen_ai.usage.input_tokens"] == reply.usage.prompt_tokens
    assert not any("private" in one.log for one in fleet.services)


def test_a_request_outlives_its_rank(fleet):
    cell, texts = fleet.cells["embedder"], TEXTS * 40
    expected = fleet.client.embed(TEXTS).embeddings * 40
    rank = psutil.Process(cell.group().ranks[0].pid)
    rank.suspend()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fleet.client.embed, texts)
        eventually(lambda: cell.group().running or cell.group().epoch > 1, "the request")
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()
        assert reply.result().embeddings == expected
    assert cell.group().epoch == 2
