"""The scheduler and the block pool, with no model: a KV slot holds the prefix that computed it."""

import random
from collections import Counter

import pytest

from typedraft.decoding.prompt import Namespace
from typedraft.engine.core.block_pool import BlockPool, BlockTable
from typedraft.engine.core.scheduler import Scheduled, Scheduler


def sequence(tokens, arrival=0, priority=0, salt=None):
    return Scheduled(list(tokens), (priority, arrival), BlockTable(Namespace(salt)))


def run(scheduler):
    step = scheduler.schedule()
    for item, count in step:
        scheduler.advance(item, item.table.computed + count)
        if not item.pending:
            item.tokens.append(0)
    return step


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_neither_leaks_nor_starves_nor_corrupts(seed):
    chance = random.Random(seed)
    size, total = chance.choice([1, 4, 16]), chance.randint(3, 30)
    pool = BlockPool(total, size, caching=seed % 5 > 0, idle_limit=chance.choice([None, 0, 4]))
    budget, max_seqs, room = chance.choice([1, 3, 16, 100]), chance.randint(1, 8), size * total
    scheduler = Scheduler(pool, max_seqs, budget)
    stems = [[chance.randrange(3) for _ in range(room)] for _ in range(2)]
    slots, goals, arrivals = {}, {}, 0

    def slot(item, position):
        return item.table.blocks[position // size], position % size

    def content(item, tokens, position):
        return hash((item.table.namespace, *tokens[: position + 1]))

    while arrivals < 25 or goals:
        while arrivals < 25 and (not goals or chance.random() < 0.3):
            prompt = chance.choice(stems)[: chance.randint(1, room - 1)]
            item = sequence(prompt, arrivals, chance.randrange(2), chance.choice([None, None, "a"]))
            goals[item] = min(room, len(prompt) + chance.randint(1, 30))
            scheduler.add(item)
            arrivals += 1
        if chance.random() < 0.02:
            scheduler.remove(victim := chance.choice(list(goals)))
            del goals[victim]
            continue

        foremost = min(scheduler.running, key=lambda item: item.rank, default=None)
        step = scheduler.schedule()
        # Something always moves, and what runs first is never preempted: so all finish in the end.
        assert step and (foremost is None or min(item.rank for item, _ in step) <= foremost.rank)
        assert sum(count for _, count in step) <= budget and len(step) <= max_seqs
        assert all(count > 0 for _, count in step) and dict(step).keys() == set(scheduler.running)
        spans, before = [], dict(slots)
        for item, count in step:
            if (source := item.table.copy_from) is not None:
                block = item.table.blocks[item.table.computed // size]
                slots |= {(block, at): before[source, at] for at in range(size)}
            draft = [chance.randrange(3) for _ in range(chance.randrange(4))]
            length = len(item.tokens) + len(draft)
            if count < item.pending or length >= goals[item] or not pool.grow(item.table, length):
                draft = []
            tokens, end = item.tokens + draft, item.table.computed + count + len(draft)
            for position in range(item.table.computed, end):
                slots[slot(item, position)] = content(item, tokens, position)
            spans.append((item, tokens, end, draft))
        for item, tokens, end, _ in spans:
            assert all(slots[slot(item, p)] == content(item, tokens, p) for p in range(end))
        for item, tokens, end, draft in spans:
            kept = chance.randint(0, len(draft))
            if end == len(tokens):
                item.tokens += [*draft[:kept], *[chance.randrange(3)] * chance.randint(1, 3)]
            scheduler.advance(item, end - len(draft) + kept)
            if len(item.tokens) >= goals[item]:
                scheduler.remove(item)
                del goals[item]
        held = Counter(block for item in goals for block in item.table.blocks)
        assert pool.free == total - len(held)
        assert all(pool._holders[block] == count for block, count in held.items())
    assert pool.free == total and not scheduler.running and not scheduler.waiting


def test_a_common_prefix_is_computed_once():
    scheduler = Scheduler(BlockPool(99, 4), 8, 100)
    for arrival in range(3):
        scheduler.add(sequence([*range(12), 50 + arrival], arrival))
    assert [count for _, count in run(scheduler)] == [13, 1, 1]


def test_a_hit_ends_at_the_first_token_that_differs():
    scheduler = Scheduler(BlockPool(99, 4), 8, 100)
    for ending, salt, computed in [(50, None, 9), (51, None, 3), (52, "a", 9), (53, None, 3)]:
        scheduler.add(item := sequence([*range(6), ending, 7, 8], salt=salt))
        assert run(scheduler) == [(item, computed)]
        scheduler.remove(item)
    assert scheduler.pool.free == 99


def test_priority_goes_first_and_is_preempted_last():
    scheduler = Scheduler(BlockPool(4, 4, caching=False), 8, 100)
    early, urgent = sequence(range(8), 0), sequence(range(8), 1, priority=-1)
    scheduler.add(early)
    scheduler.add(urgent)
    assert [item for item, _ in run(scheduler)] == [urgent, early]
    assert run(scheduler) == [(urgent, 1)]
    assert scheduler.waiting == [early] and len(early.tokens) == 9 and scheduler.preemptions == 1


@pytest.mark.parametrize(("blocks", "max_seqs"), [(99, 2), (6, 8)])
def test_an_urgent_request_takes_the_place_of_the_least_urgent(blocks, max_seqs):
    scheduler = Scheduler(BlockPool(blocks, 4, caching=False), max_seqs, 100)
    first, second, equal = (sequence(range(9), arrival, priority=5) for arrival in range(3))
    for item in (first, second, equal):
        scheduler.add(item)
    assert [item for item, _ in run(scheduler) + run(scheduler)] == [first, second] * 2
    scheduler.add(urgent := sequence(range(9), 3, priority=4))
    assert run(scheduler) == [(urgent, 9), (first, 1)]
    assert scheduler.waiting == [second, equal] and scheduler.preemptions == 1


def test_a_long_prompt_stalls_no_running_stream():
    scheduler = Scheduler(BlockPool(99, 4), 8, 10)
    scheduler.add(stream := sequence([7], 0))
    run(scheduler)
    scheduler.add(sequence(range(100), 1, priority=-1))
    assert all((stream, 1) in run(scheduler) for _ in range(12))


def test_old_prefixes_make_way_before_new_memory_is_touched():
    pool = BlockPool(1000, 4, idle_limit=10)
    for request in range(50):
        table, tokens = BlockTable(), [request] * 9
        pool.admit(table, tokens)
        pool.publish(table, tokens, 9)
        pool.shrink(table, 0)
    assert pool.touched <= 14
    assert pool.admit(table := BlockTable(), [49] * 9) and table.computed == 8
