"""Requests through the planner, in tests/support/simulation.py."""

import random
from collections import Counter

import pytest

from shardmesh_models.kv_layout import KvLayout
from shardmesh_scheduler.core.plan import Limits
from shardmesh_scheduler.core.planner import Planner
from shardmesh_scheduler.core.sequence import PromptImage, Sequence
from tests.support.simulation import Simulation, expected_tokens, random_request


def random_images(chance, prompt):
    """Equal tokens often have other images, and a few requests fill the limits on them."""
    count, size = chance.choice([(1, 1), (1, 2**26), (9, 1)])
    digests = chance.sample(range(2 if count == 1 else 40), count)
    first = chance.choice([0, min(17, len(prompt) - 1)])
    return [PromptImage(bytes([digest]), size, first, is_held=count > 1) for digest in digests]


def random_sequence(chance, id, request):
    options = [{}, {}, {"priority": -1}, {"priority": 3}, {"salt": "x"}, {"scores_prompt": True}]
    options += [{"client": 1}, {"client": 2, "priority": 1}]
    images = random_images(chance, request[0]) if chance.random() < 0.4 else ()
    sequence = Sequence(id, *request, images=images, **chance.choice(options))
    if chance.random() < 0.1:  # it was running when a rank crashed
        sequence.resume(generated=0, tokens_alone=chance.randint(1, 9))
    return sequence


def simulate(seed):
    """Arrivals, plans, results and cancellations, in a random order."""
    chance = random.Random(seed)
    windows = chance.choice([[0], [0], [0], [0, 1], [0, 17, 17], [32], [0, 9, 40]])
    layout = KvLayout.of_windows(windows, 96)
    limits = Limits(
        kv_blocks=layout.blocks_needed(96) + chance.choice([0, 1, 3, 20]),
        sequences=chance.randint(1, 8),
        step_tokens=chance.choice([1, 5, 16, 70]),
        prefix_caching=chance.random() < 0.8,
        kv_layout=layout,
        state_slots=chance.choice([0, 1, 2, 5, 30]) * (windows == [0]),
        **chance.choice([{}, {"stages": 3}, {"passes": 8}, {"passes": 2, "draft_tokens": 7}]),
    )
    simulation, requests, cancelled = Simulation(limits), {}, set()
    planner = simulation.planner
    for event in chance.choices(["arrive", "plan", "apply", "cancel"], [6, 50, 50, 1], k=500):
        if event == "arrive":
            request = random_request(chance)
            planner.add(sequence := random_sequence(chance, len(requests), request))
            requests[sequence] = request
        elif event != "cancel":
            getattr(simulation, event)()
        elif alive := [
            *planner.running.values(),
            *planner.quarantine.waiting.values(),
            *planner.waiting,
        ]:
            planner.end(victim := chance.choice(alive[:8]))
            cancelled.add(victim)
    simulation.finish()

    for sequence, request in requests.items():
        kept = len(sequence.tokens) if sequence in cancelled else None
        assert list(sequence.tokens) == expected_tokens(*request)[:kept], seed
    assert not (planner.running or planner.waiting or planner.quarantine.waiting), seed
    assert not (planner.cache.pool.used or simulation.on_rank), seed
    assert not (planner.cache.states and planner.cache.states.pool.used), seed
    hits = [one for one in requests if one.cached_tokens]
    return simulation.seen + Counter(
        preempted=planner.preemptions,
        cancelled=len(cancelled),
        from_cache=len(hits),
        images_from_cache=sum(bool(one.images) for one in hits),
        past_a_window=sum(layout.tables[-1].first_block(one.cached_tokens) > 0 for one in hits),
    )


def test_every_request_gets_its_own_answer_and_nothing_leaks():
    seen = sum(map(simulate, range(200)), Counter())
    assert len(seen) == 9 and min(seen.values()) > 30, seen


def started(limits, *requests):
    simulation = Simulation(limits)
    sequences = [Sequence(id, *request) for id, request in enumerate(requests)]
    for sequence in sequences:
        simulation.planner.add(sequence)
    return simulation, sequences


def test_a_long_prompt_is_chunked_beside_decoding_and_steps_overlap():
    simulation, _ = started(Limits(100, 8, 32), ([1] * 4, 50), ([2] * 100, 1))
    steps = []
    for _ in range(5):
        steps.append([chunk.length for chunk in simulation.plan().chunks])
        if len(simulation.in_flight) == 2:
            simulation.apply()
    assert steps == [[4, 28], [1, 31], [1, 31], [1, 10], [1]]


def test_a_prefix_that_arrives_eight_times_at_once_is_computed_once():
    requests = [([1] * 64 + [own] * 5, 1) for own in range(2, 10)]
    simulation, _ = started(Limits(100, 8, 512), *requests)
    simulation.finish()
    assert simulation.computed_tokens == 64 + 8 * 5


def test_the_youngest_is_preempted_and_computed_again():
    requests = ([1] * 10, 50), ([2] * 10, 50)
    simulation, (older, younger) = started(Limits(5, 8, 64, prefix_caching=False), *requests)
    while not simulation.planner.preemptions:
        simulation.plan()
        simulation.apply()
    assert (list(simulation.planner.running), younger.blocks) == ([older.id], [])
    simulation.finish()
    assert list(younger.tokens) == expected_tokens(*requests[1], ())


def test_a_low_priority_number_starts_first_and_is_preempted_last():
    simulation = Simulation(Limits(5, 2, 64, prefix_caching=False))
    planner = simulation.planner
    planner.add(first := Sequence(0, [1] * 10, 50))
    simulation.plan()
    planner.add(Sequence(1, [1] * 10, 50))
    planner.add(urgent := Sequence(2, [2] * 10, 50, priority=-1))
    assert simulation.plan().admitted == [urgent]
    while not planner.preemptions:
        simulation.apply()
        simulation.plan()
    assert (list(planner.running), next(iter(planner.waiting))) == ([urgent.id], first)


def order_of_starts(sequences, running):
    simulation, order = Simulation(Limits(100, running, 64)), []
    for sequence in sequences:
        simulation.planner.add(sequence)
    while len(order) < len(sequences):
        plan = simulation.plan()
        order += [one.id for one in plan.admitted] if plan else []
        simulation.apply()
    return order


def test_urgent_requests_overtake_an_older_one_only_so_often():
    sequences = [Sequence(id, [1], 1, priority=-id) for id in range(20)]
    assert order_of_starts(sequences, running=1)[:9] == [19, 18, 17, 16, 15, 14, 13, 0, 12]


def test_clients_get_equal_shares_whatever_their_priorities_and_numbers():
    flood = [Sequence(id, [1], 5, priority=-9) for id in range(10)]
    modest = [Sequence(id, [1], 5, client=1) for id in (10, 11)]
    assert order_of_starts(flood + modest, running=4)[:4] == [0, 10, 1, 11]


def test_a_pipeline_decodes_in_as_many_even_steps_as_it_has_stages():
    for stages in (2, 4):
        simulation = Simulation(Limits(500, 16, step_tokens=100, stages=stages))
        for id in range(16):
            simulation.planner.add(Sequence(id, [id] * (20 + id), 200))
        for _ in range(100):
            simulation.apply()
            while simulation.plan():
                pass
        assert [len(plan.chunks) for plan, *_ in simulation.in_flight] == [16 // stages] * stages


def lengths_by_id(simulation):
    """Those of the next step, which is then confirmed."""
    plan = simulation.plan()
    simulation.apply()
    return {chunk.sequence.id: chunk.length for chunk in plan.chunks}


def test_short_and_urgent_prompts_share_a_step_with_a_long_one_and_its_equals_wait():
    simulation, _ = started(Limits(1000, 8, 100), ([1] * 1000, 1), ([2] * 1000, 1))
    assert lengths_by_id(simulation) == lengths_by_id(simulation) == {0: 100}
    simulation.planner.add(Sequence(2, [3] * 300, 1))
    assert lengths_by_id(simulation) == {0: 50, 2: 50}
    simulation.planner.add(Sequence(3, [4] * 10, 1, priority=9))
    assert lengths_by_id(simulation) == {0: 50, 2: 40, 3: 10}
    simulation.planner.add(Sequence(4, [5] * 2000, 1, priority=-1))
    assert lengths_by_id(simulation) == {0: 50, 4: 50}


def test_on_cpu_no_step_is_queued_behind_a_full_one():
    simulation, _ = started(Limits(100, 8, 32, queues_behind_full_step=False), ([1] * 40, 9))
    assert simulation.plan() and not simulation.plan()
    simulation.apply()
    assert simulation.plan() and simulation.plan()


def test_the_answers_of_one_prompt_hash_it_once_and_their_own_tokens_apart():
    first, second, salted = (Sequence(0, range(40), 50, salt=salt) for salt in ("", "", "x"))
    for sequence in (second, salted):
        sequence.share_hashes(first)
    assert second.block_hash(1) is first.block_hash(1) != salted.block_hash(1)
    first.tokens.extend([1] * 8)
    second.tokens.extend([2] * 8)
    assert first.block_hash(2) == Sequence(0, first.tokens, 1).block_hash(2) != second.block_hash(2)


def test_a_prompt_takes_its_blocks_chunk_by_chunk_and_keeps_a_later_one_from_taking_them():
    simulation, (first, second) = started(Limits(12, 8, 32), ([1] * 160, 1), ([2] * 48, 1))
    used = []
    while not first.ended:
        assert simulation.plan().admitted in ([], [first])
        used.append(simulation.planner.cache.pool.used)
        simulation.apply()
    assert used == [2, 4, 6, 8, 10]
    simulation.finish()
    assert second.ended and not simulation.planner.preemptions


def test_a_prefix_hit_needs_only_the_last_blocks_of_a_window():
    layout = KvLayout.of_windows([0, 32], 400)
    simulation, _ = started(
        Limits(layout.blocks_needed(400), 8, 16, kv_layout=layout), ([1] * 330, 1)
    )
    simulation.finish()
    for id, (shared, found) in enumerate([(325, 320), (100, 0)], 1):  # early ones were evicted
        simulation.planner.add(later := Sequence(id, [1] * shared + [2], 1))
        simulation.finish()
        assert later.cached_tokens == found


@pytest.mark.parametrize("windows", [[0], [4096], [0, 1024]], ids=str)
def test_one_plan_hashes_only_so_much_of_the_prompts_that_wait(windows):
    limits = Limits(10**6, 64, 32, kv_layout=KvLayout.of_windows(windows, 2**17))
    planner, waiting = Planner(limits), [Sequence(id, [id] * 2**16, 1) for id in range(20)]
    for sequence in waiting:
        planner.add(sequence)
    assert planner.plan().admitted == waiting[:1] and not planner.plan().admitted
    assert sum(one.hashed_tokens for one in waiting[1:]) <= 2**18 + 2**16


def test_sequences_with_one_adapter_decode_side_by_side():
    planner = Planner(Limits(kv_blocks=64, sequences=8, step_tokens=64, adapter_slots=2))
    for id, adapter in enumerate(["a", "b", "", "a", "b", ""]):
        planner.add(Sequence(id, [id, 1], 5, adapter=adapter))
    planner.apply(planner.plan(), [7] * 6)
    assert [chunk.sequence.id for chunk in planner.plan().chunks] == [2, 5, 0, 3, 1, 4]
