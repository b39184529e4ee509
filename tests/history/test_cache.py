"""Hints, levels and drops: what is where, and who fetches it."""

import os
import random
import statistics

import numpy as np
import pytest

import moorage
from moorage.checkpoint.frames import files
from moorage.history.sources import Sources
from moorage.history.space import Space
from moorage.policies.history import batching
from tests.history.cases import (
    KIB,
    MIB,
    assert_holds_nothing,
    cached,
    count_loads,
    disk_bytes,
    history_with,
    noise,
    same,
    segments,
    stalled,
)
from tests.support import wait_for

# With a cache of 1M, a frame each, and 16 of them fit.
COUNT = 80
SHUFFLED = random.Random(0).sample(range(COUNT), COUNT)


def filled(folder, **options):
    history = moorage.History(folder, cache="1M", **options)
    for index in range(COUNT):
        history.put(index, noise(index))
    history.flush()
    return history


@pytest.mark.parametrize("order", [range(COUNT)[::-1], SHUFFLED], ids=["reverse", "irregular"])
def test_with_a_hint_the_job_fetches_nothing_and_nothing_is_fetched_twice(
    folder, monkeypatch, order
):
    loads = count_loads(monkeypatch)
    with filled(folder) as history:
        history.hint(order)
        wait_for(lambda: cached(history) == set(order[:16]), "the first 16")
        for index in order:
            wait_for(lambda index=index: index in cached(history), "the next")
            assert same(history.get(index), noise(index))
    assert COUNT - 16 <= len(loads) <= COUNT
    assert {thread for _, thread in loads} == {"moorage-prefetch"}


def test_without_a_hint_the_oldest_goes_and_with_one_the_hinted_stay(folder, monkeypatch):
    loads, loop = count_loads(monkeypatch), list(range(18)) * 3
    with filled(folder) as history:
        for index in loop:
            history.get(index)
        assert len(loads) == len(loop)
        assert {thread for _, thread in loads} == {"MainThread"}
    with moorage.History(folder, cache="1M") as history:
        history.hint([0, 1, 2])
        wait_for(lambda: cached(history) == {0, 1, 2}, "the hinted")
        for index in range(20, 60):
            history.get(index)
        assert cached(history) >= {0, 1, 2}


def test_a_hint_given_before_the_puts_keeps_what_is_read_first(folder):
    with moorage.History(folder, cache="1M") as history:
        history.hint(range(COUNT))
        for index in range(COUNT):
            history.put(index, noise(index))
            if index % 8 == 7:
                # Not by a flush, which would let prefetch put things right.
                wait_for(lambda index=index: history.last_durable == index, "the flusher")
        assert cached(history) >= set(range(8))


def test_prefetch_follows_a_job_that_has_left_its_hint(folder):
    with filled(folder) as history:
        history.hint(range(COUNT))
        history.get(70)
        wait_for(lambda: cached(history) >= set(range(15)), "one stray read to change nothing")
        history.get(40)
        history.get(42)
        wait_for(lambda: cached(history) >= set(range(43, 58)), "prefetch to move on")


@pytest.mark.parametrize("is_hinted", [True, False])
@pytest.mark.parametrize("packs", [True, False])
def test_a_batch_is_fetched_whole_in_order_and_in_parts_out_of_order(
    folder, tmp_path, monkeypatch, is_hinted, packs
):
    def small(index):
        return np.concatenate([noise(index, 20_000), np.zeros(20_000, np.uint8)])

    def read(order):
        sizes.clear()
        history.hint(order if is_hinted else [])
        assert all(same(history.get(index), small(index)) for index in order)
        return list(sizes)

    sizes, load = [], Sources.load
    monkeypatch.setattr(Sources, "load", lambda s, f, v: sizes.append(f.raw_bytes) or load(s, f, v))
    # However slow this machine is, only a full batch is sealed.
    monkeypatch.setattr(batching, "should_grow", lambda *_: True)
    varied = history_with(choose=lambda *_: "compress" if packs else "raw")
    with varied(folder, "16M", levels=[(tmp_path / "local", "30M")]) as history:
        for index in range(1200):
            history.put(index, small(index))
        history.flush()
        assert statistics.median(read(range(400))) > 900 * KIB
        assert statistics.median(read(range(450, 900, 29))) < 400 * KIB
        read(random.Random(0).sample(range(1200), 300))
        for index in history:
            history.drop(index)
        assert_holds_nothing(history)


def test_a_local_level_takes_what_the_shared_folder_has_not(folder, tmp_path, monkeypatch):
    loads = count_loads(monkeypatch)
    with filled(folder, levels=[(tmp_path / "local", "2M")]) as history:
        assert len(cached(history, "disk")) == 32
        history.hint(range(COUNT))
        wait_for(lambda: cached(history, "disk") == set(range(16, 48)), "the next 32 on the disk")
        loads.clear()
        for index in range(8):
            assert same(history.get(index), noise(index))
        wait_for(lambda: cached(history) >= set(range(8, 23)), "the host to follow")
        assert [source for source, _ in loads].count("disk") >= 7
    assert not os.listdir(tmp_path / "local")


def test_a_level_that_gives_back_other_bytes_is_passed_over(folder, tmp_path, capfd):
    with filled(folder, levels=[(tmp_path / "local", "4M")]) as history:
        os.ftruncate(history._engine.store.disks[0].fd, 0)
        os.ftruncate(history._engine.store.disks[0].fd, 4 * MIB)
        history.put(COUNT, noise(COUNT))
        assert all(same(history.get(index), noise(index)) for index in reversed(history))
    assert capfd.readouterr().err.count("gave back other bytes than it took") == 1


def test_what_is_dropped_before_its_turn_is_never_written(folder, tmp_path):
    with moorage.History(folder, "1M", levels=[(tmp_path / "local", "64K")]) as history:
        # The level takes one frame, so the others wait.
        with stalled(history):
            for index in range(12):
                history.put(index, noise(index))
            assert all(same(history.get(i, drop=True), noise(i)) for i in range(11))
            assert history.last_durable is None
        history.flush()
        assert history.last_durable == 11
        assert disk_bytes(folder) <= 2 * 64 * KIB
    with moorage.History(folder) as history:
        assert list(history) == [11]


def test_a_cache_full_of_unflushed_frames_still_serves_reads(folder):
    with filled(folder) as history, stalled(history):
        for index in range(COUNT, COUNT + 16):
            history.put(index, noise(index))
        assert all(same(history.get(index), noise(index)) for index in (0, 1, COUNT + 3))


def test_dropped_and_replaced_snapshots_give_their_disk_space_back(folder):
    count = files._FIRST_SEGMENT_BYTES // (2 * MIB) + 4
    with moorage.History(folder, cache="32M", compress=False) as history:
        field = noise(0, 2 * MIB)
        for index in range(count):
            history.put(index, field)
        history.flush()
        first, _ = segments(folder)
        for index in range(count):
            history.drop(index) if index % 2 else history.put(index, noise(index, KIB))
        history.flush()
        assert not first.exists()
        for index in history:
            history.drop(index)
        assert_holds_nothing(history)
    assert not segments(folder)


def test_space_never_gives_a_byte_twice_and_comes_back_whole():
    draw, space, held = random.Random(0), Space(), []
    space.give([(0, 1000)])
    for _ in range(2000):
        size = draw.randint(1, 90)
        if extents := draw.random() < 0.55 and space.take(size):
            assert sum(length for _, length in extents) == size
            held.append(extents)
        elif held:
            space.give(held.pop(draw.randrange(len(held))))
        taken = [at for each in held for start, n in each for at in range(start, start + n)]
        assert len(taken) == len(set(taken)) == 1000 - space.free_bytes
    for extents in held:
        space.give(extents)
    assert space.take(1000) == [(0, 1000)]
