import itertools

from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.greedy import best_saves, greedy_plan
from moorage.policies.preemption import KILL, Candidate, Option, cheapest_plans

SAVES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), max_size=2)
JOBS = st.lists(
    st.tuples(st.integers(1, 6), st.integers(0, 1000), SAVES), min_size=1, max_size=6
).map(
    lambda jobs: [
        Candidate(
            str(at), nodes, loss, tuple(Option(str(n), *each) for n, each in enumerate(saves))
        )
        for at, (nodes, loss, saves) in enumerate(jobs)
    ]
)


def actions(job):
    return {option.name: option for option in (Option(KILL, 0, job.kill_loss), *job.options)}


def assert_adds_up(plan, jobs, deadline_s):
    taken = [actions(jobs[int(victim.id)])[victim.action] for victim in plan.victims]
    assert plan.loss == sum(action.loss for action in taken)
    assert plan.seconds == sum(action.seconds for action in taken) <= deadline_s


@given(JOBS, st.integers(0, 80))
def test_given_victims_get_the_best_checkpoints_that_fit(jobs, deadline_s):
    plan = best_saves(jobs, deadline_s)

    assert_adds_up(plan, jobs, deadline_s)
    assert plan.loss == min(
        sum(action.loss for action in taken)
        for taken in itertools.product(*(actions(job).values() for job in jobs))
        if sum(action.seconds for action in taken) <= deadline_s
    )


def test_long_deadline_is_counted_coarsely_and_still_kept():
    jobs = [Candidate(str(at), 1, 9, (Option("0", 500_001, 1),)) for at in range(2)]

    assert best_saves(jobs, 1_000_000).loss == 10


@given(JOBS, st.integers(1, 20), st.integers(0, 80))
def test_greedy_frees_enough_in_time_and_never_beats_the_planner(jobs, need, deadline_s):
    plan, best = greedy_plan(jobs, need, deadline_s), cheapest_plans(jobs, need, deadline_s)

    assert (plan is None) == (not best)
    if plan:
        assert_adds_up(plan, jobs, deadline_s)
        held = [jobs[int(victim.id)].nodes for victim in plan.victims]
        assert sum(held) - min(held) < need <= sum(held)
        assert plan.loss >= best[-1].loss


def test_greedy_does_not_take_a_wide_job_for_its_last_node():
    jobs = [Candidate("3", 3, 3), Candidate("100", 100, 200), Candidate("1", 1, 5)]

    assert [victim.id for victim in greedy_plan(jobs, 4, 0).victims] == ["3", "1"]
