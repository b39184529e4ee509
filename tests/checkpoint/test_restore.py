"""How a restore moves its bytes: within the pool's size, and reading little twice."""

import gc
import os

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorage
from moorage import CheckpointError
from moorage.checkpoint.readers import in_turn
from tests.checkpoint.jobs import checkpoints, flip_byte
from tests.checkpoint.states import restore, save

MIB = 1 << 20


def numbered(sizes):
    return {at: np.arange(size // 4, dtype="u4") + at for at, size in enumerate(sizes)}


@pytest.mark.parametrize("pool", ["64K", "20M", "1G"])
def test_new_and_held_arrays_that_share_chunks_come_back_whole_and_apart(folder, pool):
    sizes = [9 * MIB + 64, 4096, 300 << 10, 5 * MIB, 12, MIB + 4, 125 * MIB, 7 * MIB, 3 * MIB]
    saved = numbered(sizes)
    save(folder, 1, saved | {"tied": saved[3]})
    state = {at: np.zeros_like(saved[at]) for at in (1, 3, 8)}
    with moorage.Checkpointer(folder, pool=pool) as ckpt:
        ckpt.restore(state)
    assert np.array_equal(state.pop("tied"), saved[3])
    assert {state[at].ctypes.data % 64 for at in (0, 2, 4, 5, 6, 7)} == {0}
    # The pages of one that dies go back to the kernel, and its neighbours' must not.
    while state:
        assert all(np.array_equal(state[at], saved[at]) for at in state)
        state.pop(sorted(state)[len(state) // 2]).fill(0)


def test_memory_of_a_loaded_array_is_freed_while_its_neighbours_live(folder):
    save(folder, 1, numbered([MIB, 60 * MIB, MIB]))
    loaded, process = moorage.load(folder), psutil.Process()
    before = process.memory_info().rss
    del loaded[1]
    assert before - process.memory_info().rss > 55 * MIB


@pytest.mark.parametrize("held", ["all", "none", "every other", "strided"])
def test_restore_needs_no_more_memory_than_the_pool(folder, start, held):
    save(folder, 1, numbered([3 * MIB] * 64))
    source = """
        def status(field):
            return int(open("/proc/self/status").read().split(field)[1].split()[0]) << 10
        count, stride = 3 << 18, 2 if sys.argv[2] == "strided" else 1
        held = {"none": (), "every other": range(0, 64, 2)}.get(sys.argv[2], range(64))
        state = {at: np.ones(count * stride, "u4")[::stride] for at in held}
        with moorage.Checkpointer(folder, pool="64M") as ckpt:
            before = status("VmRSS:")
            ckpt.restore(state)
            tell("extra", status("VmHWM:") - before - (64 - len(held)) * 4 * count)
        assert all(np.array_equal(state[at], np.arange(count) + at) for at in range(64))
    """
    (extra,) = start(source, folder, held).finish().told("extra")
    assert int(extra) < 1.1 * 64 * MIB


@pytest.mark.parametrize(("pool", "times"), [("1G", 1), ("32M", 2)])
def test_state_is_read_once_if_the_pool_can_hold_it_and_else_at_most_twice(folder, pool, times):
    save(folder, 1, saved := numbered([MIB] * 64))
    size_bytes = (checkpoints(folder)[0] / "rank-00000.safetensors").stat().st_size
    with moorage.Checkpointer(folder, pool=pool) as ckpt:
        ckpt.restore({at: np.zeros_like(saved[at]) for at in reversed(saved)})
        assert (times - 1) * size_bytes < ckpt.restored_from["shared"] <= times * size_bytes


def test_small_arrays_put_together_from_several_files_do_not_reread_them(folder, start):
    source = """
        piece = lambda at: np.full((512, 2), 10 * at + rank)
        with moorage.Checkpointer(folder, comm=comm, pool="1M") as ckpt:
            ckpt.save(1, {n: moorage.Shard(piece(n), (512, 6), (0, 2 * rank)) for n in range(400)})
    """
    start(source, folder, ranks=3).finish()
    state = {at: np.zeros((512, 6), int) for at in range(400)}
    with moorage.Checkpointer(folder, pool="4M") as ckpt:
        ckpt.restore(state)
        assert ckpt.restored_from["shared"] < 2.1 * sum(each.nbytes for each in state.values())
    assert all((state[at] == np.repeat([0, 1, 2], 2) + 10 * at).all() for at in state)


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(1, 3), st.integers(0, 6))
def test_reading_ahead_gives_each_chunk_in_its_turn_however_few_are_kept(turns, threads, kept):
    class Disk:
        def read(self, chunk, room):
            reads.append(chunk)
            room[:] = chunk[1]
            return room

    reads = []
    stream = in_turn(Disk(), [("file", turn) for turn in turns], threads, 4096, kept)
    assert [int(data[0]) for data in stream] == turns
    if kept >= len(set(turns)):
        assert len(reads) == len(set(turns))


def test_checkpoint_that_goes_bad_between_its_two_readings_is_an_error(folder):
    class Vandal(moorage.Block):
        def write(self, start, data):
            if not start:
                flip_byte(checkpoints(folder)[0] / "rank-00000.safetensors", -1)

    save(folder, 1, {"x": np.ones(MIB // 8)}, pool="64K")
    with (
        moorage.Checkpointer(folder, pool="64K") as ckpt,
        pytest.raises(CheckpointError, match=r"partly filled: .* fails its checksum"),
    ):
        ckpt.restore({"x": Vandal([MIB // 8], float)})
    assert gc.get_threshold()[0] < 10_000


def test_file_system_without_direct_reads_is_read_all_the_same(folder, monkeypatch):
    def refusing(path, flags, *rest, real=os.open, **options):
        if flags & os.O_DIRECT:
            raise OSError(22, "Invalid argument")
        return real(path, flags, *rest, **options)

    save(folder, 1, saved := numbered([5 * MIB + 4]))
    monkeypatch.setattr(os, "open", refusing)
    restore(folder, state := {})
    assert np.array_equal(state[0], saved[0])
