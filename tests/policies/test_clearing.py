import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.clearing import SAVE, Clearing, Shortfall, clear, loss_of
from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Resources
from moorage.policies.preemption import KILL
from moorage.policies.pricing import SaveTerms, Standing, price, time_to_save_s

NOW = 1_000_000.0
HOUR = 3600


def machine(count):
    return Machine(
        {"p": Partition("p", tuple(Node(f"n{n}", total=Resources(1)) for n in range(count)))}
    )


def job(name, nodes, age_s=10 * HOUR):
    return Job(name, parts={0: tuple(f"n{n}" for n in nodes)}, started_at=NOW - age_s)


def decide(count, need, standings, budget_s=600, protected=(), **demand):
    prices = {j.id: price(j, standing, SaveTerms(), NOW) for j, standing in standings}
    jobs = [j for j, _ in standings] + list(protected)
    return clear(Demand(need, ("p",), **demand), machine(count), jobs, prices, budget_s, NOW)


def saver(saved_ago_s, save_s=20, misses=0):
    return Standing(True, NOW - saved_ago_s, save_s, misses)


def test_of_jobs_that_saved_a_minute_and_six_hours_ago_the_first_is_chosen():
    """P6, with and without time to save."""
    jobs = [(job("stale", [0]), saver(6 * HOUR)), (job("fresh", [1]), saver(60))]

    assert decide(2, 1, jobs).victims == {"fresh": SAVE}
    assert decide(2, 1, jobs, budget_s=0).victims == {"fresh": KILL}
    assert decide(2, 1, jobs).spared == ("stale",)


def test_job_that_missed_a_notice_is_passed_over_for_its_twin():
    jobs = [(job("deaf", [0]), saver(HOUR, misses=1)), (job("good", [1]), saver(HOUR))]

    assert decide(2, 1, jobs).victims == {"good": SAVE}


def test_job_that_cannot_be_requeued_costs_all_its_work_and_may_still_save():
    doomed = replace(job("doomed", [0]), requeueable=False)
    clearing = decide(1, 1, [(doomed, saver(60))])

    assert (clearing.victims, clearing.loss) == ({"doomed": SAVE}, 10 * HOUR)


def test_urgent_job_does_not_wait_minutes_for_a_save_that_spares_seconds():
    assert decide(1, 1, [(job("a", [0]), saver(5, save_s=200))]).victims == {"a": KILL}
    assert decide(1, 1, [(job("a", [0]), saver(0.1, save_s=1))]).victims == {"a": SAVE}


def capturer(save_s=200, capture_s=2, flushes_behind=True):
    return Standing(True, NOW - HOUR, save_s, capture_s=capture_s, flushes_behind=flushes_behind)


def test_deadline_too_short_for_a_durable_save_is_met_by_a_capture():
    behind = decide(1, 1, [(job("a", [0]), capturer())], budget_s=10)
    plain = decide(1, 1, [(job("a", [0]), capturer(flushes_behind=False))], budget_s=10)

    assert (behind.victims, behind.seconds) == ({"a": SAVE}, 3)
    assert behind.loss == pytest.approx(3 + 0.02 * HOUR)
    assert (plain.victims, plain.loss) == ({"a": KILL}, HOUR)


def test_of_two_slow_savers_the_one_that_flushes_behind_is_chosen():
    jobs = [(job("waits", [0]), capturer(flushes_behind=False)), (job("goes", [1]), capturer())]

    assert decide(2, 1, jobs).victims == {"goes": SAVE}


def test_captures_do_not_queue_for_the_file_system():
    jobs = [(job(str(n), [n]), capturer(capture_s=8)) for n in range(4)]

    assert set(decide(4, 4, jobs, budget_s=12).victims.values()) == {SAVE}
    assert set(decide(4, 4, jobs, budget_s=11).victims.values()) == {KILL}


def test_unmeasured_capture_is_priced_as_the_whole_save():
    assert price(job("a", [0]), capturer(capture_s=None), SaveTerms(), NOW).save_s == 300


def test_capture_counts_neither_for_a_job_that_is_cancelled_nor_at_a_time_limit():
    doomed = price(replace(job("a", [0]), requeueable=False), capturer(), SaveTerms(), NOW)

    assert (doomed.flushes_behind, doomed.save_s) == (False, 300)
    assert time_to_save_s(capturer(), SaveTerms()) == 300


def test_node_shared_with_a_protected_job_cannot_be_had():
    lack = decide(2, 2, [(job("a", [0, 1]), Standing())], protected=[job("keep", [1])])

    assert lack == Shortfall(need=2, usable=2, obtainable=1, protected=("keep",))


def test_wide_job_is_paid_for_once_however_many_shared_nodes_it_frees():
    jobs = [(job(n, nodes, 1), Standing()) for n, nodes in [("wide", [0, 1]), ("small", [1])]]

    assert decide(2, 2, jobs).loss == 3


def test_hundreds_of_savers_and_a_long_deadline_are_planned_exactly():
    jobs = [(job(str(n), [n], HOUR + n), saver(HOUR, save_s=5 + n % 97)) for n in range(500)]
    clearing = decide(500, 100, jobs, budget_s=2100)

    assert (len(clearing.victims), clearing.gap) == (100, 0)
    assert 0 < clearing.seconds <= 2100
    assert clearing.loss < 0.1 * 100 * HOUR
    # The planner solves again for the nodes that it has reserved.
    again = decide(500, 100, jobs, budget_s=2100, required=frozenset(clearing.nodes))
    assert again.loss <= clearing.loss + 1e-6


JOBS = st.lists(
    st.tuples(st.integers(1, 3), st.integers(1, 5000), st.none() | st.integers(1, 60)),
    max_size=5,
)


@given(JOBS, st.integers(0, 2), st.integers(1, 8), st.integers(0, 120), st.data())
def test_with_whole_node_jobs_it_is_the_best_of_all_choices(shapes, idle, need, budget_s, data):
    numbers = itertools.count()
    jobs = [
        (job(str(i), itertools.islice(numbers, size), age_s), Standing(bool(save_s), None, save_s))
        for i, (size, age_s, save_s) in enumerate(shapes)
    ]
    busy = next(numbers)
    names = [f"n{n}" for n in range(busy + idle)]
    subsets = (
        st.frozensets(st.sampled_from(names), max_size=min(2, need))
        if names
        else st.just(frozenset())
    )
    required, excluded = data.draw(subsets), data.draw(subsets)

    losses = []
    for actions in itertools.product([None, KILL, SAVE], repeat=len(jobs)):
        chosen = [
            (j, price(j, standing, SaveTerms(), NOW), action)
            for (j, standing), action in zip(jobs, actions, strict=True)
            if action
        ]
        free = set(names[busy:]).union(*(j.nodes for j, _, _ in chosen)) - excluded
        seconds = sum(p.save_s or 0 for _, p, action in chosen if action == SAVE)
        if len(free) >= need and required <= free and seconds <= budget_s:
            losses.append(sum(loss_of(p, action) for _, p, action in chosen))

    clearing = decide(len(names), need, jobs, budget_s, required=required, excluded=excluded)
    assert isinstance(clearing, Clearing) == bool(losses)
    if losses:
        assert abs(clearing.loss - min(losses)) < 1e-6
        assert len(clearing.nodes) == need
        assert required <= set(clearing.nodes) <= set(names) - excluded
        assert {j.id for j, _ in jobs if j.nodes & set(clearing.nodes)} == set(clearing.victims)
