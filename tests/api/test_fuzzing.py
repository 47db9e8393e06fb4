"""Made-up requests get an answer or a refusal, and the next request is served."""

import json
import math
import random
from collections import Counter

import grpc
from google.protobuf.descriptor import FieldDescriptor as Field

from shardmesh_common.network.channels import CHANNEL_OPTIONS
from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.mesh import greedy
from tests.support.processes import PATIENCE, SHARDMESH, Service

_NUMBERS = [0, 1, 1, 2, 2, 3, 5, 20, 330, -1, 331, 2**31, 2**32, 2**63 - 1, -(2**63)]
_FRACTIONS = [0, 0.5, 0.9, 1, 1, 2, -2, 100, 1e-320, 1e308, math.nan, math.inf]
_TEXTS = [
    "",
    "a",
    "the 日本 🙂",
    "\0",
    "\ufffd\u202e",
    "<|end|>",
    "{{ 1 }}",
    "%s{0}",
    "{}",
    "a|b*",
    "[",
]
_BY_NAME = {
    "model": ["", "org/tiny"],
    "role": ["user", "user", "assistant", "system", "developer", "tool"],
    "tool_choice": ["auto", "none", "required"],
    "name": ["f", "g"],
    "parameters": ['{"type": "object"}', '{"properties": 5}', '{"$ref": "#"}', '{"a": NaN}'],
    "chat_template_kwargs": ['{"a": 1e999}', '{"tokenize": true}', '{"documents": 5}', "[]"],
    "json": ['{"type": "string"}', "{}", "true", '{"type": "number", "maximum": 1e308}'],
    "grammar": ['root ::= "a"+', "start: <[9999]>", "start: @body", "start: <|end|>"],
}


def random_value(field, chance):
    if field.name in _BY_NAME and chance.random() < 0.9:
        return chance.choice(_BY_NAME[field.name])
    if field.type == Field.TYPE_STRING:
        return chance.choice(_TEXTS)
    if field.type == Field.TYPE_BYTES:
        return chance.choice(_TEXTS).encode()
    if field.type == Field.TYPE_BOOL:
        return chance.random() < 0.7
    if field.type == Field.TYPE_DOUBLE:
        return chance.choice(_FRACTIONS)
    usual = field.type == Field.TYPE_UINT32 or chance.random() < 0.7
    return chance.choice(_NUMBERS[:9] if usual else _NUMBERS)


def fill(message, chance):
    """Walks the descriptor, so that a new field is tried without a change here."""
    fields = list(message.DESCRIPTOR.fields)
    for field in chance.sample(fields, len(fields)):
        is_core = field.name in ("role", "messages", "name", "params") or len(fields) <= 2
        if not is_core and chance.random() > 3 / len(fields):
            continue
        target = getattr(message, field.name)
        for _ in range(chance.randint(1, 3) if field.is_repeated else 1):
            if field.message_type and field.message_type.GetOptions().map_entry:
                key, value = (random_value(one, chance) for one in field.message_type.fields)
                target[key] = value
            elif field.message_type:
                fill(target.add() if field.is_repeated else target, chance)
            elif field.is_repeated:
                target.append(random_value(field, chance))
            else:
                setattr(message, field.name, random_value(field, chance))
    return message


def test_random_grpc_requests(mesh):
    expected, outcomes = mesh.client.generate([5], greedy(20)).token_ids, Counter()
    with grpc.insecure_channel(mesh.grpc, CHANNEL_OPTIONS) as channel:
        stub = InferenceStub(channel)

        def generate(request, **options):
            if not request.params.HasField("max_tokens") or 20 < request.params.max_tokens < 2**17:
                request.params.max_tokens = 8
            request.params.n = 2 if request.params.n == 20 else request.params.n or 1
            pieces = list(stub.GenerateStream(request, **options))
            ended = [piece.choice.index for piece in pieces if piece.choice.finish_reason]
            assert sorted(ended) == sorted({piece.choice.index for piece in pieces})
            assert [piece for piece in pieces if piece.HasField("usage")] == pieces[-1:]

        calls = [(generate, pb.GenerateRequest)] * 8
        calls += [(stub.Tokenize, pb.TokenizeRequest), (stub.Detokenize, pb.DetokenizeRequest)]
        for seed in range(1200):
            call, kind = calls[seed % len(calls)]
            try:
                call(fill(kind(), random.Random(seed)), timeout=PATIENCE)
                outcomes["served"] += 1
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), seed
                outcomes["refused"] += 1
    assert min(outcomes["served"], outcomes["refused"]) > 200, outcomes
    assert mesh.client.generate([5], greedy(20)).token_ids == expected


def test_schemathesis_on_the_openapi_description(mesh, tmp_path):
    description = json.loads(mesh.http("/openapi.json")[1])
    # So that more requests get past the router, and end.
    limits = dict.fromkeys(["CompletionBody", "ChatBody", "MessagesBody"], "max_tokens")
    for name, limit in (limits | {"ResponsesBody": "max_output_tokens"}).items():
        body = description["components"]["schemas"][name]
        body["properties"] |= {"model": {"const": ""}, limit: {"enum": [1, 4]}}
        body["properties"] |= {"n": {"enum": [1, 2]}} if "n" in body["properties"] else {}
        body["properties"].pop("max_completion_tokens", None)
        body["required"] = list({*body["required"], limit})
    (tmp_path / "openapi.json").write_text(json.dumps(description))
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = [f"--url=http://127.0.0.1:{mesh.http_port}", f"--checks={checks}", "--phases=fuzzing"]
    options += ["--max-examples=40", "--seed=1", "--suppress-health-check=all"]
    command = SHARDMESH.removesuffix("shardmesh") + "schemathesis", "run", "openapi.json"
    with Service(*options, command=command, cwd=tmp_path, env={"no_proxy": "*"}) as fuzzer:
        assert fuzzer.process.wait(240) == 0
        assert "Tested: 19" in fuzzer.log
    assert mesh.http("/v1/completions", {"prompt": "a"})[0] == 200
