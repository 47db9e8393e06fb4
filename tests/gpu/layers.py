"""The kernels, layers and steps that several test files share."""

import random
import re
from pathlib import Path

from shardmesh_models.sharding import blocks_for
from shardmesh_worker.backends.cuda import kernels
from shardmesh_worker.backends.interface import Span
from tests.support.families import FAMILIES

_TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_FEWEST_LAYERS = {
    "gemma4_text": {},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "nemotron_h": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
}


def kernel_names():
    """Those that are launched. Only other kernels call the functions of the helper modules."""
    helpers = "activations", "codes", "launching", "narrow_floats"
    files = [one for one in Path(kernels.__file__).parent.glob("*.py") if one.stem not in helpers]
    return {
        name
        for one in files
        for name in re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", one.read_text())
    }


def few_layers(family, count):
    """Settings for so many layers, or for the fewest that have each of the family's kinds."""
    if "linear_num_key_heads" in FAMILIES[family]:
        return _TWO_KINDS
    dense_first = (
        {"first_k_dense_replace": count - 1} if "first_k_dense_replace" in FAMILIES[family] else {}
    )
    return _FEWEST_LAYERS.get(family, {"num_hidden_layers": count} | dense_first)


def with_mrope(layer):
    axes = tuple(pair % 3 for pair in range(len(layer.rope.frequencies)))
    return layer._replace(rope=layer.rope._replace(axes=axes))


def scattered_spans(steps):
    """Each step gives a length for each sequence. Yields its spans, on scattered blocks."""
    needs = [blocks_for(sum(lengths)) for lengths in zip(*steps, strict=True)]
    blocks = random.Random(0).sample(range(sum(needs)), sum(needs))
    tables = [[blocks.pop() for _ in range(need)] for need in needs]
    computed = [0] * len(tables)
    for lengths in steps:
        spans = list(map(Span, computed, lengths, tables))
        computed = [span.start + span.length for span in spans]
        yield [span for span in spans if span.length]
