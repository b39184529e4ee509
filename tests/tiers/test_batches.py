"""T4, with a clock that the test keeps: the kernel takes a set time for each byte."""

from types import SimpleNamespace

import numpy as np
import pytest

from moorage.daemons.node.tiers import mover, pages
from moorage.policies.placement import Move
from moorage.policies.tiers import Tiers


@pytest.mark.parametrize(("is_huge", "mb_per_s"), [(False, 120), (False, 900), (True, 6000)])
def test_large_migration_goes_in_batches_of_about_20_ms(monkeypatch, is_huge, mb_per_s):
    calls_s, where = [], np.ones(1 << 19, np.int32)
    starts = np.arange(1024) * pages.BLOCK_BYTES

    def move(pid, addresses, node, shared):
        count = 512 if is_huge else 1
        where[(addresses // 4096)[:, None] + np.arange(count)] = node
        calls_s.append(len(addresses) * count / 256 / mb_per_s)
        return np.full(len(addresses), node, np.int32)

    monkeypatch.setattr(pages, "move", move)
    monkeypatch.setattr(pages, "nodes_of", lambda pid, addresses: where[addresses // 4096])
    clock = SimpleNamespace(monotonic=lambda: sum(calls_s), thread_time=lambda: sum(calls_s))
    monkeypatch.setattr(mover, "time", clock)
    space = SimpleNamespace(pid=0, owner=None, starts=starts, ends=starts + pages.BLOCK_BYTES)
    space.is_huge, space.is_private = np.full(1024, is_huge), np.ones(1024, bool)
    space.moved = lambda *_: None
    moves = [Move(0, block, 1, 0, pages.BLOCK_BYTES, "hot") for block in range(1024)]
    told = []
    mover.Mover(lambda _, __, counts: told.append(counts.promoted)).carry_out(
        moves, [space], Tiers({}, ((0,), (1,))), {0: 1 << 40, 1: 0}, 60
    )
    assert (where.any(), sum(told)) == (False, 2 << 30)
    assert max(calls_s) < 0.04
    assert np.quantile(calls_s, 0.8) == pytest.approx(0.02, rel=0.15)
