import itertools
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import MoorageError
from moorage.policies import curve, frontier, loss_bound, search
from moorage.policies.preemption import (
    KILL,
    Candidate,
    Option,
    Plan,
    Victim,
    best_value,
    cheapest_plans,
    plan_curve,
)

YEAR_S = 365 * 86400


def actions(job):
    return (Option(KILL, 0, job.kill_loss), *job.options)


def curve_of(outcomes, deadline_s):
    points = []
    for seconds, loss, *victims in sorted(outcomes):
        if seconds <= deadline_s and (not points or loss < points[-1][1]):
            points.append((seconds, loss, *victims))
    return points


def brute_force(jobs, need, deadline_s):
    outcomes = set()
    for picks in itertools.product(*((None, *actions(job)) for job in jobs)):
        if sum(job.nodes for job, pick in zip(jobs, picks, strict=True) if pick) >= need:
            taken = list(filter(None, picks))
            outcomes.add((sum(a.seconds for a in taken), sum(a.loss for a in taken), len(taken)))
    return curve_of(outcomes, deadline_s)


def full_table(jobs, need, deadline_s):
    """The textbook program, with a cell for every count of nodes and every second."""
    table = np.full((need + 1, deadline_s + 1), np.inf)
    table[0] = 0
    for job in jobs:
        without = table[np.maximum(np.arange(need + 1) - job.nodes, 0)]
        for action in actions(job):
            if action.seconds <= deadline_s:
                cells = table[:, action.seconds :]
                np.minimum(cells, without[:, : cells.shape[1]] + action.loss, out=cells)
    return curve_of(enumerate(table[need].tolist()), deadline_s)


def checked_curve(jobs, need, deadline_s, plans=None):
    """The planner's curve, once each plan is seen to do what it says with no victim to spare."""
    plans = cheapest_plans(jobs, need, deadline_s) if plans is None else plans
    by_id = {job.id: job for job in jobs}
    for plan in plans:
        assert len({victim.id for victim in plan.victims}) == len(plan.victims)
        nodes = [by_id[victim.id].nodes for victim in plan.victims]
        assert sum(nodes) >= need
        assert all(sum(nodes) - one < need for one in nodes)
        taken = [a for v in plan.victims for a in actions(by_id[v.id]) if a.name == v.action]
        assert plan.seconds == sum(action.seconds for action in taken)
        assert plan.loss == sum(action.loss for action in taken)
    return [(plan.seconds, plan.loss, len(plan.victims)) for plan in plans]


@st.composite
def problems(draw):
    # Small ranges make ties and zeros common; eighths add up without rounding.
    eighths = st.integers(0, 400).map(lambda count: count / 8)
    losses = draw(st.sampled_from([st.integers(0, 3), st.integers(0, 1000), eighths]))
    jobs = []
    for number in range(draw(st.integers(0, 6))):
        offered = draw(st.lists(st.tuples(st.integers(0, 12), losses), max_size=2))
        options = tuple(Option(f"o{index}", *pair) for index, pair in enumerate(offered))
        jobs.append(Candidate(str(number), draw(st.integers(0, 9)), draw(losses), options))
    need = draw(st.integers(0, sum(job.nodes for job in jobs) + 1))
    return jobs, need, draw(st.integers(0, 40))


@settings(max_examples=400)
@given(problems())
def test_equals_brute_force_at_every_deadline(problem):
    assert checked_curve(*problem) == brute_force(*problem)


@settings(max_examples=150)
@pytest.mark.parametrize(("ticks", "widest"), [(4096, 100), (3, 100), (4096, 0)])
@given(problems())
def test_bounds_cut_no_best_plan_however_coarse_their_clock(ticks, widest, problem):
    with (
        mock.patch.object(curve, "_FEW_SAVES", -1),
        mock.patch.object(loss_bound, "_MOST_TICKS", ticks),
        mock.patch.multiple(search, _UNSIFTED=0, _WIDEST_TABLE=widest),
    ):
        best = brute_force(*problem)
        assert checked_curve(*problem) == best
        last = plan_curve(*problem, last_only=True)
        assert (checked_curve(*problem, last.plans)[-1:], last.gap) == (best[-1:], 0)


@settings(max_examples=200)
@given(problems(), st.integers(0, 12))
def test_out_of_time_it_gives_real_plans_and_true_bounds(problem, looks):
    clock = itertools.count()
    with mock.patch.object(curve, "_FEW_SAVES", -1):
        rough = plan_curve(*problem, in_time=lambda: next(clock) < looks)
    points, best = checked_curve(*problem, rough.plans), brute_force(*problem)

    assert bool(points) == bool(best)
    assert not rough.exact or points == best
    ends_s = [seconds - 1 for seconds, _, _ in points[1:]] + [problem[2]]
    for plan, bound, end_s in zip(rough.plans, rough.bounds, ends_s, strict=False):
        assert plan.seconds <= end_s
        assert bound <= min(loss for seconds, loss, _ in best if seconds <= end_s) <= plan.loss


@pytest.mark.parametrize(("count", "spread"), [(150, 9), (400, 12), (400, 4000)])
def test_each_way_of_sifting_keeps_just_the_undominated(count, spread):
    short, seconds, loss, victims = np.random.default_rng(0).integers(spread, size=(4, count))
    points = list(zip(loss, victims, seconds, short, strict=True))
    expected = {
        p for p in points if not any(q < p and q[2] <= p[2] and q[3] <= p[3] for q in points)
    }

    kept = frontier.undominated(short, seconds, loss, victims)
    assert [points[index] for index in kept] == sorted(expected)


@pytest.mark.parametrize("seed", range(4))
def test_equals_the_full_table_on_a_busy_cluster(seed):
    rng = random.Random(seed)
    jobs = []
    for number in range(90):
        nodes = rng.choice([1, 1, 2, 3, 4, 8, 13, 32])
        options = tuple(
            Option(name, rng.randint(1, 40), nodes * rng.randint(0, 300)) for name in ("app", "os")
        )
        jobs.append(Candidate(str(number), nodes, nodes * rng.randint(100, 5000), options))
    assert [point[:2] for point in checked_curve(jobs, 250, 300)] == full_table(jobs, 250, 300)


def test_waiting_longer_turns_kills_into_checkpoints():
    jobs = [
        Candidate("a", 2, 900, (Option("save", 30, 10),)),
        Candidate("b", 2, 500, (Option("save", 20, 10),)),
    ]
    assert list(cheapest_plans(jobs, 4, 50)) == [
        Plan(1400, 0, (Victim("a", KILL), Victim("b", KILL))),
        Plan(910, 20, (Victim("a", KILL), Victim("b", "save"))),
        Plan(510, 30, (Victim("a", "save"), Victim("b", KILL))),
        Plan(20, 50, (Victim("a", "save"), Victim("b", "save"))),
    ]


@pytest.mark.parametrize("need", [0, -3])
def test_needing_nothing_gives_one_empty_plan(need):
    assert list(cheapest_plans([Candidate("a", 1, 0)], need, 60)) == [Plan(0, 0, ())]


def test_whole_losses_stay_exact_past_the_precision_of_floats():
    jobs = [Candidate("a", 1, 2**55 + 1, (Option("save", 5, 2**55),)), Candidate("b", 1, 2.0)]
    assert [plan.loss for plan in cheapest_plans(jobs, 2, 5)] == [2**55 + 3, 2**55 + 2]


def test_rounding_is_no_reason_to_wait():
    jobs = [
        Candidate("a", 1, 0.1),
        Candidate("b", 1, 0.2),
        Candidate("c", 2, 9, (Option("save", 5, 0.3),)),
    ]
    assert [plan.seconds for plan in cheapest_plans(jobs, 2, 5)] == [0]


def test_a_year_on_a_huge_machine_takes_no_table_of_that_size():
    jobs = [
        Candidate(str(n), 9_000 + n, 10**9 + n, (Option("save", 1_000_003 * (n + 1), n),))
        for n in range(8)
    ]
    tracemalloc.start()
    try:
        points = checked_curve(jobs, 50_000, YEAR_S)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert points == brute_force(jobs, 50_000, YEAR_S)
    assert peak_bytes < 5 << 20


def test_a_curve_with_more_points_than_memory_is_refused():
    # Every subset of these checkpoints is the best plan for some deadline.
    jobs = [Candidate(str(n), 1, 2**n, (Option("save", 2**n, 0),)) for n in range(36)]
    with pytest.raises(MoorageError, match="try a shorter deadline"):
        cheapest_plans(jobs, 36, 2**36)


def test_of_equal_plans_the_one_with_fewer_victims_is_taken():
    jobs = [Candidate("a", 1, 50), Candidate("b", 1, 50), Candidate("wide", 2, 100)]
    assert cheapest_plans(jobs, 2, 0)[-1].victims == (Victim("wide", KILL),)


def test_price_on_delay_buys_only_the_saves_that_are_worth_it():
    jobs = [
        Candidate(str(n), 1, loss, (Option("save", 10, 0),)) for n, loss in enumerate([900, 50])
    ]
    plans = cheapest_plans(jobs, 2, 60)
    assert [best_value(plans, price).seconds for price in (0, 4, 5, 89, 90)] == [20, 20, 10, 10, 0]


def test_losses_that_would_overflow_are_refused():
    with pytest.raises(MoorageError, match="too large to add up"):
        cheapest_plans([Candidate(name, 1, 2**62) for name in "abc"], 3, 0)
