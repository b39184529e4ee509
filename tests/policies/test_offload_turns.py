from collections import Counter

import pytest

from moorage.policies.offload.turns import LEASE_S, QUANTUM_S, TAKE_S, Member, Queue

TICK_S = 0.005


def shares(holds, seconds=60):
    """Of the time, when each process (uid, how long it holds) asks again as soon as it can."""
    queue, held = Queue(), Counter()
    members = [Member(uid, pid, pid) for pid, (uid, _) in enumerate(holds)]
    holder, since = None, 0
    for member in members:
        queue.hear(member, "want", 0)
    for tick in range(round(seconds / TICK_S)):
        now = tick * TICK_S
        if holder and now - since >= holds[holder.pid][1]:
            assert queue.hear(holder, "given", now) and queue.hear(holder, "want", now)
            holder = None
        moves = queue.advance(now)
        if moves.lapse:
            assert queue.hear(holder, "given", now) and queue.hear(holder, "want", now)
        for member, word in moves.words:
            if word == "granted":
                holder, since = member, now
                queue.hear(member, "taken", now)
        held[holder.pid] += TICK_S / seconds
    return [held[member.pid] for member in members]


def test_many_processes_of_one_user_get_as_much_as_one_of_another():
    assert shares([(1, QUANTUM_S)] * 5 + [(2, QUANTUM_S)]) == pytest.approx(
        [0.1] * 5 + [0.5], abs=0.01
    )


@pytest.mark.parametrize("offenders", [[1], [2], [2] * 8], ids=["own", "another", "several"])
def test_holder_that_never_gives_back_costs_little_more_than_a_busy_one(offenders):
    honest, *_ = shares([(1, QUANTUM_S), *((uid, 1e9) for uid in offenders)])

    assert honest > 0.44


def test_on_a_slow_device_all_may_finish_their_transfers():
    queue, members = Queue(), [Member(1, 1, 1), Member(2, 2, 2)]
    for member in members:
        queue.hear(member, "want", 0)
    for turn in range(100):
        holder, now = members[turn % 2], turn * 0.4
        assert (holder, "granted") in queue.advance(now).words
        queue.hear(holder, "taken", now)
        assert not queue.advance(now + 0.4).lapse
        queue.hear(holder, "given", now + 0.4)
        queue.hear(holder, "want", now + 0.4)


@pytest.mark.parametrize(("words", "lease_s"), [(["taken"], LEASE_S), ([], TAKE_S)])
def test_lease_runs_only_while_another_waits(words, lease_s):
    queue, holder, waiter = Queue(), Member(1, 1, 1), Member(2, 2, 2)
    queue.hear(holder, "want", 0)
    assert queue.advance(0).due_at is None
    for word in words:
        queue.hear(holder, word, 0)
    queue.hear(waiter, "want", 100)

    assert queue.advance(100).words == [(holder, "wanted"), (waiter, "queued")]
    assert not queue.advance(100 + lease_s - 0.01).lapse
    moves = queue.advance(100 + lease_s)
    assert (moves.lapse.holder, moves.words) == (holder, [(waiter, "granted")])


def test_words_out_of_turn_are_refused():
    queue, member = Queue(), Member(1, 1, 1)

    heard = [queue.hear(member, word, 0) for word in ("given", "want", "want", "taken")]

    assert heard == [False, True, False, False]
