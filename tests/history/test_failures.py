"""Kills, full disks and damage: what is durable stays, and the job is told."""

import errno
import functools
import gc
import itertools
import json
import linecache
import os
import random
import shutil
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moorage
from moorage.checkpoint import providers
from moorage.checkpoint.frames.files import line_of, text_of
from moorage.history import codec, journal, splitting
from moorage.policies.history import batching
from moorage.protocol import history as wire
from tests.checkpoint.jobs import flip_byte, flushers_of
from tests.history.cases import (
    KIB,
    history_with,
    noise,
    own_flusher,
    same,
    segments,
    smooth,
    stalled,
    unflushed,
)
from tests.support import require, wait_for

SAMPLE = Path(__file__).with_name("format-1")


def snapshot(index):
    return (noise, smooth)[index % 2](index, (3, 40, 300)[index % 3] * KIB)


def written(folder, count=6):
    with moorage.History(folder, cache="1M", compress=False) as history:
        for index in range(count):
            history.put(index, noise(index))
            history.flush()


def test_after_a_kill_of_job_and_flusher_all_up_to_the_last_durable_is_there(folder, start):
    source = """
        def snapshot(index):
            size = (3, 40, 300)[index % 3] << 10
            if index % 2:
                return (np.arange(size // 4) // 50 + index).astype(np.float32)
            return np.frombuffer(np.random.default_rng(index).bytes(size), np.uint8)
        with moorage.History(folder, "1M", levels=sys.argv[2:]) as history:
            for index in range(len(history), 10**6):
                history.put(index, snapshot(index))
                tell("durable", history.last_durable or 0)
        """
    draw, count = random.Random(0), 0
    for levels in [], [folder.with_name("local")], []:
        job, goal = start(source, folder, *levels), count + draw.randint(5, 40)
        wait_for(lambda j=job, g=goal: int((j.told("durable") or [0])[-1]) > g, "progress")
        job.process.send_signal(signal.SIGSTOP)
        job.end()
        with moorage.History(folder, readonly=True) as history:
            count = len(history)
            assert list(history) == list(range(count))
            assert history.last_durable == count - 1 >= int(job.told("durable")[-1])
            assert all(same(history.get(index), snapshot(index)) for index in history)


def test_the_node_daemons_flusher_finishes_what_a_killed_job_gave_it(folder, start, daemon):
    job = start(
        """
        history = moorage.History(folder, "1M", compress=False)
        history.put(0, np.zeros(9))
        history.flush()
        tell("ready")
        while not os.path.exists(folder + ".go"):
            time.sleep(0.01)
        for index in range(1, 9):
            history.put(index, np.full(1 << 13, index))
        while len(history._engine.outflow._sent) < 8:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        folder,
    )
    job.wait_until_told("ready")
    assert not flushers_of(job.process.pid)
    daemon.flusher.send_signal(signal.SIGSTOP)
    Path(f"{folder}.go").touch()
    job.finish(status=-signal.SIGKILL)
    daemon.flusher.send_signal(signal.SIGCONT)
    with moorage.History(folder, "1M") as history:
        assert [history.get(index)[-1] for index in history] == list(range(9))


def test_a_cache_beyond_the_sites_bound_gets_a_flusher_inside_the_job(folder, daemon, capfd):
    with moorage.History(folder, cache="6M") as history:
        history.put(0, noise(0))
    assert "does not fit in half of the site's pool" in capfd.readouterr().err
    assert segments(folder)


def test_a_flusher_that_dies_is_replaced_and_nothing_is_lost(folder, tmp_path):
    with moorage.History(folder, "1M", levels=[(tmp_path / "local", "1M")]) as history:
        for index in range(60):
            history.put(index, snapshot(index))
            if index == 20:
                own_flusher(history).kill()
        with stalled(history) as flusher:
            history.put(60, noise(60, KIB))
            history.drop(0)
            flusher.kill()
    with moorage.History(folder) as history:
        assert list(history) == list(range(1, 61))
        assert all(same(history.get(index), snapshot(index)) for index in range(1, 60))


def test_a_replaced_snapshot_stands_until_the_new_one_is_durable(folder, tmp_path):
    written(folder, 2)
    with moorage.History(folder, "1M") as history, stalled(history):
        history.put(0, smooth(0))
        shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".moorage"))
    for place, wanted in (tmp_path / "copy", noise(0)), (folder, smooth(0)):
        for _ in range(2):
            with moorage.History(place) as history:
                assert same(history.get(0), wanted)


def test_a_drop_is_not_durable_before_the_put_that_came_before_it(folder, tmp_path, monkeypatch):
    may_pack, pack = threading.Event(), codec.pack
    monkeypatch.setattr(codec, "pack", lambda *given: may_pack.wait() and pack(*given))
    written(folder, 1)
    with history_with(choose=lambda *_: "compress")(folder, "1M") as history:
        for index in range(1, 4):
            history.put(index, smooth(index))
            history.drop(index - 1)
        ledger = history._engine.ledger
        wait_for(lambda: not history._engine.filling.drafts, "the frames to be sealed")
        own_flusher(history)
        with history._engine.store.lock:
            history._engine.outflow.send_notes()
        wait_for(lambda: not (ledger._void or ledger.unanswered), "what can be committed to be")
        shutil.copytree(folder, tmp_path / "killed")
        may_pack.set()
    for place, left in (tmp_path / "killed", [0]), (folder, [3]):
        with moorage.History(place, readonly=True) as history:
            assert list(history) == left
            history.get(left[0])


@pytest.mark.parametrize(
    ("code", "dropped"), [(errno.EIO, []), (errno.ENOSPC, [0]), (errno.EDQUOT, [0])]
)
def test_only_on_a_full_disk_does_a_drop_pass_a_put_that_has_failed(
    folder, monkeypatch, code, dropped
):
    with unflushed(folder, monkeypatch) as (history, _):
        engine = history._engine
        engine.outflow.hear(wire.Ready(wire.VERSION))
        for index in range(2):
            history.put(index, noise(index))
        history.drop(0)
        with engine.store.lock:
            engine.store.advance()
            engine.outflow.hear(wire.Failed(max(engine.outflow._sent), os.strerror(code)))
            engine.outflow.send_notes()
            notes = [note for note, _ in engine.ledger.unanswered.values()]
        assert [index for note in notes for index, _ in note.dropped] == dropped


@pytest.mark.parametrize("size_bytes", [KIB, 64 * KIB, 150 * KIB])
def test_a_put_or_a_drop_can_be_interrupted_at_any_line(folder, size_bytes):
    def interrupted(call, lines):
        def trace(frame, event, argument):
            nonlocal lines
            # Leaving a `with` block on a lock is one step for a signal, and a line for a tracer.
            is_exit = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and not is_exit and (lines := lines - 1) == 0:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(("filling.py", "calls.py")) else None

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    with moorage.History(folder, "1M") as history:
        for lines in range(1, 110):
            history.put(3 * lines, noise(3 * lines, size_bytes))
            value = noise(3 * lines + 1, size_bytes)
            interrupted(functools.partial(history.put, 3 * lines + 1, value), lines)
            history.put(3 * lines + 2, noise(3 * lines + 2, size_bytes))
            interrupted(functools.partial(history.drop, 3 * lines + 2), lines % 12)
        history.flush()
    with moorage.History(folder, "1M") as history:
        assert set(history) >= set(range(3, 330, 3))
        assert all(same(history.get(index), noise(index, size_bytes)) for index in history)


def test_a_get_that_is_interrupted_at_any_call_leaves_its_frames_as_they_were(folder):
    def interrupted(steps):
        def profile(frame, event, argument):
            nonlocal steps
            # A signal handler runs as a function begins, and as a built-in one returns.
            if event in ("call", "c_return") and (steps := steps - 1) == 0:
                raise KeyboardInterrupt

        # A finalizer would swallow the interrupt.
        gc.disable()
        sys.setprofile(profile)
        try:
            reading.read(store.entries[0], block)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
            gc.enable()
        return False

    value = noise(0, 128 * KIB)
    with moorage.History(folder, "1M", compress=False) as history:
        history.put(0, value)
        history.flush()
        store, reading = history._engine.store, history._engine.reading
        block = providers.block_for(np.empty_like(value))
        for steps in itertools.takewhile(interrupted, itertools.count(1)):
            # Below 0, a frame could be evicted during a read; above, it never is.
            assert [row.frame.pins for row in store.entries[0].rows] == [0, 0], steps
            assert not any(row.frame.is_wanted for row in store.entries[0].rows), steps
            assert same(history.get(0), value)
        assert steps > 20


def test_a_get_that_is_interrupted_as_it_splits_a_batch_costs_no_snapshot(folder, monkeypatch):
    def first_part_only(starts, at):
        if at:
            raise KeyboardInterrupt
        return 1

    monkeypatch.setattr(batching, "should_grow", lambda *_: True)
    monkeypatch.setattr(splitting, "bisect", SimpleNamespace(bisect_right=first_part_only))
    with moorage.History(folder, "16M", compress=False) as history:
        for index in range(3):
            history.put(index, noise(index))
        history.flush()
        with pytest.raises(KeyboardInterrupt):
            history.get(2)
        history.drop(0)
    monkeypatch.undo()
    with moorage.History(folder, readonly=True) as history:
        assert all(same(history.get(index), noise(index)) for index in (1, 2))


def test_a_fault_in_a_background_thread_reaches_the_job(folder, monkeypatch):
    monkeypatch.setattr(codec, "pack", lambda *_: 1 / 0)
    with (
        pytest.raises(moorage.CheckpointError, match="in the background: ZeroDivisionError"),
        history_with(choose=lambda *_: "compress")(folder, "1M") as history,
    ):
        history.put(0, smooth(0))


def test_on_a_full_disk_the_job_is_told_keeps_its_snapshots_and_can_go_on(folder, start):
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    wrapper = ["unshare", *as_root, "--mount", "sh", "-c", mount, folder]
    require(shutil.which("unshare"), "unshare")
    job = start(
        """
        def noise(index):
            return np.frombuffer(np.random.default_rng(index).bytes(16 << 10), np.uint8)
        open(folder + "/ballast", "wb").write(bytes(1500 << 10))
        history = moorage.History(folder + "/h", "256K", levels=[folder + "/level"])
        try:
            for index in range(999):
                history.put(index, noise(index))
        except moorage.CheckpointError as error:
            tell("put", error)
        try:
            history.close()
        except moorage.CheckpointError as error:
            tell("close", error)
        assert all((history.get(i) == noise(i)).all() for i in range(index))
        os.remove(folder + "/ballast")
        history.close()
        with moorage.History(folder + "/h") as history:
            assert list(history) == list(range(index))
            assert all((history.get(i) == noise(i)).all() for i in history)
        """,
        folder,
        wrapper=wrapper,
    ).finish()
    told = [f"cannot write to {folder}/h: No space left on device"]
    assert job.told("put") == job.told("close") == told


def test_a_job_that_raises_or_never_closes_still_flushes(folder, start):
    source = """
        with moorage.History(folder + "/raised") as history:
            history.put(0, np.arange(5))
            other = moorage.History(folder + "/open")
            other.put(0, np.arange(5))
            if not os.fork():
                try:
                    other.get(0)
                except moorage.CheckpointError as error:
                    tell("child", error)
                sys.exit()
            os.wait()
            1 / 0
        """
    job = start(source, folder).finish(status=1)
    assert "belongs to the process that made it" in job.told("child")[0]
    for name in "raised", "open":
        with moorage.History(folder / name, readonly=True) as history:
            assert same(history.get(0), np.arange(5))


def test_a_writer_whose_folder_is_taken_away_is_told(folder):
    history = moorage.History(folder)
    own_flusher(history)
    shutil.rmtree(folder / ".moorage")
    with pytest.raises(moorage.CheckpointError, match="taken over the folder"), history:
        history.put(0, noise(0))


def test_a_damaged_frame_costs_its_own_snapshot_alone(folder):
    written(folder)
    flip_byte(segments(folder)[0], 2 * 64 * KIB + 5)
    os.truncate(segments(folder)[0], 5 * 64 * KIB + 100)
    with moorage.History(folder) as history:
        history.hint(range(6))
        assert all(same(history.get(index), noise(index)) for index in (0, 1, 3, 4))
        with pytest.raises(
            moorage.CheckpointError, match=r"snapshot 2: frames.*fails its checksum"
        ):
            history.get(2)
        with pytest.raises(moorage.CheckpointError, match=r"snapshot 5: frames.*the file ends"):
            history.get(5)


def test_a_torn_last_line_is_a_kill_and_any_other_bad_line_is_damage(folder, capfd):
    written(folder)
    (index,) = folder.glob("index-*")
    whole = index.read_bytes()
    index.write_bytes(whole[:-9])
    with moorage.History(folder, readonly=True) as history:
        assert list(history) == [0, 1, 2, 3, 4]
    assert not capfd.readouterr().err
    for offset, line, left in (len(whole) // 2, 4, [0, 1, 3, 4, 5]), (-9, 7, [0, 1, 2, 3, 4]):
        index.write_bytes(whole)
        flip_byte(index, offset)
        with pytest.raises(moorage.CheckpointError, match=f"damaged in line {line}; readonly=True"):
            moorage.History(folder)
        with moorage.History(folder, readonly=True) as history:
            assert list(history) == left
        assert "some snapshots are missing" in capfd.readouterr().err
    index.unlink()
    with pytest.raises(moorage.CheckpointError, match="frames but no index"):
        moorage.History(folder)
    assert segments(folder)


def test_a_frame_after_a_missing_one_does_not_count(folder):
    written(folder)
    (index,) = folder.glob("index-*")
    lines = index.read_bytes().splitlines(keepends=True)
    index.write_bytes(b"".join(lines[:3] + lines[4:]))
    with moorage.History(folder) as history:
        assert list(history) == [0, 1]
        history.put(2, smooth(2))
    with moorage.History(folder) as history:
        assert list(history) == [0, 1, 2]
        assert same(history.get(2), smooth(2))


@pytest.mark.parametrize("length", [KIB, 128 * KIB])
def test_a_snapshot_whose_size_is_not_that_of_its_shape_is_named(folder, length):
    written(folder, 2)
    (index,) = folder.glob("index-*")
    *lines, last = index.read_bytes().splitlines(keepends=True)
    commit = json.loads(text_of(last))
    commit["frames"][0]["contents"]["forms"][0][2] = [length]
    index.write_bytes(b"".join([*lines, line_of(commit)]))
    with moorage.History(folder, readonly=True) as history:
        for out in None, np.empty(length, np.uint8):
            with pytest.raises(moorage.CheckpointError, match=rf"snapshot 1: .*\({length},\)"):
                history.get(1, out)
        assert same(history.get(0), noise(0))


def test_a_newer_format_is_named_and_left_alone(folder):
    folder.mkdir()
    (folder / "index-000001").write_bytes(line_of(journal.Header(journal.FORMAT, 2)))
    with pytest.raises(moorage.CheckpointError, match="version 2, and this Moorage reads up to"):
        moorage.History(folder)


def test_the_sample_of_version_1_opens_whole(folder):
    shutil.copytree(SAMPLE, folder)
    for _ in range(2):
        with moorage.History(folder, cache="64K") as history:
            assert list(history) == [0, 1, 2, 4, 6, 7]
            assert same(history.get(0), np.arange(6, dtype=np.int16).reshape(2, 3))
            assert same(history.get(1), smooth(1, 40 * KIB))
            assert history.get(2)["name"] == "é"
            assert same(history.get(2)["u"][0], np.array([1.5, np.inf]))
            assert same(history.get(4), np.array(True))
            assert all(same(history.get(index), smooth(index)) for index in (7, 6))
