import itertools
import math
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.simulation.evictions import ENDED
from moorage.simulation.rivals import POLICIES
from tests.simulation.logs import Row, busy_logs, replayed

ASSUMED = st.fixed_dictionaries(
    {
        "deadline_s": st.sampled_from([0, 15, 60, 200]),
        "clearing_s": st.sampled_from([0, 2]),
        "checkpointing": st.sampled_from([0.5, 1]),
        "saves_every_s": st.sampled_from([None, 25]),
        "min_run_s": st.sampled_from([0, 50]),
        "max_evictions": st.sampled_from([None, 1]),
        "requeue_last": st.booleans(),
        "delay_price": st.sampled_from([0, 5]),
    }
)


def evicted(history):
    return [[(each.job, each.action) for each in h.evictions] for h in history.handovers]


@settings(max_examples=400)
@given(busy_logs(), st.sampled_from(list(POLICIES)[1:]), ASSUMED)
def test_work_is_conserved(rows, policy, assumed):
    jobs, history, figures = replayed(rows, 8, policy, **assumed)

    evictions = defaultdict(list)
    for handover in history.handovers:
        for each in handover.evictions:
            evictions[each.job].append(each)
    changes, occupied = [], 0
    for job, row in enumerate(rows):
        cut = [each for each in evictions[job] if each.action != ENDED]
        attempts = [(each.attempt.started_at, each.left_at) for each in cut]
        attempts.append((history.last_start[job], history.end[job]))
        moments = [row.submit, *itertools.chain(*attempts)]
        assert moments == sorted(moments)
        # Each job does its work once: what it kept, and the rest after reading that back.
        kept_s = sum(each.kept_s for each in cut)
        read_s = jobs.write_s[job] if kept_s else 0
        assert kept_s + attempts[-1][1] - attempts[-1][0] - read_s == pytest.approx(row.run_s)
        running_s = sum(end - start for start, end in attempts)
        assert history.wait_s[job] == pytest.approx(history.end[job] - row.submit - running_s)
        assert len(cut) <= (0 if row.qos == "urgent" else assumed["max_evictions"] or math.inf)
        occupied += row.size * running_s
        changes += [change for a, b in attempts for change in ((a, row.size), (b, -row.size))]

    assert max(itertools.accumulate(nodes for _, nodes in sorted(changes))) <= 8
    useful = sum(row.size * row.run_s for row in rows)
    assert figures.useful_node_hours * 3600 == pytest.approx(useful)
    assert occupied == pytest.approx(useful + figures.lost_node_hours * 3600)
    assert history.taken == pytest.approx(occupied + figures.reserved_node_hours * 3600)


def plain_easy(rows, nodes):
    """Each job's start, by the textbook: a walk through the whole queue at every second."""
    limit = [max(row.run_s, row.limit_s if row.limit_s > 0 else 0) for row in rows]
    order = sorted(range(len(rows)), key=lambda job: rows[job].qos != "urgent")
    starts, now = {}, 0
    while len(starts) < len(rows):
        shadow = None
        for job in (job for job in order if job not in starts and rows[job].submit <= now):
            running = [other for other, at in starts.items() if at + rows[other].run_s > now]

            def idle(at, running=running):
                return nodes - sum(rows[j].size for j in running if starts[j] + limit[j] > at)

            size = rows[job].size
            if shadow is None and size > idle(now):
                ends = sorted(starts[other] + limit[other] for other in running)
                shadow = next(at for at in ends if idle(at) >= size), size
            elif size <= idle(now) and (
                not shadow or now + limit[job] <= shadow[0] or size <= idle(shadow[0]) - shadow[1]
            ):
                starts[job] = now
        events = [*(row.submit for row in rows), *(at + rows[j].run_s for j, at in starts.items())]
        now = min(at for at in events if at > now)
    return [starts[job] for job in range(len(rows))]


@settings(max_examples=300)
@given(busy_logs())
def test_jobs_start_when_textbook_easy_backfill_starts_them(rows):
    assert replayed(rows, 8, "none")[1].first_start == plain_easy(rows, 8)


# An old narrow job, a younger wide one and a newborn; then an urgent job for two nodes.
SCENE = [Row(0, 1, 5000), Row(600, 3, 5000), Row(996, 1, 5000), Row(1000, 2, 100, qos="urgent")]


@pytest.mark.parametrize(
    ("policy", "victims", "lost", "delay_s"),
    [
        ("none", [], 0, 4600),
        ("slurm", [[(0, "kill"), (2, "kill")]], 1000 + 4, 2),
        ("youngest", [[(1, "kill")]], 3 * 400, 2),
        ("moorage-kill", [[(0, "kill"), (2, "kill")]], 1000 + 4, 2),
        # The newborn is not worth saving, and works on in vain while the other writes.
        ("slurm-ckpt", [[(0, "save"), (2, "kill")]], 10 + 10 + 14, 12),
        ("youngest-ckpt", [[(1, "save")]], 3 * (10 + 10), 12),
        ("greedy", [[(0, "save"), (2, "kill")]], 10 + 10 + 14, 12),
        ("moorage", [[(0, "save"), (2, "kill")]], 10 + 10 + 14, 12),
    ],
)
def test_each_policy_loses_what_can_be_counted_by_hand(policy, victims, lost, delay_s):
    _, history, figures = replayed(SCENE, 5, policy)

    assert [sorted(each) for each in evicted(history)] == victims
    assert figures.lost_node_hours * 3600 == pytest.approx(lost)
    assert (figures.urgent_delay_s.max, figures.deadlines_met) == (delay_s, delay_s <= 900)


@pytest.mark.parametrize(
    ("assumed", "victims", "lost"),
    [
        ({"deadline_s": 11}, [(0, "kill"), (2, "kill")], 1004),
        ({"deadline_s": 12, "margin": 1.5}, [(0, "kill"), (2, "kill")], 1004),
        ({"checkpointing": 0}, [(0, "kill"), (2, "kill")], 1004),
        ({"delay_price": 1000}, [(0, "kill"), (2, "kill")], 1004),
        ({"saves_every_s": 399}, [(1, "kill")], 3 * (1 + 10)),
        ({"min_run_s": 5}, [(1, "save")], 60),
        ({"victims": ("nodes>1",)}, [(1, "save")], 60),
    ],
)
def test_each_assumption_bears_on_the_victims(assumed, victims, lost):
    _, history, figures = replayed(SCENE, 5, "moorage", **assumed)

    assert evicted(history) == [victims]
    assert figures.lost_node_hours * 3600 == pytest.approx(lost)


def test_urgent_job_waits_until_a_young_job_may_be_evicted():
    rows = [Row(0, 2, 5000), Row(10, 2, 10, qos="urgent")]

    history = replayed(rows, 2, "slurm", min_run_s=300)[1]

    assert history.first_start[1] == pytest.approx(302, abs=0.01)


def test_job_near_its_limit_is_awaited_by_moorage_and_killed_by_slurm():
    rows = [Row(0, 2, 1200, 1500), Row(1000, 2, 10, qos="urgent")]

    _, history, figures = replayed(rows, 2, "moorage")

    assert (history.end[0], history.first_start[1], figures.lost_node_hours) == (1200, 1202, 0)
    assert evicted(replayed(rows, 2, "slurm")[1]) == [[(0, "kill")]]
    # Its real end is no policy's to know.
    for limit_s in (math.nan, 60):
        rows[0] = Row(0, 2, 1200, limit_s)
        assert evicted(replayed(rows, 2, "moorage")[1]) == [[(0, "save")]]


def test_victim_works_on_while_another_job_is_awaited():
    rows = [Row(0, 1, 1500, 1500), Row(0, 1, 5000), Row(1000, 2, 10, qos="urgent")]

    _, history, figures = replayed(rows, 2, "moorage")

    assert (history.first_start[2], figures.lost_node_hours * 3600) == (1512, pytest.approx(20))


@pytest.mark.parametrize(("last", "first"), [(False, 0), (True, 1)])
def test_victim_keeps_its_place_in_the_queue_or_goes_last(last, first):
    rows = [Row(0, 2, 500), Row(5, 2, 500), Row(10, 2, 10, qos="urgent")]

    assert replayed(rows, 2, "slurm", requeue_last=last)[1].last_start[first] == 22


def test_saves_overlap_as_far_as_the_file_system_allows():
    def delay_s(jobs):
        rows = [*[Row(0, 1, 5000)] * jobs, Row(1000, jobs, 10, qos="urgent")]
        return replayed(rows, jobs, "moorage")[2].urgent_delay_s.max

    assert (delay_s(4), delay_s(8)) == (2 + 10, 2 + 20)


@pytest.mark.parametrize("policy", ["slurm-ckpt", "youngest-ckpt"])
@pytest.mark.parametrize(("deadline_s", "saved"), [(11, 0), (12, 4), (22, 8)])
def test_slurms_victims_save_side_by_side(policy, deadline_s, saved):
    rows = [*[Row(0, 1, 5000)] * 8, Row(1000, 8, 10, qos="urgent")]

    figures = replayed(rows, 8, policy, deadline_s=deadline_s)[2]

    assert (figures.checkpointed, figures.killed, figures.deadlines_met) == (saved, 8 - saved, 1)
