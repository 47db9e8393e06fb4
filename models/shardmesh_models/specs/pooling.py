"""How a model that embeds or scores turns its last states into one result for each input."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from shardmesh_models.pieces import Piece, replicated
from shardmesh_models.sharding import Shard

# Where the scheduler keeps it in the config, so that ranks and the fingerprint have it.
POOLING_KEY = "shardmesh_pooling"
# By sentence-transformers' names.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "score"]
    modes: tuple[Mode, ...]  # their results stand side by side
    max_length: int = 0  # of an input, if the model names one below its context
    # In place of a classifier: the logit of the first of these, less that of any second.
    score_tokens: tuple[int, ...] = ()
    # The rest is the router's. PoolingCard explains it.
    has_activation: bool = True
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str = ""
    excludes_prompt: bool = False
    lowers_case: bool = False
    template_variables: str | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self | None:
        given = config.get(POOLING_KEY)
        return cls(**{name: _frozen(value) for name, value in given.items()}) if given else None

    def added_to(self, config: dict[str, Any]) -> dict[str, Any]:
        return config | {POOLING_KEY: asdict(self)}

    def pieces(self, shard: Shard) -> dict[str, Piece]:
        """The layers that make a score of the pooled state. They are small, so no rank splits."""
        model, hidden = shard.model, shard.model.hidden_size
        if self.task == "embed":
            return {}
        if tokens := self.score_tokens:
            shape = model.head_outputs, hidden
            return {"classifier": Piece(model.family.head, "head", shape, tokens)}
        dense, last = model.family.classifier
        pieces = {"pooler": replicated(dense, hidden, hidden, "router", has_bias=True)}
        scoring = replicated(last, 1, hidden, "router", has_bias=bool(dense))
        return (pieces if dense else {}) | {"classifier": scoring}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
