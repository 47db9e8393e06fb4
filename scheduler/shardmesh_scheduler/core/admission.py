"""Which waiting requests start in a step, and which running one gives way."""

from collections import Counter
from collections.abc import Collection, Iterator

from shardmesh_models.specs.vision import MAX_IMAGES
from shardmesh_scheduler.core.cache_manager import CacheManager
from shardmesh_scheduler.core.plan import Limits, Plan
from shardmesh_scheduler.core.queue import Queue
from shardmesh_scheduler.core.sequence import Sequence

STEP_IMAGE_BYTES = 64 * 2**20  # they travel in the step's message
# A plan takes time for each token of the prompts that it looks up. The rest wait for the next one.
_LOOKED_UP_TOKENS = 2**18
_MAX_PASSED = 64  # waiting requests that a short one may overtake in one plan

Running = Collection[Sequence]


def admissible(
    waiting: Queue,
    running: Running,
    cache: CacheManager,
    limits: Limits,
    plan: Plan,
    prefilling: Running,
) -> Iterator[tuple[Sequence, int]]:
    """Each with its cached tokens. The caller starts it, and thereby adds it to `running`.

    Beside prompts that are `prefilling`, only those start that overtake them.
    """
    held, passed, looked_up = _by_client(running), set[Sequence](), 0
    # Prompts take their blocks chunk by chunk, but none starts unless all of them fit. Each running
    # sequence also keeps room to grow, or the new one would soon be preempted.
    growth = len(limits.kv_layout.tables)
    room = limits.step_tokens  # for prompts that cannot be chunked
    reserved = sum(cache.blocks_to_finish(one) for one in running if one.unplanned > 1)
    for _ in range(_MAX_PASSED if prefilling else limits.sequences):
        if len(running) >= limits.sequences or looked_up > _LOOKED_UP_TOKENS:
            return
        if cache.states and not cache.states.pool.available:
            return
        if not (sequence := waiting.next_of(held, passed)):
            return
        if not limits.chunks_prompts and (room := room - len(sequence.tokens)) < 0:
            return
        if cache.is_awaiting(sequence):
            passed.add(sequence)
            continue
        if (free := cache.pool.available - reserved) <= sequence.too_few_blocks:
            return
        hashed, cached = sequence.hashed_tokens, cache.cached_prefix(sequence)
        found = len(sequence.tokens) if cached is None else cached
        looked_up += max(found, sequence.hashed_tokens - hashed)
        if cached is None or not _overtakes(sequence, cached, prefilling, is_next=not passed):
            passed.add(sequence)
            continue
        if cache.blocks_to_start(sequence, cached) + growth * len(running) > free:
            sequence.too_few_blocks = free
            return
        if sequence.images and not _has_room_for_images(sequence, running, plan):
            return
        waiting.start(sequence)
        held[sequence.client] += 1
        yield sequence, cached
        reserved += cache.blocks_to_finish(sequence)


def victim(running: Running) -> Sequence:
    """Of the client with the most running requests, the youngest of the least urgent."""
    held = _by_client(running)
    return max(running, key=lambda one: (held[one.client], one.turn))


def _by_client(running: Running) -> Counter[int]:
    return Counter(sequence.client for sequence in running)


def _overtakes(sequence: Sequence, cached: int, prefilling: Running, *, is_next: bool) -> bool:
    """Urgency counts only at the head of the queue, or the head could be kept waiting for ever."""
    missing = len(sequence.tokens) - cached
    is_urgent = is_next and all(sequence.priority < one.priority for one in prefilling)
    return is_urgent or all(2 * missing <= one.unplanned for one in prefilling)


def _has_room_for_images(sequence: Sequence, running: Running, plan: Plan) -> bool:
    sent = sum(image.size for one in plan.admitted for image in one.images)
    held = {image.digest for one in (*running, sequence) for image in one.images if image.is_held}
    return sent < STEP_IMAGE_BYTES and len(held) <= MAX_IMAGES
