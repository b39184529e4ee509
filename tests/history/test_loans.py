"""A borrower's answers to a lender that the test plays, one turn at a time."""

from collections import deque

import numpy as np
import pytest

import moorage
from moorage.history import calls, lending, post
from moorage.history.frames import DEVICE
from moorage.history.level import Level
from tests.history.cases import KIB, MIB, noise, same, unflushed
from tests.support import wait_for

LENDER = 1
SOON_S = 10


class StandInPost:
    """For MPI, on rank 0 of two."""

    rank, size, in_transit = 0, 2, 0
    is_busy, is_gathering = False, True

    def __init__(self):
        self.sent, self.inbox, self.table, self.data = [], deque(), None, b""

    def send(self, to, message, views=None):
        self.sent.append(type(message))

    def arrivals(self):
        while self.inbox:
            yield LENDER, self.inbox.popleft()

    def receive(self, origin, views, then):
        views[0][:] = self.data
        then()

    def finish_some(self):
        return False

    def gathered(self):
        table, self.table = self.table, None
        return table


class Borrower:
    """It has lent its one snapshot, and has no flusher before `flush`."""

    def __init__(self, history, start_flusher):
        self.engine, self.start_flusher = history._engine, start_flusher
        self.store = self.engine.store
        self.lending = lending.Lending(self.engine, None, ["node", "node"], "greedy")
        self.mail = self.lending._mail
        history.put(0, noise(0))
        with self.store.lock:
            # Or the frame would be held until the flusher is up.
            self.store.job_waits = True
            self.store.advance()
            (self.frame,) = self.engine.outflow.ready
        self.turn(has_overflow=True)
        self.turn(post.Held(self.frame.number))

    def turn(self, *messages, has_overflow=False):
        self.mail.inbox.extend(messages)
        if has_overflow:
            rest = 1e6, 1e9, 1e9, lending._RUNNING, False, 0
            self.mail.table = np.array([(64 * KIB, 0, *rest), (0, MIB, *rest)])
        self.lending._turn()

    def evict(self):
        with self.store.lock:
            self.store.host.remove(self.frame)

    def hand_back(self):
        self.mail.sent.clear()
        self.turn(post.Trouble(self.frame.number))
        self.wait_until_sent(post.Want)

    def answer(self, data):
        self.mail.data = data.tobytes()
        self.turn(post.Here(self.frame.number, data.nbytes))
        self.wait_until_sent(post.Release)

    def wait_until_sent(self, kind):
        wait_for(lambda: self.turn() or kind in self.mail.sent, kind.__name__, SOON_S)
        self.mail.sent.clear()

    def flush(self):
        self.start_flusher()
        calls.flush(self.engine, SOON_S)


@pytest.fixture
def borrower(folder, monkeypatch):
    monkeypatch.setattr(post, "Post", lambda comm: StandInPost())
    monkeypatch.setattr(lending.Lending, "_work", lambda self: None)
    with unflushed(folder, monkeypatch) as (history, start_flusher):
        history._engine.outflow.has_been_up = True
        yield Borrower(history, start_flusher)


def assert_is_durable(folder):
    with moorage.History(folder, readonly=True) as history:
        assert same(history.get(0), noise(0))


def test_a_frame_is_released_before_it_is_lent_again(borrower):
    borrower.turn(post.Trouble(borrower.frame.number), has_overflow=True)
    borrower.turn()
    assert borrower.mail.sent == [post.Lend, post.Release, post.Lend]


def test_a_handed_back_frame_is_asked_for_again_after_a_silence(borrower, folder):
    borrower.evict()
    borrower.hand_back()
    borrower.lending._silent_s = lending.SILENCE_S + 1
    wait_for(lambda: borrower.frame.fault, "the fetch to be given up")
    with borrower.store.lock:
        borrower.lending._silent_s = 0
        borrower.store.advance()
    borrower.wait_until_sent(post.Want)
    borrower.answer(noise(0))
    borrower.flush()
    assert_is_durable(folder)


def test_a_handed_back_frame_is_fetched_although_the_device_has_it(borrower, folder):
    store = borrower.store
    borrower.evict()
    with store.lock:
        store.device = device = Level(DEVICE, MIB, store.order)
        device.close = lambda timeout_s: None
        store.install(device, borrower.frame, [(0, 64 * KIB)])
    borrower.hand_back()
    borrower.answer(noise(0))
    borrower.flush()
    assert_is_durable(folder)


def test_a_frame_that_is_handed_back_damaged_is_named_and_not_waited_for(borrower):
    borrower.evict()
    borrower.hand_back()
    borrower.answer(noise(1))
    with pytest.raises(moorage.CheckpointError, match=r"snapshot 0 is lost.*other bytes"):
        borrower.flush()
