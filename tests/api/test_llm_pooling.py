"""`LLM.embed` and `LLM.score`, which tokenize as sentence-transformers does."""

import numpy as np
import pytest

from shardmesh import LLM, InvalidRequestError, PoolingParams
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.downloads import downloaded
from tests.support.families import save_family
from tests.support.pooling import (
    TEXTS,
    assert_same_embeddings,
    save_embedder,
    their_embeddings,
    their_scores,
)

_PAIR = "{% for one in messages %}<|start|>{{ one.role }}: {{ one.content }}<|end|>{% endfor %}?"


def embedded(llm, texts, **options):
    return [one.outputs.embedding for one in llm.embed(texts, use_tqdm=False, **options)]


def test_e5_on_two_shards_with_more_inputs_than_one_request_takes():
    folder = downloaded("intfloat/e5-small-v2")
    texts = [f"query: {one}" for one in (*TEXTS, "long " * 600)]
    with LLM("intfloat/e5-small-v2", tensor_parallel_size=2) as llm:
        ours = embedded(llm, ["a"] * 600 + texts, truncate_prompt_tokens=-1)
        with pytest.raises(InvalidRequestError, match=r"input\[604\].* is 512 tokens"):
            embedded(llm, ["a"] * 600 + texts)
        with pytest.raises(InvalidRequestError, match="is an embedding model"):
            llm.generate("a", use_tqdm=False)
    assert_same_embeddings(ours[599:], their_embeddings(folder, ["a", *texts]))


def test_the_prompts_of_a_decoder_that_leaves_them_out_of_its_mean(tmp_path):
    prompts = {"prompts": {"query": "find the dog: ", "document": "the "}}
    save_embedder(
        tmp_path, "qwen3", include_prompt=False, default_prompt_name="document", **prompts
    )
    with LLM(tmp_path) as llm:
        for name in (None, "query"):
            ours = embedded(llm, TEXTS, pooling_params=PoolingParams(prompt_name=name))
            assert_same_embeddings(ours, their_embeddings(tmp_path, TEXTS, prompt_name=name))


def test_a_chat_model_that_reranks_by_the_logits_of_two_tokens(tmp_path):
    """As sentence-transformers saves Qwen3-Reranker."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|pad|>", _PAIR
    tokenizer.save_pretrained(save_family(tmp_path, "qwen3"))
    parts = [Transformer(str(tmp_path), transformer_task="text-generation"), LogitScore(40, 50)]
    CrossEncoder(modules=parts).save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path) as llm:
        ours = [one.outputs.score for one in llm.score("the fox", TEXTS, use_tqdm=False)]
        (cut,) = llm.score("the fox", TEXTS[-1], truncate_prompt_tokens=40, use_tqdm=False)
    np.testing.assert_allclose(ours, their_scores(tmp_path, "the fox", TEXTS), atol=0.01)
    assert len(cut.prompt_token_ids) <= 40
    assert tokenizer.decode(cut.prompt_token_ids).endswith("<|end|>?")
