"""Turns the images of a step's sequences into what the decoder takes, when it needs them."""

import bisect
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from shardmesh_models.sharding import Heads
from shardmesh_models.specs.vision import MAX_IMAGES
from shardmesh_worker.model.decoder import Decoder
from shardmesh_worker.model.inputs import CrossRows, ImageKv, MultimodalInputs
from shardmesh_worker.model.kv_cache import SequenceSpan
from shardmesh_worker.multimodal.encoders import MllamaEncoder, TileEncoder
from shardmesh_worker.multimodal.qwen import QwenEncoder
from shardmesh_worker.runner.encoder_peers import Peers
from shardmesh_worker.runner.sequence import Sequence

_ENCODER_WORKING_BYTES = 2**30  # an estimate
_KEPT_TILES = 64


class TileEncoding:
    """A chunk of a prompt pays only for its own tiles, and a stage's ranks take them in turn."""

    working_bytes = _ENCODER_WORKING_BYTES

    def __init__(self, encoder: TileEncoder, decoder: Decoder[Any]) -> None:
        self._shard = decoder.shard
        self._encoder = encoder
        self._tiles = functools.lru_cache(1)(encoder.tiles)
        self._features = functools.lru_cache(_KEPT_TILES)(self._encode)

    def inputs(
        self, sequences: list[Sequence], spans: list[SequenceSpan], _: Peers
    ) -> MultimodalInputs:
        embeddings, row = [], 0
        for sequence, span in zip(sequences, spans, strict=True):
            for image in sequence.images if span.start < sequence.prompt_length else ():
                for tile, place in enumerate(image.starts):
                    if not (positions := image.overlap(tile, span)):
                        continue
                    features = torch.zeros(1)
                    if tile % self._shard.size == self._shard.rank:
                        own = _shifted(positions, -place)
                        features = self._features(image.data, tile)[own.start : own.stop]
                    embeddings.append((_shifted(positions, row - span.start), features))
            row += span.length
        return MultimodalInputs(embeddings)

    def forget(self) -> None:
        self._features.cache_clear()

    def _encode(self, data: bytes, tile: int) -> Tensor:
        return self._encoder.features(self._tiles(data)[tile])


class GridEncoding:
    """An image is encoded whole for the first chunk that needs it, and kept for the next ones.

    A stage's ranks encode it together, so all must keep and forget the same images.
    """

    def __init__(self, encoder: QwenEncoder, decoder: Decoder[Any]) -> None:
        self._encoder = encoder
        self._last_layer = len(decoder.shard.model.layers) - 1
        self._latest: tuple[bytes, Tensor] | None = None  # another answer may need its end again
        self.working_bytes = encoder.working_bytes

    def forget(self) -> None:
        self._latest = None

    def inputs(
        self, sequences: list[Sequence], spans: list[SequenceSpan], peers: Peers
    ) -> MultimodalInputs:
        embeddings, deepstack, row = [], dict[int, list[tuple[range, Tensor]]](), 0
        for sequence, span in zip(sequences, spans, strict=True):
            for positions, features in self._parts(sequence, span, peers):
                rows = _shifted(positions, row - span.start)
                embeddings.append((rows, torch.zeros(1) if peers.group.rank else features[0]))
                for layer, added in enumerate(features[1:]):
                    # Hosts may round differently, and all ranks must keep the same residual.
                    deepstack.setdefault(layer, []).append((rows, peers.group.all_gather(added)[0]))
            row += span.length
        return MultimodalInputs(embeddings, (), deepstack, self._last_layer in deepstack)

    def _parts(
        self, sequence: Sequence, span: SequenceSpan, peers: Peers
    ) -> Iterator[tuple[range, Tensor]]:
        for image in sequence.grids:
            if not (positions := image.overlap(0, span)):
                continue
            if (features := sequence.image_features) is None:
                features = self._encode(image.data, peers)
            own = _shifted(positions, -image.starts[0])
            sequence.image_features = features if own.stop < image.tile_tokens else None
            yield positions, features[:, own.start : own.stop]

    def _encode(self, data: bytes, peers: Peers) -> Tensor:
        if not self._latest or self._latest[0] != data:
            self._latest = None  # its memory is free while the encoder runs
            self._latest = data, self._encoder.features(data, peers)
        return self._latest[1]


class CrossEncoding:
    """An image's keys and values are kept while any sequence has it, outside the KV cache."""

    def __init__(self, encoder: MllamaEncoder, decoder: Decoder[Any]) -> None:
        self._encoder = encoder
        self._layers = decoder.cross_layers
        self._encoded: weakref.WeakValueDictionary[bytes, ImageKv] = weakref.WeakValueDictionary()
        self._latest: ImageKv | None = None  # a chat's next turn will bring it again
        heads = cast(Heads, decoder.shard.heads)
        each = len(self._layers) * 2 * len(heads.columns(heads.kvs)) * encoder.bytes_per_width
        self.working_bytes = _ENCODER_WORKING_BYTES + (2 * MAX_IMAGES + 1) * each

    def inputs(
        self, sequences: list[Sequence], spans: list[SequenceSpan], _: Peers
    ) -> MultimodalInputs:
        parts, row = [], 0
        for sequence, span in zip(sequences, spans, strict=True):
            if sequence.images:
                if not sequence.image_kvs:
                    sequence.image_kvs = [self._encode(one.data) for one in sequence.images]
                parts += _cross_rows(
                    sequence, range(span.start, span.start + span.length), row - span.start
                )
            row += span.length
        return MultimodalInputs(cross_rows=parts)

    def forget(self) -> None:
        self._latest = None

    def _encode(self, data: bytes) -> ImageKv:
        if not (encoded := self._encoded.get(data)):
            patches, real = self._encoder.features(data)
            by_layer = {layer.index: layer.keys_and_values(patches) for layer in self._layers}
            self._latest = self._encoded[data] = encoded = ImageKv(by_layer, real)
        return encoded


ImageEncoding = TileEncoding | GridEncoding | CrossEncoding


def _shifted(positions: range, offset: int) -> range:
    return range(positions.start + offset, positions.stop + offset)


def _cross_rows(sequence: Sequence, positions: range, offset: int) -> list[CrossRows]:
    """A token sees the latest image, and those that came directly before that one."""
    places = [image.starts[0] for image in sequence.images]
    cuts = [positions.start, *(place for place in places if place in positions[1:]), positions.stop]
    parts = []
    for start, end in itertools.pairwise(cuts):
        shown = bisect.bisect_right(places, start)
        first = shown - 1
        while first > 0 and places[first - 1] + 1 == places[first]:
            first -= 1
        images = sequence.image_kvs[first:shown] if shown else sequence.image_kvs
        parts.append(CrossRows(range(start + offset, end + offset), images, is_early=not shown))
    return parts
