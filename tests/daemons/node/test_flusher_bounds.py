"""The node daemon's bounds on real flushers, whose limits are too long or large for a cluster."""

import contextlib
import os

import pytest

from moorage import config
from moorage.daemons.node import flushers as module
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.site import Site
from moorage.errors import MoorageError
from moorage.protocol.packets import Peer
from tests.support import wait_for

FIRST, SECOND, THIRD = (1, 0), (2, 0), (3, 0)
# Two running jobs' pools, and one victim's.
CONFIG = config.from_table(
    {
        "node": {"pool": "1M", "pool_per_node": "2M"},
        "flush_behind": {"mode": "enforce", "memory": "1M"},
    },
    "the test",
)
SITE = Site(lambda: CONFIG)


@pytest.fixture
def connect():
    """A flusher lives for as long as such a client is open."""
    peer = Peer(os.getpid(), os.getuid(), os.getgid())
    used = set()
    with contextlib.ExitStack() as stack:

        def connect(flushers, attempt):
            used.add(flushers)
            return stack.enter_context(flushers.connect(attempt, peer))

        yield connect
    for flushers in used:
        flushers.tend(set(), set())


def test_room_for_one_victim_is_promised_to_one_job_at_a_time(tmp_path, connect):
    flushers = Flushers(SITE, tmp_path)
    client = connect(flushers, FIRST)
    connect(flushers, SECOND)
    assert [flushers.may_flush_behind(job) for job in (FIRST, SECOND)] == [True, False]

    flushers.tend({SECOND}, held={FIRST})
    assert not flushers.may_flush_behind(SECOND)
    client.close()
    wait_for(lambda: flushers.tend({SECOND}, {FIRST}) or flushers.may_flush_behind(SECOND), "room")


def test_time_of_a_paced_flusher_runs_only_once_its_job_is_released(tmp_path, connect, monkeypatch):
    monkeypatch.setattr(module, "OUTLIVE_JOB_S", 0)
    flushers = Flushers(SITE, tmp_path)
    connect(flushers, FIRST)
    connect(flushers, SECOND)

    def is_ended(job, held):
        flushers.tend(set(), held)
        return flushers.flush_of(job) == "failed"

    wait_for(lambda: is_ended(SECOND, held={FIRST}), "the plain flusher to be killed")
    assert flushers.flush_of(FIRST) == "flushing"
    wait_for(lambda: is_ended(FIRST, held=set()), "the released one to be killed")


def test_restarted_daemon_counts_earlier_flushers_and_cannot_pace_them(tmp_path, connect):
    earlier = Flushers(SITE, tmp_path)
    connect(earlier, FIRST)
    connect(earlier, SECOND)
    (tmp_path / "torn").write_text('{"attem')
    flushers = Flushers(SITE, tmp_path)

    assert not flushers.may_flush_behind(FIRST)
    with pytest.raises(MoorageError, match="pool_per_node"):
        connect(flushers, THIRD)
