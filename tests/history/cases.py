"""Snapshots that can be checked from their index, and ways to look into and hold up a history."""

import contextlib
import threading
from functools import partial

import numpy as np
import psutil

import moorage
from moorage.history.engine import Methods
from moorage.history.link import Link
from moorage.history.sources import Sources
from tests.checkpoint.jobs import flushers_of
from tests.support import wait_for

KIB, MIB = 1 << 10, 1 << 20


def noise(index, size_bytes=64 * KIB):
    return np.frombuffer(np.random.default_rng(index).bytes(size_bytes), np.uint8)


def smooth(index, size_bytes=64 * KIB):
    return (np.arange(size_bytes // 4) // 50 + index).astype(np.float32)


def same(found, wanted):
    return (found.dtype, found.shape, found.tobytes()) == (
        wanted.dtype,
        wanted.shape,
        wanted.tobytes(),
    )


def history_with(**methods):
    return type("Varied", (moorage.History,), {"_methods": Methods(**methods)})


def segments(folder):
    return sorted(folder.glob("frames-*"))


def disk_bytes(folder):
    return sum(path.stat().st_size for path in segments(folder))


def cached(history, level="host"):
    """The indices whose every frame is at that level."""
    store = history._engine.store
    level = store.disks[0] if level == "disk" else getattr(store, level)
    with store.changed:
        entries = store.entries.items()
        return {key for key, entry in entries if all(level in r.frame.copies for r in entry.rows)}


def own_flusher(history):
    wait_for(lambda: history._engine.outflow.is_up, "the flusher")
    return max(flushers_of(), key=lambda process: (process.create_time(), process.pid))


@contextlib.contextmanager
def stalled(history):
    flusher = own_flusher(history)
    flusher.suspend()
    try:
        yield flusher
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            flusher.resume()


@contextlib.contextmanager
def unflushed(folder, monkeypatch):
    """A history with no flusher, and the call that starts one. It ends without a flush."""
    starts, start = [], Link.start
    monkeypatch.setattr(Link, "start", lambda *given: starts.append(partial(start, *given)))
    history = moorage.History(folder, "1M", compress=False)
    try:
        yield history, starts[0]
    finally:
        history._finalizer.detach()
        history._engine.close(is_whole=False)


def count_loads(monkeypatch):
    """Gains the source and the thread's name for each frame that is read from beyond the cache."""
    loads, load = [], Sources.load

    def counted(self, frame, views):
        source = self.nearest(frame)
        loads.append(
            (source if isinstance(source, str) else "disk", threading.current_thread().name)
        )
        return load(self, frame, views)

    monkeypatch.setattr(Sources, "load", counted)
    return loads


def assert_holds_nothing(history):
    """After every snapshot has been dropped."""
    history.flush()
    store = history._engine.store
    levels = [store.host, *store.disks, *filter(None, [store.device])]
    wait_for(lambda: all(each.free_bytes == each.size_bytes for each in levels), "empty levels")
    assert not any(level.clean_bytes for level in levels)
    assert not store.loose
    assert not history._engine.ledger.files
