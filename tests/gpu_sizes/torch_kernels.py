"""Each Triton kernel in plain torch: the same arguments after the grid, and the same roundings.

The back end's buffers, tiles and launches thus run at sizes that the interpreter is too slow for.
A read past the end of a buffer raises here.
"""

import itertools
import math

import torch
import torch.nn.functional as F

from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.activations import activated
from shardmesh_worker.backends.cuda.packed import from_words
from shardmesh_worker.backends.moe import choose_experts
from shardmesh_worker.backends.reference import _uniform
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.mxfp4 import Mxfp4

_LIMIT, _SEGMENT = 1e30, 64
_FORMATS = {one.__name__: one for one in (EightBit, FourBit, Fp8, Mxfp4)}


def lookup(grid, ids, matrix, out, rows, stride, width, block):
    is_held = (ids >= 0) & (ids < rows)
    out.copy_(matrix[ids * is_held, :width].masked_fill(~is_held[:, None], 0))


def _standardized(x, epsilon, centered):
    return (F.layer_norm if centered else F.rms_norm)(x.float(), x.shape[-1:], eps=epsilon)


def add_norm(grid, x, residual, weight, bias, out, epsilon, centered, width, block):
    normed = _standardized(residual.add_(x), epsilon, centered) * weight
    out.copy_(normed if bias is None else normed + bias)


def norm_heads(grid, x, weight, stride, epsilon, centered, *sizes):
    heads = x[:, : weight.numel()].unflatten(1, weight.shape)
    heads.copy_(_standardized(heads, epsilon, centered) * weight)


def gate(grid, gate_up, out, activation, has_up, width, block):
    gate, *up = gate_up.float().split(width, 1)
    out.copy_(activated(gate, activation, *up))


def route(grid, logits, choice_bias, scales, chosen, weights, scoring, normalizes, *sizes):
    first, end, groups, chosen_groups, size, count = sizes[:6]
    spec = MoeSpec(0, "silu", groups * size, count, normalizes, scoring, groups, chosen_groups)
    weights[:], experts = choose_experts(logits, spec, choice_bias, scales)
    chosen[:] = torch.where((experts >= first) & (experts < end), experts - first, -1)


def sort_rows(grid, chosen, row_count, starts, members, block):
    members[:] = chosen.flatten().argsort(stable=True)
    starts[:] = (chosen.flatten() + 1).bincount(minlength=grid[0]).cumsum(0)


def sum_experts(grid, results, chosen, weights, out, *shape):
    mine = results.float().unflatten(0, chosen.shape).masked_fill(chosen[..., None] < 0, 0)
    out.copy_((weights[:, None] @ mine)[:, 0])


def _matrix(number, weights, scales, zeros, FORMAT, SLOTS, PER_WORD, SHARING, **_):
    if scales is None:
        return weights[number, :, :SLOTS].float()
    codes = from_words(weights[number], PER_WORD // 2)[:, : 2 * SLOTS // PER_WORD]
    codes = codes.contiguous().view(torch.int8) if FORMAT == "EightBit" else codes
    by_line = scales[number][torch.arange(len(codes)) // SHARING]
    return _FORMATS[FORMAT](codes, by_line, None if zeros is None else zeros[number]).widened()


def _store_products(out, rows, x, number, matrix, bias, ACTIVATION, HAS_UP, USES, **_):
    values = x[rows // USES, : matrix.shape[1]].float()
    sums = values @ matrix.T + (0 if bias is None else bias[number])
    first, *up = sums.chunk(1 + HAS_UP, 1)
    out[rows] = (activated(first, ACTIVATION, *up) if ACTIVATION else sums).to(out.dtype)


def multiply_row(grid, x, chosen, out, bias, *weights, **constants):
    assert grid[0] * constants["LINES"] >= weights[0].shape[1] and grid[1] == len(out)
    numbers = torch.zeros(len(out), dtype=torch.int32) if chosen is None else chosen.flatten()
    out.fill_(torch.nan)
    for number in set(numbers.tolist()) - {-1}:
        rows, matrix = (numbers == number).nonzero()[:, 0], _matrix(number, *weights, **constants)
        _store_products(out, rows, x, number, matrix, bias, **constants)


def multiply(grid, x, count, starts, members, order, partials, arrivals, out, *rest, **constants):
    (bias, *weights), height = rest, constants["ROWS"]
    if starts is None:
        runs, tiles = [torch.arange(count)], grid[0] * grid[1]
        if grid[2] > 1:
            assert len(partials) >= tiles * grid[2] * height * constants["LINES"]
            assert len(arrivals) >= tiles
    else:
        runs = [members[begin:end].long() for begin, end in itertools.pairwise(starts.tolist())]
    assert sum(math.ceil(len(rows) / height) for rows in runs) <= grid[starts is not None]
    out.fill_(torch.nan)
    for number, rows in enumerate(runs):
        if len(rows):
            matrix = _matrix(number, *weights, **constants).to(x.dtype).float()
            values = x if order is None else x[:, order[number]]
            _store_products(out, rows, values, number, matrix, bias, **constants)


def widen(grid, out, *weights, **constants):
    out.copy_(_matrix(0, *weights, **constants))


def _adapted_rows(grid, tiles):
    """Each slot's index, with its rows in one tile."""
    assert len(tiles) >= grid[0]
    return [(one[0] - 1, one[1:][one[1:] >= 0].long()) for one in tiles[: grid[0]] if one[0] > 0]


def tile_rows(grid, chosen, slots, row_count, tiles, each, block):
    owners, tile = (slots[: len(chosen), None] - 1) * grid[0] + chosen + 1, 0
    owners = owners.where((chosen >= 0) & (slots[: len(chosen), None] > 0), 0).flatten()
    for owner in {*owners.tolist()} - {0}:
        for rows in (owners == owner).nonzero()[:, 0].split(tiles.shape[1] - 1):
            tile += 1
            tiles[tile, 0], tiles[tile, 1 : 1 + len(rows)] = owner, rows


def shrink(grid, x, a, ranks, tiles, shrunk, stride, inputs, *sizes):
    assert shrunk.shape[1] == grid[2]
    shrunk.fill_(torch.nan)
    for index, rows in _adapted_rows(grid, tiles):
        sums = x[rows // sizes[3], :inputs].float() @ a[index].flatten(0, 1).float().T
        shrunk[rows] = sums[:, None] / grid[2]


def expand(grid, shrunk, b, ranks, scales, tiles, y, parts, stride, shrinkage, *sizes):
    widths, columns, rank = sizes[:3]
    for index, rows in _adapted_rows(grid, tiles):
        values = (shrunk[rows].sum(1) * shrinkage).to(b.dtype).float().split(rank, 1)
        for module, factors in enumerate(b[index].float().split(widths)):
            if ranks[index, module]:
                outputs = slice(columns[module], columns[module] + len(factors))
                added = values[module] @ factors.T * scales[index, module]
                y[rows, outputs] = (y[rows, outputs] + added).to(y.dtype)


def convolve(grid, qkv, taps, bias, histories, spans, runs, out, CHANNELS, TAPS, **_):
    for first_row, length, has_state, slot, first_run, end_run in spans[: grid[0]].tolist():
        if not length:
            continue
        rows = slice(first_row, first_row + length)
        inputs = torch.cat([histories[slot].where(torch.tensor(has_state > 0), 0), qkv[rows]])
        out[rows] = F.silu(F.conv1d(inputs.T, taps.view(-1, 1, TAPS), bias, groups=CHANNELS)).T
        for end, target, _ in runs[first_run:end_run].tolist():
            histories[target] = inputs[end : end + TAPS - 1]


def scan(grid, qkv, rates, log_decays, step_biases, skips, states, spans, runs, out, **constants):
    heads, groups, size = (constants[name] for name in ("HEADS", "GROUPS", "KEY_SIZE"))
    both = qkv[:, : 2 * groups * size].view(len(qkv), -1, size, 1)
    q, k = both.repeat_interleave(heads // groups, 1).chunk(2, 1)
    v = qkv[:, 2 * groups * size :].view(len(qkv), heads, -1, 1)
    strengths = steps = F.softplus(rates[:, :heads] + step_biases)[..., None, None]
    decays = (-log_decays.exp()[:, None, None] * steps).exp()
    if is_delta := constants["IS_DELTA"]:
        q, k = (x * (x.square().sum(2, True) + constants["EPSILON"]).rsqrt() for x in (q, k))
        q, strengths = q / size**0.5, rates[:, heads:, None, None].float().sigmoid()
    for first_row, _, has_state, slot, first_run, end_run in spans[: grid[0]].tolist():
        state = states[slot].view(heads, -1, size).where(torch.tensor(has_state > 0), 0)
        for end, target, begin in runs[first_run:end_run].tolist():
            for row in range(first_row + begin, first_row + end):
                state *= decays[row]
                state += (
                    strengths[row] * (v[row] - state @ k[row] if is_delta else v[row]) * k[row].mT
                )
                skipped = 0 if skips is None else skips[:, None, None] * v[row]
                out[row] = (state @ q[row] + skipped).flatten()
            states[target] = state.flatten(0, 1)


scan_chunks = scan


def adjust_logits(grid, logits, history, biases, allowed, sampler_rows, settings, *rest):
    sampler_rows, tokens = sampler_rows[: len(logits)], torch.arange(logits.shape[1])
    repetition, presence, frequency, is_biased = settings[: len(logits), 4:].T[..., None]
    x, seen = logits + torch.where(is_biased != 0, biases[sampler_rows], 0), history[sampler_rows]
    x = torch.where(seen > 0, torch.where(x > 0, x / repetition, x * repetition), x)
    x -= torch.where(seen > 1, (seen >> 1) * frequency + presence, 0)
    is_allowed = allowed[sampler_rows][:, tokens >> 3] >> (tokens & 7) & 1 != 0
    logits[:] = torch.where(is_allowed & (x > -_LIMIT), x.clamp(max=_LIMIT), -_LIMIT)
    whole = F.pad(logits, (0, -logits.shape[1] % _SEGMENT), value=-_LIMIT)
    rest[0][: len(logits)] = whole.unflatten(1, (-1, _SEGMENT)).amax(2)


def find_floors(grid, x, settings, maxima, masses, listed, floors, *shape):
    floors[: len(x)] = maxima[: len(x)].amax(1).where(settings[: len(x), 0] == 0, -_LIMIT)
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings[: len(x), :4].tolist()):
        if temperature > 0 and (top_k > 0 or top_p < 1 or min_p > 0):
            kept = x[row].sort(descending=True).values
            kept = kept[kept >= kept[int(top_k) - 1]] if 0 < top_k < len(kept) else kept
            weights = ((kept - kept[0]) / max(temperature, 1 / _LIMIT)).exp()
            is_kept = weights >= min_p
            if top_p < 1:
                is_kept &= weights.cumsum(0) - weights < top_p * weights.sum()
            floors[row] = kept[is_kept][-1]


def sample_parts(grid, logits, settings, keys, maxima, floors, scores, winners, *shape):
    (rows, parts), vocabulary, block = grid, shape[0], shape[2] * _SEGMENT
    x = logits.masked_fill(logits < floors[:rows, None], -torch.inf)
    for row, temperature in enumerate(settings[:rows, 0].tolist()):
        if temperature > 0:
            length = -_uniform(keys[row].item(), vocabulary, x.device).log()
            x[row] -= temperature * length.float().log()
    x = F.pad(x, (0, parts * block - vocabulary), value=-torch.inf)
    scores[:rows], offsets = x.view(rows, parts, block).max(-1)
    winners[:rows] = offsets + block * torch.arange(parts)


def pick_best(grid, scores, winners, tokens, *shape):
    tokens.copy_(winners.gather(1, scores[: len(tokens)].argmax(1, keepdim=True))[:, 0])


def remember(grid, tokens, sampler_rows, last_tokens, history, vocabulary):
    last_tokens[sampler_rows[: len(tokens)]] = tokens
    history[sampler_rows[: len(tokens)], tokens] += 2
