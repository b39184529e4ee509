"""The mover, with a kernel whose speed and whose moment of a process's exit the test sets."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from moorage.daemons.node.tiers import mover, pages
from moorage.daemons.node.tiers.pages import BLOCK_BYTES
from moorage.policies.placement import Move
from moorage.policies.tiers import Tiers


class Kernel:
    """Two processes of 1 GiB each, on node 1."""

    only_seem_huge = ()

    def __init__(self, monkeypatch, is_huge, mb_per_s, exits_at=None):
        self.is_huge, self.mb_per_s, self.exits_at = is_huge, mb_per_s, exits_at
        self.calls_s, self.where, self.ended = [], np.ones((2, 1 << 18), np.int32), []
        monkeypatch.setattr(pages, "move", self.move)
        monkeypatch.setattr(pages, "nodes_of", lambda pid, at: self.where[pid, at // 4096])
        now = partial(sum, self.calls_s)
        monkeypatch.setattr(mover, "time", SimpleNamespace(monotonic=now, thread_time=now))

    def move(self, pid, addresses, node, shared):
        if pid == 0 and len(self.calls_s) == self.exits_at:
            raise ProcessLookupError
        count = 512 if self.is_huge and pid not in self.only_seem_huge else 1
        self.where[pid, (addresses // 4096)[:, None] + np.arange(count)] = node
        self.calls_s.append(len(addresses) * count / 256 / self.mb_per_s)
        return np.full(len(addresses), node, np.int32)

    def space(self, pid):
        starts = np.arange(512) * BLOCK_BYTES
        return SimpleNamespace(
            pid=pid,
            owner=None,
            starts=starts,
            ends=starts + BLOCK_BYTES,
            is_huge=np.full(512, self.is_huge),
            is_private=np.ones(512, bool),
            moved=lambda *_: None,
            has_ended=partial(self.ended.append, pid),
        )

    def promote_all(self):
        """Returns the bytes that were counted."""
        moves = [Move(pid, at, 1, 0, BLOCK_BYTES, "hot") for pid in (0, 1) for at in range(512)]
        spaces, told = [self.space(0), self.space(1)], []
        carrier = mover.Mover(lambda _, __, counts: told.append(counts.promoted), self.room)
        carrier.carry_out(moves, spaces, Tiers({}, ((0,), (1,))), 60)
        return sum(told)

    def room(self):
        return {0: 1 << 40, 1: 0}


@pytest.mark.parametrize(("is_huge", "mb_per_s"), [(False, 120), (False, 900), (True, 6000)])
def test_large_migration_goes_in_batches_of_about_20_ms(monkeypatch, is_huge, mb_per_s):
    """T4."""
    kernel = Kernel(monkeypatch, is_huge, mb_per_s)
    assert (kernel.promote_all(), kernel.where.any()) == (2 << 30, False)
    assert max(kernel.calls_s) < 0.04
    assert np.quantile(kernel.calls_s, 0.85) == pytest.approx(0.02, rel=0.25)


def test_process_that_exits_mid_move_holds_up_no_other(monkeypatch):
    kernel = Kernel(monkeypatch, True, 500, exits_at=3)
    assert (kernel.promote_all(), kernel.ended) == (1 << 30, [0])
    assert (kernel.where[0].any(), kernel.where[1].any()) == (True, False)


def test_room_that_a_job_takes_meanwhile_is_not_moved_into(monkeypatch):
    kernel = Kernel(monkeypatch, True, 500)
    kernel.room = lambda: {0: 0 if kernel.calls_s else 1 << 40, 1: 0}
    assert 0 < kernel.promote_all() < 100 << 20


def test_small_pages_that_were_taken_for_huge_make_no_later_batch_long(monkeypatch):
    kernel = Kernel(monkeypatch, True, 500)
    kernel.only_seem_huge = (0,)
    assert kernel.promote_all() == 2 << 30
    assert max(kernel.calls_s) < 0.03
