"""Writes do not wait for the cache to be touched, and touching changes nothing."""

import threading

from moorage.history.host import Host
from tests.history.cases import KIB, MIB, history_with, noise, same
from tests.support import wait_for


def test_writes_land_before_any_page_is_touched_and_survive_the_touching(folder):
    may_touch = threading.Event()

    def touch_later(host, is_closed):
        may_touch.wait()
        host.touch_all(is_closed)

    sizes = [100, 3 * MIB, 300 * KIB, 5 * KIB] * 3
    with history_with(touch=touch_later)(folder, cache="32M") as history:
        host = history._engine.store.host
        for index, size in enumerate(sizes):
            # A strided one is written by stores, not by a system call.
            history.put(index, noise(index, size)[:: 1 + index % 2])
        assert host.touched_bytes == 0
        may_touch.set()
        wait_for(lambda: host.touched_bytes == host.size_bytes, "every page")
        for index, size in enumerate(sizes):
            assert same(history.get(index), noise(index, size)[:: 1 + index % 2])


def test_writes_that_race_the_toucher_are_whole_and_get_the_whole_cache(folder):
    fields = [noise(index, MIB) for index in range(4)]
    with history_with(touch=Host.touch_all)(folder, cache="64M", compress=False) as history:
        for index in range(64):
            history.put(index, fields[index % 4])
        store = history._engine.store
        assert all(store.host in e.rows[0].frame.copies for e in store.entries.values())
        assert all(same(history.get(index), fields[index % 4]) for index in history)
