from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.gpus.leases import PATIENCE_S, Claim, decide
from moorage.policies.gpus.limits import advice_mib, judge


def waiting(job, extra, since=0, **more):
    return Claim(job, 10, 5, waits=True, extra_bytes=extra, since=since, leases=True, **more)


def holding(job, ceiling, **more):
    return Claim(job, 10, ceiling, rest_bytes=5, ceiling_bytes=ceiling, leases=True, **more)


def decided(claims, now=1, paused=(), capacity=100):
    """Three jobs have shares of 10, whether or not they are named."""
    absent = {1, 2, 3} - {claim.job for claim in claims}
    return decide(capacity, [*claims, *(Claim(job, 10) for job in absent)], paused, now)


def test_inference_goes_first_until_training_has_waited_too_long():
    queue = [waiting(1, 60), waiting(2, 60, since=0.1, infers=True)]
    assert decided(queue).grants == {2: 65}
    assert decided(queue, PATIENCE_S).grants == {1: 65}


def test_training_waits_for_inference_to_be_idle_and_inference_only_for_a_step():
    serving = [holding(2, 65, infers=True), waiting(1, 60)]
    assert (decided(serving).recalls, decided(serving).again_at) == ({2: True}, PATIENCE_S)
    assert decided(serving, PATIENCE_S).recalls == {2: False}
    assert decided([holding(1, 65), waiting(2, 60, infers=True)], 0).recalls == {1: False}


def test_small_requests_do_not_overtake_a_large_one_but_a_share_never_waits():
    decision = decided([holding(1, 50), waiting(2, 60), waiting(3, 10, 0.5)])
    assert (decision.grants, decision.recalls) == ({}, {1: False})
    assert decided([holding(1, 80), waiting(2, 60), waiting(3, 5)]).grants == {3: 10}


def test_request_that_cannot_fit_blocks_nobody_and_a_paused_job_gets_nothing():
    decision = decided([waiting(1, 76), waiting(2, 75, 0.5), waiting(3, 1)], paused={3})
    assert (decision.stuck, decision.grants) == ({1: 75}, {2: 80})
    assert decided([replace(waiting(1, 0), used_bytes=85)]).stuck == {1: 0}


def test_lease_grows_ahead_of_the_queue_even_in_a_pause():
    growing = holding(1, 30, waits=True, extra_bytes=50, since=0.5)
    decision = decided([waiting(2, 40), growing], paused={1})
    assert (decision.grants, decision.recalls) == ({1: 55}, {1: False})


def test_long_step_gives_up_its_slack_and_loses_its_lease_only_if_that_is_not_enough():
    slow = replace(holding(1, 80, extra_bytes=15, is_overdue=True, blocking_s=99), used_bytes=20)
    for extra, trimmed_to in [(40, 45), (65, 20)]:
        decision = decided([slow, waiting(2, extra)], 99)
        assert (decision.trims, decision.revoked) == ({1: trimmed_to}, set())
    assert decided([slow, waiting(2, 66)], 99).revoked == {1}
    assert decided([replace(slow, ceiling_bytes=60), waiting(2, None)], 99).grants == {2: 50}
    assert decided([replace(slow, used_bytes=70), waiting(2, None)], 99).revoked == {1}
    assert decided([slow], 99, paused={1}).revoked == set()
    assert decided([slow, Claim(4, 60)], 99).trims == {1: 20}
    assert decided([slow, Claim(4, 61)], 99).revoked == {1}


def test_without_a_reading_every_step_goes_and_no_lease_is_kept():
    decision = decided([holding(1, 50), waiting(2, None), waiting(3, 1)], paused={3}, capacity=None)
    assert (list(decision.grants), decision.recalls) == ([2], {1: False, 2: False})


JOBS = st.lists(
    st.tuples(st.integers(1, 10), st.none() | st.integers(0, 70), st.booleans()),
    min_size=1,
    max_size=3,
)


@given(JOBS, st.randoms(use_true_random=False))
def test_limits_never_add_up_to_more_than_the_gpu_and_every_job_keeps_stepping(jobs, random):
    claims = {
        job: Claim(job, 10, rest, infers, waits=True, extra_bytes=extra, leases=True)
        for job, (rest, extra, infers) in enumerate(jobs, 1)
    }
    stepped_at, recalled = dict.fromkeys(claims, 0), set()
    for tick in range(150):
        now = tick / 10
        late = (replace(c, is_overdue=c.job in recalled) for c in claims.values())
        decision = decide(100, list(late), (), now)
        assert not decision.stuck
        for job, ceiling in decision.trims.items():
            claims[job] = replace(claims[job], ceiling_bytes=ceiling)
        for job, ceiling in decision.grants.items():
            was = replace(claims[job], waits=False, since=now)
            claims[job] = replace(was, rest_bytes=was.used_bytes, ceiling_bytes=ceiling)
        # Inference here is never idle.
        recalled |= {job for job, when_idle in decision.recalls.items() if not when_idle}
        assert sum(claim.held_bytes for claim in claims.values()) <= 100
        for job, claim in claims.items():
            if not claim.waits:
                stepped_at[job] = now
            if job in recalled and (now > claim.since + 0.3 or random.random() < 0.5):
                recalled.remove(job)
                claims[job] = replace(claim, waits=True, ceiling_bytes=None, since=now)
            assert now - stepped_at[job] < 2 * PATIENCE_S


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
