"""The kernels of attention in plain torch, as `torch_kernels` has the others."""

import functools
import math

import torch

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_worker.backends.cuda.tiles import Tile
from shardmesh_worker.backends.interface import cache_dtype

_FP8 = torch.float8_e4m3fn


def rotate_and_cache(grid, rows, positions, slots, frequencies, axes, cache, **constants):
    queries, keys, pairs = (constants[name] for name in ("QUERIES", "KEYS", "PAIRS"))
    heads, slots = rows.view(len(rows), -1, constants["SIZE"]), slots[: len(rows)]
    angles = positions[: len(rows), None, [0] if axes is None else axes] * frequencies[:pairs]
    cos, sin = (constants["AMPLITUDE"] * one for one in (angles.cos(), angles.sin()))
    x = heads.to(torch.float32, copy=True)
    turned = x[:, : queries + keys].narrow(-1, constants["FIRST"], 2 * pairs)
    a, b = turned[..., :pairs], turned[..., pairs:]
    turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))
    x.clamp_(-constants["LARGEST"], constants["LARGEST"])
    heads[:, :queries], cached = x[:, :queries], x[:, queries:]
    if cache.dtype == torch.uint8:
        cached = cached.to(rows.dtype).clamp(-448, 448).to(_FP8).view(torch.uint8)
    if keys + constants["VALUES"]:
        cache[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = cached.to(cache.dtype)


def _read(cache, tables, table, keys):
    known = cache[tables[table + keys // BLOCK_TOKENS], :, keys % BLOCK_TOKENS]
    return (known.view(_FP8) if known.dtype == torch.uint8 else known).float()


def attend(
    grid,
    rows,
    ropes,
    sinks,
    selection,
    cache,
    tiles,
    tables,
    out,
    partials,
    maxima,
    totals,
    stride,
    **constants,
):
    queries, kvs, size, window = (constants[name] for name in ("QUERIES", "KVS", "SIZE", "WINDOW"))
    kv_of_query = (torch.arange(queries) + constants["GROUP_OFFSET"]) // constants["GROUP"]
    q, rounded = rows.view(len(rows), stride // size, size)[:, :queries], cache_dtype(rows.dtype)
    q = q if ropes is None else torch.cat([q, ropes.view(len(rows), queries, -1)], -1)
    q, most_keys = q.to(rounded).float(), constants["CHOSEN"] or 2**30
    assert len(tiles) >= grid[0] // kvs
    tiles = tiles[: grid[0] // kvs]
    (live,) = tiles[:, Tile._fields.index("length")].nonzero(as_tuple=True)
    if not len(live):
        return

    def read(table, keys, rows=None):
        """Keys and values, each [tile, query head or one for all, key, dimension]."""
        places = keys if selection is None else selection[rows, keys]
        known = _read(cache, tables, table, places).transpose(1, 2)
        if ropes is not None:
            return known, known[..., :size]
        return known[:, kv_of_query], known[:, kvs + kv_of_query]

    def softmax(rows, positions, keys, is_wanted, k, v, has_sink):
        """Rows and positions are [tile, token], and keys are [tile, key]."""
        scores = torch.einsum("nthd,nhkd->nhtk", q[rows], k)
        scores = (scores / constants["CAP"]).tanh() if constants["CAP"] else scores
        ages = positions[:, :, None] - keys[:, None]
        ages = ages if constants["CAUSAL"] else ages.clamp(min=0)
        is_visible = is_wanted[:, None] & (ages >= 0) & (ages < (window or 2**30))
        scores.masked_fill_(~is_visible[:, None], -torch.inf)
        if sinks is not None:
            sink = (sinks * math.log2(math.e) / constants["SCALE"]).where(has_sink, -torch.inf)
            scores = torch.cat([scores, sink[..., None, None].expand(*scores.shape[:3], 1)], -1)
        highest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo().min)
        weights = scores.sub_(highest).mul_(constants["SCALE"]).exp2_()
        total = weights.sum(-1, keepdim=True).clamp(min=1)
        mixed = torch.einsum("nhtk,nhkd->nhtd", weights[..., : v.shape[2]].to(rounded).float(), v)
        return (mixed / total).transpose(1, 2), highest[..., 0, 0], total[..., 0, 0]

    if constants["DECODES"]:
        tile, step = Tile(*tiles[live].T[..., None]), constants["KEYS"]
        last = tile.start.clamp(max=most_keys - 1)
        begin = (last + 1 - (window or 2**30)).clamp(min=0)
        share = -((begin - last - 1) // (step * tile.parts)) * step
        begin = begin + tile.part * share
        end = torch.minimum(last + 1, begin + share)
        keys = begin + torch.arange((end - begin).max())
        known = read(tile.table, keys.minimum(last), tile.first_token)
        mixed, maxima[live], totals[live] = softmax(
            tile.first_token, last, keys, keys < end, *known, tile.part == 0
        )
        partials[live], is_whole = mixed[:, 0], tile.parts[:, 0] == 1
        out[tile.first_token[is_whole, 0]] = mixed[is_whole].flatten(1).to(out.dtype)
        return
    height, packed = constants["ROWS"] * grid[1], constants["PACKED"]
    read_span = functools.cache(lambda table, *ends: read(table, torch.arange(*ends)[None]))
    for first_token, start, length, table, part, _ in tiles[live].tolist():
        begin = max(0, start + 1 - window) if window else 0
        end = min(((part + 1) * height - 1) // packed + 1, length)
        tokens = torch.arange(part * height // packed, end)[None]
        end = end if constants["CAUSAL"] else length
        keys = torch.arange(begin, min(start + end, most_keys))[None]
        if selection is None:
            known = (one[:, :, : keys.shape[1]] for one in read_span(table, begin, start + length))
        else:  # each token is a tile of its own
            tokens = tokens.T
            known = read(table, keys.minimum(start + tokens), first_token + tokens)
        own = first_token + tokens
        mixed, _, _ = softmax(own, start + tokens, keys, keys >= 0, *known, torch.tensor([[True]]))
        out[own] = mixed.flatten(2).to(out.dtype)


def merge_parts(grid, partials, maxima, totals, first_parts, out, SCALE, **_):
    (split,) = (first_parts[: grid[0] + 1].diff() > 1).nonzero(as_tuple=True)
    if not len(split):
        return
    begin, end = first_parts[split, None], first_parts[split + 1, None]
    parts = begin + torch.arange((end - begin).max())
    is_own, parts = (parts < end)[..., None], parts.minimum(end - 1)
    scores = maxima[parts]
    weights = ((scores - scores.amax(1, keepdim=True)) * SCALE).exp2() * totals[parts] * is_own
    mixed = (weights[..., None] * partials[parts]).sum(1) / weights.sum(1)[..., None]
    out[split] = mixed.flatten(1).to(out.dtype)


def score_tokens(
    grid, queries, weights, cache, positions, row_tables, tables, scores, *rest, **constants
):
    for number, row in enumerate(range(rest[0], rest[0] + grid[0])):
        if (end := int(positions[row]) + 1) > constants["CHOSEN"]:
            keys = _read(cache, tables, row_tables[row], torch.arange(end))[:, 0]
            q = queries[row].view(constants["HEADS"], -1).to(cache.dtype).float()
            scores[number, :end] = weights[row].float() @ (q @ keys.T).relu_()


def choose_tokens(grid, scores, positions, selection, first_row, stride, CHOSEN, **_):
    for number, row in enumerate(range(first_row, first_row + grid[0])):
        selection[row] = torch.arange(CHOSEN)
        if (end := int(positions[row]) + 1) > CHOSEN:
            best = scores[number, :end].argsort(descending=True, stable=True)[:CHOSEN]
            selection[row] = best.sort().values
