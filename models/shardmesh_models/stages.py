"""Which layers each stage of a pipeline holds."""

import itertools
from collections.abc import Sequence

from shardmesh_models.errors import ModelError
from shardmesh_models.memory import weights_per_token
from shardmesh_models.sharding import Shard, apportion, split
from shardmesh_models.specs.architecture import Architecture

# The head runs for every token of an answer, and for next to none of a prompt.
_HEAD_USE = 0.5


def stage_layers(
    model: Architecture, stages: int, counts: Sequence[int] = (), shares: Sequence[float] = ()
) -> list[range]:
    """`counts` are the operator's. Without them, the last stage gets fewer for having the head.

    `shares` are the parts of the work that the stages should get, unless those are equal.
    """
    layers = len(model.layers)
    if stages > layers:
        raise ModelError(
            f"bad-layout: this model has {layers} layers, too few for {stages} stages. "
            f"Use a --pipeline-parallel-size from 1 to {layers}."
        )
    if counts and sum(counts) != layers:
        raise ModelError(
            f"bad-layout: --pipeline-layers adds up to {sum(counts)}, "
            f"and this model has {layers} layers."
        )
    possible = _possible_starts(model)
    *wanted, _ = itertools.accumulate(counts or _balanced(model, stages, shares))
    if len(possible) < len(wanted) or (counts and not {*wanted} <= {*possible}):
        where = f"only at layer(s) {', '.join(map(str, possible))}" if possible else "nowhere"
        raise ModelError(
            "bad-layout: some layers of this model read what earlier ones keep, and must "
            f"be in their stage. A further stage can start {where}. Change --pipeline-layers or "
            "--pipeline-parallel-size."
        )
    starts = [0]
    for later, start in zip(reversed(range(len(wanted))), wanted, strict=True):
        left = [one for one in possible[: len(possible) - later] if one > starts[-1]]
        starts.append(min(left, key=lambda one: abs(one - start)))
    return list(itertools.starmap(range, itertools.pairwise([*starts, layers])))


def _possible_starts(model: Architecture) -> list[int]:
    first = max(1, model.vision.deepstack_layers if model.vision else 0)
    starts = set(range(first, len(model.layers)))
    for index, (mixer, _, _) in enumerate(model.layers):
        if mixer and mixer.source is not None:
            starts -= set(range(mixer.source + 1, index + 1))
    return sorted(starts)


def _balanced(model: Architecture, stages: int, shares: Sequence[float]) -> list[int]:
    layers = len(model.layers)
    if stages == 1:
        return [layers]
    layer = weights_per_token(Shard(model, 0, 1, range(layers))) / layers
    head = 0 if model.pooling else _HEAD_USE * model.head_outputs * model.hidden_size / layer
    if len({*shares}) > 1:
        work = (layers + head) / sum(shares)
        return apportion(
            layers, [*(work * s for s in shares[:-1]), max(1, work * shares[-1] - head)]
        )

    def slowest(last: int) -> float:
        return max(last + head, len(split(layers - last, stages - 1, 0)))

    last = min(range(layers // stages, 0, -1), key=slowest)
    return [*(len(split(layers - last, stages - 1, i)) for i in range(stages - 1)), last]
