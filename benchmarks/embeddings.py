"""Embeds passages of mixed length through a mesh, beside sentence-transformers and ONNX Runtime.

It needs `pip install onnxruntime`. Each peer gets its fastest settings, found in a trial. All take
turns, and the median of the ratios within a turn counts. Exits with 1 if the target is missed.
"""

import argparse
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks.mesh import measuring
from shardmesh_worker.resources import usable_cores
from tests.support.downloads import downloaded
from tests.support.pooling import EMBEDDER, LEAST_COSINE

Embed = Callable[[list[str]], Any]
OURS, THEIRS = "Shardmesh", "sentence-transformers"
_TARGET = 1.5
_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # an export of the same weights
_BATCH_SIZES = 4, 16, 32, 128
_DEFAULTS = "float32, batches of 32"  # those of sentence-transformers
_TRIAL_PASSAGES = 400


def passages(count: int) -> list[str]:
    """Half have under 45 words, and a few are longer than the model takes."""
    words, chance = Path(__file__).with_name("opticks.txt").read_text().split(), random.Random(0)
    lengths = [min(400, 3 + round(chance.lognormvariate(3.7, 0.8))) for _ in range(count)]
    starts = [chance.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def sentence_transformers(folder: Path) -> dict[str, Embed]:
    dtypes = ["float32"] + ["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    models = {
        dtype: SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": dtype})
        for dtype in dtypes
    }
    return {
        f"{dtype}, batches of {size}": functools.partial(model.encode, batch_size=size)
        for dtype, model in models.items()
        for size in _BATCH_SIZES
    }


def onnx_runtime(folder: Path) -> dict[str, Embed]:
    options, model = onnxruntime.SessionOptions(), SentenceTransformer(str(folder), device="cpu")
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(*_ONNX), options)

    def embed(texts: list[str], size: int) -> Any:
        """Sorted by their tokens, so that batches have the least padding."""
        ids = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length).input_ids
        order, found = np.argsort([*map(len, ids)]), [None] * len(texts)
        for first in range(0, len(texts), size):
            some = order[first : first + size]
            padded = np.zeros((len(some), len(ids[some[-1]])), np.int64)
            for row, index in zip(padded, some, strict=True):
                row[: len(ids[index])] = ids[index]
            mask = (padded > 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * padded}
            for index, states in zip(some, session.run(None, inputs)[0], strict=True):
                found[index] = states[: len(ids[index])].mean(0)
        return found

    return {
        f"float32, batches of {size}": functools.partial(embed, size=size)
        for size in (1, *_BATCH_SIZES[:-1])
    }


def timed(embed: Embed, texts: list[str]) -> tuple[float, Any]:
    """Passages a second, and their embeddings with the length 1."""
    time.sleep(0.5)  # until the threads of the last contender have stopped spinning
    started = time.perf_counter()
    values = np.asarray(embed(texts), np.float32)
    speed = len(texts) / (time.perf_counter() - started)
    return speed, values / np.linalg.norm(values, axis=1, keepdims=True)


def fastest(choices: dict[str, Embed], texts: list[str]) -> tuple[str, Embed]:
    for embed in choices.values():
        embed(texts[:8])
    return max(choices.items(), key=lambda one: timed(one[1], texts[:_TRIAL_PASSAGES])[0])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 100), metavar="RUNS")
    runs, texts, folder = parser.parse_args().runs, passages(2000), downloaded(EMBEDDER)
    torch.set_num_threads(usable_cores())
    choices = sentence_transformers(folder)
    _, exact = timed(choices[_DEFAULTS], texts)
    with measuring(EMBEDDER, "--no-log-requests") as mesh:
        request = functools.partial(mesh.client.embed, truncate_prompt_tokens=-1, timeout=600)
        tokens = request(texts).usage.prompt_tokens
        contenders = {
            OURS: ("defaults, one gRPC request", lambda texts: request(texts).embeddings),
            THEIRS: fastest(choices, texts),
            f"{THEIRS}, untuned": (_DEFAULTS, choices[_DEFAULTS]),
            "ONNX Runtime": fastest(onnx_runtime(folder), texts),
        }
        turns = [
            {name: timed(embed, texts) for name, (_, embed) in contenders.items()}
            for _ in range(runs)
        ]

    print(f"\n{EMBEDDER}, {len(texts)} passages, {tokens} tokens, {usable_cores()} cores.\n")
    print(
        "| | Settings | Passages a second | Shardmesh's lead | Least cosine |\n" + "|---" * 5 + "|"
    )
    leads, cosines = {}, {}
    for name, (settings, _) in contenders.items():
        speed = statistics.median(turn[name][0] for turn in turns)
        leads[name] = statistics.median(turn[OURS][0] / turn[name][0] for turn in turns)
        cosines[name] = (turns[0][name][1] * exact).sum(1).min()
        print(f"| {name} | {settings} | {speed:.0f} | {leads[name]:.2f} | {cosines[name]:.6f} |")
    is_met = leads[THEIRS] >= _TARGET and cosines[OURS] >= LEAST_COSINE
    print(f"\nThe target of {_TARGET} times {THEIRS} is {'met' if is_met else 'MISSED'}.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
