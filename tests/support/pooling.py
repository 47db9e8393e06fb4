"""Tiny models that embed and score, saved by sentence-transformers, which is also the oracle."""

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.support.checkpoints import byte_level_tokenizer, disturbed
from tests.support.families import FAMILIES, SHAPE

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = {
    "bert": {},
    "roberta": {"pad_token_id": 1, "bos_token_id": 0, "type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 1, "bos_token_id": 0, "type_vocab_size": 1},
}
TEXTS = ["a", "The Quick brown fox", "naïve café 日本 🙂", "the lazy dog jumps over the fox " * 9]
LEAST_COSINE = 0.9995


def save_transformer(folder, model_type, kind=AutoModel, **changes):
    torch.manual_seed(0)
    settings = SHAPE | (ENCODERS | FAMILIES)[model_type] | changes
    model = disturbed(kind.from_config(AutoConfig.for_model(model_type, **settings)))
    for name, parameter in model.named_parameters():
        if "LayerNorm.weight" in name:
            parameter.data += 1
    model.half().save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|pad|>", None
    if model_type in ENCODERS:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|start|> $A <|end|>",
            "<|start|> $A <|end|> $B:1 <|end|>:1",
            [("<|start|>", 1), ("<|end|>", 2)],
        )
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (model_type == "bert")
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = names
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, mode="mean", *, include_prompt=True, **options):
    """With the length 1 unless it pools by "max"."""
    from sentence_transformers import SentenceTransformer  # it takes seconds to import
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(save_transformer(folder, model_type)), max_seq_length=200)
    pooling = modules.Pooling(SHAPE["hidden_size"], mode, include_prompt=include_prompt)
    parts = [body, pooling] + [modules.Normalize()] * (mode != "max")
    SentenceTransformer(modules=parts, **options).save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, model_type, **changes):
    kind = AutoModelForSequenceClassification
    return save_transformer(folder, model_type, kind, **{"num_labels": 1} | changes)


@torch.inference_mode()
def their_states(folder, prompts):
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([one])).last_hidden_state[0].numpy() for one in prompts]


def their_means(folder, prompts):
    return np.stack([one.mean(0) for one in their_states(folder, prompts)])


def their_embeddings(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(texts, batch_size=1, **options)


def their_scores(folder, query, documents, **options):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.predict([(query, one) for one in documents], batch_size=1, **options)


def assert_same_embeddings(ours, theirs):
    ours, lengths = np.asarray(ours), [np.linalg.norm(one, axis=1) for one in (ours, theirs)]
    assert ((ours * theirs).sum(1) / lengths[0] / lengths[1]).min() >= LEAST_COSINE
    np.testing.assert_allclose(*lengths, rtol=0.005)
