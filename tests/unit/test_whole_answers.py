import asyncio
import json

import pytest

from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_router.api.http.json_writer import as_json, fragments
from shardmesh_router.api.whole_answers import collect
from shardmesh_router.errors import Invalid
from shardmesh_router.pieces import Piece
from shardmesh_router.processing.logprobs import Logprobs


def test_a_whole_reply_ends_at_its_limit():
    token, sent = SampledToken(top_token_ids=range(20), top_logprobs=[-1] * 20), []
    thousand = Logprobs(bytes)
    for _ in range(1000):
        thousand.append(token, 0)

    async def pieces():
        for _ in range(300):
            sent.append(own := Logprobs(bytes))
            own.extend(thousand)
            yield Piece(0, token_ids=[1] * 1000, logprobs=own)

    with pytest.raises(Invalid, match=r"stream: .* 4194304 log-probabilities"):
        asyncio.run(collect(pieces()))
    assert len(sent) == 2**22 // 21_000 + 1


def test_json_in_fragments_is_the_same_text():
    def value():
        return {"a": [{'"é': iter(range(200))}, [], None], "b": iter(()), "c": {}}

    assert "".join(fragments(value())) == as_json(value())
    assert json.loads(as_json(value()))["a"][0]['"é'] == list(range(200))
