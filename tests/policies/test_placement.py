"""Plans are applied to a model of a node, round after round."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies.allocation import allocation, weights_for
from moorage.policies.claims import Occupant
from moorage.policies.heat import Bounds, Heat, bounds
from moorage.policies.placement import plan
from moorage.policies.tiers import Memory, Tiers

BLOCK = 2 << 20
CLASSES = ("latency", "short", "bandwidth", "capacity")


def three_tiers(*blocks, speeds=(100, 40, 10)):
    memories = {
        node: Memory(node, count * BLOCK, frozenset([0] * (node == 0)), 100 << node, speeds[node])
        for node, count in enumerate(blocks)
    }
    return Tiers(memories, ((0,), (1,), (2,)))


def occupant(user, kind, nodes, rates=None, allowed=(0, 1, 2), stuck=()):
    count = len(nodes)
    heat = Bounds.even(count, is_hot=True)
    if rates is not None:
        rates = np.array(rates, np.float32)
        heat = Bounds(rates * 0.9, rates * 1.1 + 0.01, max(0.1, float(rates.mean()) / 2))
    ladder = tuple((node,) * (node in allowed) for node in range(3))
    blocks = np.arange(count)
    pieces = (blocks, np.array(nodes, np.intp), np.full(count, BLOCK), ~np.isin(blocks, stuck))
    return Occupant(user, kind, ladder, frozenset(allowed), False, *pieces, heat)


def room_of(occupants, tiers):
    held = Counter(node for each in occupants for node in each.node.tolist())
    return {node: m.size_bytes - held[node] * BLOCK for node, m in tiers.memories.items()}


def settle(occupants, tiers, headroom=0.05, budget=1 << 40):
    """Returns how many moves it took. Each must be possible when its turn comes."""
    total = 0
    for _ in range(400):
        room = room_of(occupants, tiers)
        if not (moves := plan(occupants, tiers, room, headroom, budget)):
            return total
        assert len(moves) * BLOCK <= budget
        for move in moves:
            each = occupants[move.occupant]
            assert each.node[move.block] == move.source != move.target
            assert each.movable[move.block]
            assert move.target in each.allowed
            room[move.source] += BLOCK
            room[move.target] -= BLOCK
            assert room[move.target] >= 0
            each.node[move.block] = move.target
        total += len(moves)
    raise AssertionError("it never comes to rest")


def fast(*occupants):
    return sum(int((each.node == 0).sum()) for each in occupants)


@st.composite
def nodes(draw):
    sizes = [draw(st.integers(10, 80)) for _ in range(3)]
    draws = np.random.default_rng(draw(st.integers(0, 1000)))
    free, occupants = list(draws.permutation(np.repeat(range(3), sizes))), []
    for _ in range(draw(st.integers(1, 5))):
        allowed = draw(st.sampled_from([(0, 1, 2), (0, 1, 2), (0, 1), (0,), (1, 2)]))
        where = [node for node in free if node in allowed][: draw(st.integers(1, 70))]
        for node in where:
            free.remove(node)
        kind, user = draw(st.sampled_from(CLASSES)), draw(st.integers(1, 3))
        rates = draws.choice([0, 1, 30, 1000], len(where)) if kind == "latency" and where else None
        stuck = draw(st.sets(st.integers(0, 69), max_size=4))
        occupants.append(occupant(user, kind, where, rates, allowed, list(stuck)))
    return occupants, three_tiers(*sizes)


@given(nodes(), st.sampled_from([0, 0.05, 0.3]), st.sampled_from([2, 7, 1000]))
@settings(max_examples=300)
def test_any_node_comes_to_rest_within_its_room_budget_and_cpusets(node, headroom, budget):
    occupants, tiers = node
    blocks = sum(len(each.node) for each in occupants)
    assert settle(occupants, tiers, headroom, budget * BLOCK) <= 3 * blocks


@given(st.integers(0, 1000), st.integers(1, 90))
def test_hot_blocks_that_fit_end_in_the_fast_tier_and_headroom_is_kept(seed, hot):
    rates = np.random.default_rng(seed).permutation([1000] * hot + [10] * (300 - hot))
    job, tiers = occupant(1, "latency", [0] * 100 + [1] * 200, rates), three_tiers(100, 250, 100)
    missing = int((job.node[rates == 1000] != 0).sum())
    assert settle([job], tiers) <= 2 * missing + 5
    assert not job.node[rates == 1000].any()
    assert fast(job) == 95


@given(st.integers(1, 4), st.sampled_from(CLASSES[:2]), st.integers(1, 10**6), st.integers(5, 200))
def test_more_jobs_more_heat_and_coming_first_win_nothing_from_another_user(jobs, kind, rate, asks):
    where = np.array_split([0] * 100 + [1] * 200, jobs)
    greedy = [occupant(1, kind, each, [rate] * len(each)) for each in where]
    other = occupant(2, "latency", [1] * asks, [5] * asks)
    settle([*greedy, other], three_tiers(100, 600, 100), headroom=0)
    assert fast(other) >= min(asks, 47)
    assert fast(*greedy) >= 47
    assert fast(other, *greedy) == 100


def test_the_least_sensitive_class_gives_way_first():
    def after(hot):
        jobs = [
            occupant(1, "capacity", [0] * 20),
            occupant(1, "latency", [0] * 20 + [1] * hot, [1] * 20 + [1000] * hot),
            occupant(1, "bandwidth", [0] * 20 + [1] * 8 + [2] * 2),
        ]
        settle(jobs, three_tiers(60, 200, 200), headroom=0)
        assert not jobs[1].node[20:].any()
        assert set(jobs[0].node) == {2}
        return fast(jobs[1]) - hot, fast(jobs[2])

    assert [after(hot) for hot in (20, 30, 50)] == [(20, 20), (10, 20), (0, 10)]


def test_blocks_that_are_only_a_little_hotter_change_nothing():
    def moves(rate):
        job = occupant(1, "latency", [0] * 50 + [1] * 50, [100] * 50 + [rate] * 50)
        return settle([job], three_tiers(50, 100, 100), headroom=0)

    assert moves(170) == 0
    assert moves(200) > 90


def test_a_users_hottest_blocks_come_first_whichever_process_has_them():
    def after(rate):
        solver = occupant(1, "latency", [0] * 100, [1500] * 50 + [200] * 50)
        helper = occupant(1, "latency", [1] * 40, [rate] * 40)
        settle([solver, helper], three_tiers(100, 100, 100), headroom=0)
        assert not solver.node[:50].any()
        return fast(helper)

    assert [after(rate) for rate in (10, 250, 500)] == [0, 0, 40]


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.25, 0.5]))
@settings(max_examples=20)
def test_chance_hits_on_evenly_used_blocks_move_next_to_nothing(seed, hits_a_look):
    hits = np.random.default_rng(seed).poisson(hits_a_look, 2000).astype(np.float32)
    seen = Heat(hits, np.full_like(hits, 32), np.ones_like(hits), np.zeros(2000))
    job = replace(occupant(1, "latency", [0, 1] * 1000), heat=bounds(seen))
    assert settle([job], three_tiers(1000, 2000, 10), headroom=0) <= 4


def test_blocks_change_places_when_every_lower_tier_is_full():
    job = occupant(1, "latency", [0] * 19 + [1] * 10 + [2] * 10, [0] * 29 + [1000] * 10)
    settle([job], three_tiers(20, 10, 10))
    assert not job.node[29:].any()


def test_a_job_that_is_filling_its_memory_costs_others_only_their_cold_blocks():
    arriving = replace(occupant(1, "short", [0] * 40), growing=True)
    stream = occupant(2, "bandwidth", [0] * 50 + [1] * 20 + [2] * 5)
    other = occupant(3, "latency", [0] * 10, [0] * 3 + [1000] * 7)
    settle([arriving, stream, other], three_tiers(100, 100, 100), headroom=0.2)
    assert [fast(each) for each in (arriving, stream, other)] == [40, 50, 7]


@given(st.sampled_from([0, 1, 2]), st.tuples(*[st.integers(5, 100)] * 3))
def test_a_bandwidth_job_ends_in_proportion_wherever_it_began(start, speeds):
    job = occupant(1, "bandwidth", [start] * 200)
    settle([job], three_tiers(300, 300, 300, speeds=speeds))
    shares = np.bincount(job.node, minlength=3) / 200
    assert np.allclose(shares, np.array(speeds) / sum(speeds), atol=0.085)


@given(st.tuples(*[st.integers(5, 400)] * 3), st.sets(st.integers(0, 2)), st.sampled_from(CLASSES))
def test_allocation_keeps_to_the_cpuset_and_the_class(speeds, allowed, kind):
    tiers = three_tiers(10, 10, 10, speeds=speeds)
    weights = weights_for(tiers)
    shares = np.array(list(weights.values())) / sum(weights.values())
    assert np.allclose(shares, np.array(speeds) / sum(speeds), atol=0.04)
    chosen = allocation(kind, tiers, tiers.ladder({0}, allowed), weights)
    if len(allowed) < 2:
        assert chosen is None
    elif kind == "bandwidth":
        assert set(chosen.nodes) <= allowed
    else:
        assert chosen.nodes == ((max if kind == "capacity" else min)(allowed),)


def test_hot_blocks_need_not_make_headroom_that_a_job_without_a_class_took():
    job, tiers = occupant(1, "latency", [0] * 100, [0] * 2 + [9] * 98), three_tiers(100, 100, 100)
    moves = plan([job], tiers, room_of([job], tiers), 0.1, 1 << 40, hot_may_go=False)
    assert {move.block for move in moves} == {0, 1}


def test_a_rank_that_was_pinned_late_is_brought_to_its_own_socket():
    memories = {node: Memory(node, 200 * BLOCK, mb_per_s=(80, 20)[node // 2]) for node in range(4)}
    rank = occupant(1, "bandwidth", [0, 1] * 40 + [2, 3] * 10)
    rank = replace(rank, ladder=((1,), (3,)), allowed=frozenset(range(4)))
    assert settle([rank], Tiers(memories, ((0, 1), (2, 3)))) == 50
    assert np.bincount(rank.node).tolist() == [0, 80, 0, 20]


def test_a_rank_on_its_way_home_holds_up_no_promotion():
    memories = {node: Memory(node, 400 * BLOCK, mb_per_s=(80, 20)[node // 2]) for node in range(4)}
    tiers, place = Tiers(memories, ((0, 1), (2, 3))), {"allowed": frozenset(range(4))}
    rank = replace(occupant(1, "bandwidth", [0] * 200), ladder=((1,), (3,)), **place)
    solver = replace(occupant(2, "latency", [2] * 100), ladder=((0,), (2,)), **place)
    moves = plan([rank, solver], tiers, room_of([rank, solver], tiers), 0.05, 40 * BLOCK)
    assert Counter(move.reason for move in moves) == {"socket": 20, "hot": 10}
