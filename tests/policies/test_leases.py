from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.gpus.leases import PATIENCE_S, Process, decide, limit_bytes
from moorage.policies.gpus.limits import advice_mib, judge

SHARES = {1: 10, 2: 10, 3: 10}


def waiting(job, extra, since=0, **more):
    return Process(job, job, 5, waits=True, extra_bytes=extra, since=since, leases=True, **more)


def holding(job, ceiling, since=0, **more):
    return Process(job, job, ceiling, rest_bytes=5, ceiling_bytes=ceiling, since=since, **more)


def test_inference_goes_first_until_training_has_waited_too_long():
    queue = [waiting(1, 60), waiting(2, 60, since=0.1, infers=True)]
    assert decide(100, SHARES, queue, (), 1).grants == {2: 65}
    assert decide(100, SHARES, queue, (), PATIENCE_S).grants == {1: 65}


def test_training_waits_for_inference_to_be_idle_and_inference_only_for_a_step():
    serving = [holding(2, 65, infers=True), waiting(1, 60)]
    decision = decide(100, SHARES, serving, (), 1)
    assert (decision.recalls, decision.again_at) == ({2: True}, PATIENCE_S)
    assert decide(100, SHARES, serving, (), PATIENCE_S).recalls == {2: False}
    training = [holding(1, 65), waiting(2, 60, infers=True)]
    assert decide(100, SHARES, training, (), 0).recalls == {1: False}


def test_small_requests_do_not_overtake_a_large_one_but_a_share_never_waits():
    decision = decide(100, SHARES, [holding(1, 50), waiting(2, 60), waiting(3, 10, 0.5)], (), 1)
    assert (decision.grants, decision.recalls) == ({}, {1: False})
    assert decide(100, SHARES, [holding(1, 80), waiting(2, 60), waiting(3, 5)], (), 1).grants == {
        3: 10
    }


def test_request_that_cannot_fit_blocks_nobody_and_a_paused_job_gets_nothing():
    decision = decide(100, SHARES, [waiting(1, 76), waiting(2, 75, 0.5), waiting(3, 1)], {3}, 1)
    assert (decision.stuck, decision.grants) == ({1: 75}, {2: 80})


def test_lease_covers_no_other_process_and_no_rest_in_a_neighbours_share():
    assert limit_bytes(10, [holding(1, 50), Process(9, 1, 3)]) == 53
    assert limit_bytes(10, [holding(1, 50), Process(9, 1, 40)]) == 55
    assert decide(100, SHARES, [replace(waiting(1, 0), used_bytes=85)], (), 1).stuck == {1: 0}


def test_ranks_of_one_job_share_what_it_has_and_wait_for_no_step_of_their_own():
    decision = decide(100, SHARES, [holding(1, 75), replace(waiting(1, None), pid=9)], (), 1)
    assert (decision.trims, decision.grants, decision.recalls) == ({}, {9: 5}, {})
    first = replace(holding(1, 75), used_bytes=5)
    decision = decide(100, SHARES, [first, replace(waiting(1, None), pid=9)], (), 1)
    assert (decision.trims, decision.grants, decision.recalls) == ({1: 40}, {9: 40}, {})
    beside = [holding(1, 30), holding(2, 40), replace(waiting(1, None), pid=9)]
    decision = decide(100, SHARES, beside, (), 1)
    assert (decision.grants, decision.recalls) == ({}, {2: False})


def test_long_step_gives_up_its_slack_and_loses_its_lease_only_if_that_is_not_enough():
    slow = replace(holding(1, 80, extra_bytes=25, is_overdue=True, blocking_s=99), used_bytes=30)
    for extra, trimmed_to in [(None, 55), (40, 45), (55, 30)]:
        decision = decide(100, SHARES, [slow, waiting(2, extra)], (), 99)
        assert (decision.trims, decision.revoked) == ({1: trimmed_to}, set())
    assert decide(100, SHARES, [slow, waiting(2, 56)], (), 99).revoked == {1}
    assert decide(100, SHARES, [slow], {1}, 99).revoked == set()
    assert decide(100, SHARES | {4: 50}, [slow], (), 99).trims == {1: 30}
    assert decide(100, SHARES | {4: 51}, [slow], (), 99).revoked == {1}


def test_without_a_reading_every_step_goes_and_no_lease_is_kept():
    decision = decide(None, SHARES, [holding(1, 50), waiting(2, None), waiting(3, 1)], {3}, 1)
    assert (list(decision.grants), decision.recalls) == ([2], {1: False, 2: False})


JOBS = st.lists(
    st.tuples(st.integers(1, 10), st.none() | st.integers(0, 70), st.booleans()),
    min_size=1,
    max_size=3,
)


@given(JOBS, st.randoms(use_true_random=False))
def test_limits_never_add_up_to_more_than_the_gpu_and_every_job_keeps_stepping(jobs, random):
    processes = {
        job: Process(job, job, rest, infers, waits=True, extra_bytes=extra, leases=True)
        for job, (rest, extra, infers) in enumerate(jobs, 1)
    }
    stepped_at, recalled = dict.fromkeys(processes, 0), set()
    for tick in range(150):
        now = tick / 10
        decision = decide(100, SHARES, list(processes.values()), (), now)
        assert not decision.stuck
        for pid, ceiling in decision.grants.items():
            was = processes[pid]
            processes[pid] = replace(
                was, waits=False, rest_bytes=was.used_bytes, ceiling_bytes=ceiling, since=now
            )
        # Inference here is never idle.
        recalled |= {pid for pid, when_idle in decision.recalls.items() if not when_idle}
        own = ([p for p in processes.values() if p.job == job] for job in SHARES)
        assert sum(map(limit_bytes, SHARES.values(), own)) <= 100
        for pid, process in processes.items():
            if not process.waits:
                stepped_at[pid] = now
            if pid in recalled and (now > process.since + 0.3 or random.random() < 0.5):
                recalled.remove(pid)
                processes[pid] = replace(process, waits=True, ceiling_bytes=None, since=now)
            assert now - stepped_at[pid] < 2 * PATIENCE_S


def test_dipping_under_the_limit_is_no_escape_and_a_short_excess_is_forgotten():
    offence = judge(None, True, False, 1)
    assert not offence.ends(0)
    for _ in range(12):
        offence = judge(judge(offence, True, False, 1), False, False, 1)
    assert offence.ends(10)
    assert judge(judge(judge(None, True, False, 1), True, False, 1), False, False, 10) is None
    assert judge(judge(None, True, True, 1), True, True, 2.1).ends(10)


@given(st.integers(1, 1 << 38))
def test_advice_leaves_room_and_wastes_little(used):
    assert 1.1 * used <= advice_mib(used) << 20 <= 1.65 * used + (64 << 20)
