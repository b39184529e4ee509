"""The policy, which sees only the present, against the best plan that knows every arrival."""

import math
import random

import pytest

from moorage.policies.history import batching
from moorage.policies.history.batching import Load, Model, choose, should_grow

SIZE = 1 << 20


def best_s(arrivals, model):
    """Each run of snapshots goes raw or is packed as one. Packer and link keep to the order
    in which their work is ready, which is best for one machine."""

    def plans(first, packer_at):
        if first == len(arrivals):
            yield []
            return
        for rest in plans(first + 1, packer_at):
            yield [(arrivals[first], SIZE), *rest]
        for end in range(first + 1, len(arrivals) + 1):
            size = SIZE * (end - first)
            done = max(packer_at, arrivals[end - 1]) + model.call_s + size * model.pack_s_per_byte
            for rest in plans(end, done):
                yield [(done, size * model.ratio), *rest]

    return min(link_end_s(plan, model) for plan in plans(0, 0))


def link_end_s(sends, model):
    now = 0
    for ready_at, size in sorted(sends):
        now = max(now, ready_at) + size * model.link_s_per_byte
    return now


def policy_s(arrivals, model, decide, least_s=None):
    """Decides at each arrival, and whenever the packer or the link has finished something.

    With `least_s`, snapshots are small, and gather in a batch until the job flushes.
    """
    left, events, waiting = list(arrivals), set(arrivals), []
    link_at, packed_at, packing, batch, opened_at = 0, None, 0, 0, 0
    link, gap_s = model.link_s_per_byte, arrivals[1] - arrivals[0]

    def pack_s(size):
        return model.call_s + size * model.pack_s_per_byte

    while events:
        events.remove(now := min(events))
        if left and left[0] <= now:
            opened_at, batch, _ = opened_at if batch else now, batch + SIZE, left.pop(0)
        if packed_at is not None and packed_at <= now:
            link_at, packed_at, packing = max(link_at, now) + packing * link, None, 0
            events.add(link_at)
        backlog_s = max(0, link_at - now) + (packing + sum(waiting)) * link
        if batch and not (least_s and left and should_grow(now - opened_at, least_s, backlog_s, 1)):
            waiting, batch = [*waiting, batch], 0
        while waiting:
            size, backlog_s = waiting[0], max(0, link_at - now) + packing * link
            unsent = sum(waiting), sum(map(pack_s, waiting)), sum(waiting) * model.ratio
            packer_s, pace_s = packed_at - now if packed_at else 0, gap_s * size / SIZE * bool(left)
            choice = decide(Load(size, *unsent, backlog_s, packer_s, pace_s, 1), model)
            if choice == "wait" or (choice == "compress" and packed_at):
                break
            del waiting[0]
            if choice == "raw":
                events.add(link_at := max(link_at, now) + size * link)
            else:
                events.add(packed_at := now + pack_s(size))
                packing = size * model.ratio
    assert not waiting
    return link_at


def cases(count):
    draw = random.Random(0)
    for _ in range(count):
        pack_s, link_s = (10 ** draw.uniform(-1, 1) for _ in range(2))
        model = Model(draw.uniform(0, 0.05) * pack_s, pack_s / SIZE, draw.random(), link_s / SIZE)
        gap_s = link_s * 10 ** draw.uniform(-2, 0.3)
        yield [n * gap_s for n in range(7)], model


def test_it_is_near_the_optimum_where_each_fixed_choice_is_far_from_it():
    ratios = {"policy": [], "raw": [], "compress": []}
    for arrivals, model in cases(120):
        best = best_s(arrivals, model)
        for name, found in ratios.items():
            decide = choose if name == "policy" else lambda load, model, name=name: name
            found.append(policy_s(arrivals, model, decide) / best)
    assert min(ratios["policy"]) >= 1 - 1e-9
    assert max(ratios["policy"]) <= 1.25
    assert math.fsum(ratios["policy"]) / 120 <= 1.03
    assert min(max(ratios["raw"]), max(ratios["compress"])) > 3


def test_where_each_call_is_dear_batches_come_near_the_optimum_and_single_ones_do_not():
    draw, batched, single = random.Random(1), [], []
    for _ in range(60):
        call_s, link_s = draw.uniform(2, 6), draw.uniform(1.5, 4)
        model = Model(call_s, 0.1 / SIZE, draw.uniform(0.05, 0.3), link_s / SIZE)
        arrivals = [n * 0.1 for n in range(7)]
        best = best_s(arrivals, model)
        batched.append(policy_s(arrivals, model, choose, least_s=1) / best)
        single.append(policy_s(arrivals, model, choose) / best)
    assert 1 - 1e-9 <= min(batched) <= max(batched) <= 1.4
    assert math.fsum(batched) < 0.8 * math.fsum(single)


@pytest.mark.parametrize(
    ("changes", "ratio", "choice"),
    [
        ({}, 0.3, "compress"),
        ({}, 0.99, "raw"),
        ({"backlog_s": 0, "pace_s": 1}, 0.3, "raw"),
        ({"packer_s": 0.001}, 0.3, "wait"),
        ({"packer_s": 0.001, "has_other_room": True}, 0.3, "wait"),
        ({"packer_s": 0.001, "has_other_room": True, "free_share": 0.1}, 0.3, "raw"),
    ],
)
def test_the_choice_follows_the_data_the_backlog_and_the_free_cache(changes, ratio, choice):
    load = Load(SIZE, SIZE, 0.002, SIZE * ratio, backlog_s=1, packer_s=0, pace_s=0, free_share=0.5)
    assert choose(load._replace(**changes), Model(1e-4, 2e-9, ratio, 1e-8)) == choice


def test_a_batch_grows_for_a_moment_and_then_while_the_link_has_other_work():
    assert should_grow(0.01, 0.02, backlog_s=0, free_share=1)
    assert not should_grow(0.03, 0.02, backlog_s=batching.LATE_S, free_share=1)
    assert should_grow(9, 0.02, backlog_s=1, free_share=1)
    assert not should_grow(9, 0.02, backlog_s=1, free_share=0)
