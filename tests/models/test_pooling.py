"""Encoders, and decoders that embed or score, against transformers and sentence-transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from shardmesh_common.errors import OperatorError
from shardmesh_models.errors import ModelError
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from tests.support.adapters import merged, save_adapter
from tests.support.checkpoints import VOCABULARY, edit_config
from tests.support.engine import engine, pooled
from tests.support.oracle import random_prompts, tokenizer_of
from tests.support.pooling import (
    ENCODERS,
    TEXTS,
    assert_same_embeddings,
    save_embedder,
    save_reranker,
    save_transformer,
    their_embeddings,
    their_means,
    their_states,
)

PROMPTS = [*random_prompts((1, 16, 17, 90, 300)), [5, 1, 1, 9]]  # 1 is RoBERTa's padding token
LAYOUTS = {
    "one rank": {},
    "three shards": {"tp": 3},
    "stages": {"tp": 2, "pp": 2},
    "int16": {"dtype": "auto"},
    "like a GPU": {"like_a_gpu": True},
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.mark.parametrize(
    ("family", "layout"),
    [*(("roberta", one) for one in LAYOUTS), ("bert", "three shards"), ("xlm-roberta", "int16")],
)
def test_an_encoder_matches_transformers(tmp_path, family, layout):
    with engine(save_transformer(tmp_path, family), **LAYOUTS[layout]) as running:
        assert_same_embeddings(pooled(running, PROMPTS), their_means(tmp_path, PROMPTS))


def test_short_inputs_share_a_step_and_company_changes_no_bit(tmp_path):
    with engine(save_transformer(tmp_path, "bert"), dtype="auto") as running:
        together = pooled(running, PROMPTS)
        assert running.passes == 1
        assert (together == np.concatenate([pooled(running, [one]) for one in PROMPTS])).all()


def test_more_inputs_than_a_step_or_the_cache_holds(tmp_path):
    prompts = random_prompts([50, 3, 64] * 20)
    flags = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    with engine(save_transformer(tmp_path, "bert"), **flags) as running:
        expected = [one.mean(0) for one in their_states(tmp_path, prompts)]
        assert_same_embeddings(pooled(running, prompts), np.stack(expected))


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        ("bert", ("max", "mean_sqrt_len_tokens")),
        ("qwen3", "lasttoken"),
        ("mistral", "weightedmean"),
        ("mistral", "mean"),
    ],
    ids=str,
)
def test_each_pooling_mode_matches_sentence_transformers(tmp_path, family, mode):
    """A decoder's inputs are chunked, and come a second time, when their prefixes are cached."""
    save_embedder(tmp_path, family, mode)
    prompts = tokenizer_of(tmp_path)(TEXTS).input_ids
    flags = {} if family in ENCODERS else {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    with engine(tmp_path, 2, **flags) as running:
        ours = np.concatenate([pooled(running, prompts) for _ in range(2)])
    ours /= np.linalg.norm(ours, axis=1, keepdims=True)
    assert_same_embeddings(ours, their_embeddings(tmp_path, TEXTS * 2))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3", "gemma2"])
def test_a_classifier_matches_transformers(tmp_path, family):
    prompts = [[token for token in one if token] for one in PROMPTS]  # 0 pads a decoder's
    types = [[int(family == "bert" and at > 5) for at in range(len(one))] for one in prompts]
    model = AutoModelForSequenceClassification.from_pretrained(
        save_reranker(tmp_path, family), dtype=torch.float32, attn_implementation="eager"
    )
    expected = []
    for ids, own in zip(prompts, types, strict=True):
        typed = {"token_type_ids": torch.tensor([own])} if family == "bert" else {}
        expected.append([model(torch.tensor([ids]), **typed).logits.item()])
    with engine(tmp_path, 2) as running:
        asked = [
            np.array(ids) + VOCABULARY * np.array(own)
            for ids, own in zip(prompts, types, strict=True)
        ]
        np.testing.assert_allclose(pooled(running, asked), expected, atol=0.01)


def test_an_encoder_with_a_head_for_training_embeds_without_it(tmp_path):
    with engine(save_transformer(tmp_path, "bert", AutoModelForMaskedLM)) as running:
        assert_same_embeddings(pooled(running, PROMPTS), their_means(tmp_path, PROMPTS))


def test_a_chat_model_embeds_if_the_operator_says_so(tied_model):
    with engine(tied_model, convert="embed") as running:
        expected = [one[-1] for one in their_states(tied_model, PROMPTS)]
        assert_same_embeddings(pooled(running, PROMPTS), np.stack(expected))


@pytest.mark.parametrize("mode", ["MEAN", "CLS"])
def test_an_encoder_takes_an_adapter(tmp_path, mode):
    base, targets = save_transformer(tmp_path / "base", "bert"), r".*encoder.*(query|value|dense)"
    adapter = save_adapter(base, tmp_path / "a", kind=AutoModel, target_modules=targets)
    flags = {"lora_modules": f"a={adapter}", "pooler_config": json.dumps({"pooling_type": mode})}
    with engine(base, 2, **flags) as running:
        states = their_states(merged(adapter), PROMPTS)
        expected = np.stack([one.mean(0) if mode == "MEAN" else one[0] for one in states])
        assert_same_embeddings(pooled(running, PROMPTS, adapter="a"), expected)


def described(folder, **flags):
    return describe_model(str(folder), EngineSettings(**flags))


def test_files_in_the_older_format_and_from_other_editors_say_the_same(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "old")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules
        ],
        "1_Pooling/config.json": {
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
        "sentence_bert_config.json": {"max_seq_length": 200, "do_lower_case": False},
    }
    for (name, content), code in zip(files.items(), ["utf-16", "utf-8-sig", "utf-8"], strict=True):
        (folder / name).write_text(json.dumps(content, indent=1), code, newline="\r\n")
    old, new = described(folder), described(embedder)
    assert (old.card.pooling, old.max_length) == (new.card.pooling, 200)
    assert new.max_length == 200


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", "[{", "not valid JSON"),
        ("modules.json", "[1]", "must list modules"),
        ("modules.json", '[{"type": "x.Dense", "path": "2_Dense"}]', "the module Dense"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "'median' is not built in"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json"),
        ("sentence_bert_config.json", '{"max_seq_length": "long"}', "wrong or missing value"),
        ("config_sentence_transformers.json", '{"default_prompt_name": "q"}', "not one of its"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(embedder, tmp_path, name, content, words):
    folder = shutil.copytree(embedder, tmp_path / "changed")
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(ModelError, match=re.escape(words)):
        described(folder)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"runner": "generate"}, "An encoder cannot generate"),
        ({"max_num_batched_tokens": 100}, "at least 200"),
        ({"pooler_config": '{"pooling_type": "STEP"}'}, "CLS, MEAN or LAST"),
        ({"speculative_method": "ngram"}, "generates nothing"),
    ],
)
def test_flags_that_do_not_suit_an_encoder(embedder, flags, words):
    with pytest.raises((ModelError, OperatorError), match=words):
        described(embedder, **flags)


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    edit_config(save_reranker(tmp_path, "bert"), id2label={0: "a", 1: "b", 2: "c"})
    with pytest.raises(ModelError, match="it has 3 labels"):
        described(tmp_path)
