"""Copy a snapshot out of the cache, fetching in the job's own thread what no hint has brought."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.direct import aligned_room
from moorage.checkpoint.frames import blocks
from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.providers.contract import Block, Bytes
from moorage.errors import CheckpointError
from moorage.history.frames import DEVICE, HOST, Entry, Frame, Stage
from moorage.history.host import copy_into
from moorage.history.level import Level
from moorage.history.prefetch import Prefetch, raw_bytes_of
from moorage.history.sources import Sources
from moorage.history.splitting import can_split
from moorage.history.store import Store
from moorage.policies.history.eviction import NEVER, NOW


class Reading:
    def __init__(self, store: Store, sources: Sources, prefetch: Prefetch) -> None:
        self._store, self._sources, self._prefetch = store, sources, prefetch
        self._last: Frame | None = None
        self._pinned: Frame | None = None
        self._outdated: Frame | None = None
        self._last_key = -1

    def read_beside_last(self, entry: Entry, out: Any) -> NDArray[Any] | None:
        """The quick way, for an array in the batch that was read last; or else None."""
        store, form, (_, frame, _, at, size_bytes) = self._store, entry.form, entry.rows[0]
        if frame is not self._last or form.kind != "ndarray" or entry.rows[1:]:
            return None
        dtype = dtypes.read_numpy(form.dtype)
        if out is None:
            out = np.empty(form.shape, dtype)
        if type(out) is not np.ndarray or not out.flags.writeable:
            return None
        if (out.dtype, out.shape, out.nbytes) != (dtype, form.shape, size_bytes):
            return None
        with store.lock:
            memory: Bytes | memoryview | None = store.loose.get(frame)
            if memory is None:
                extents = blocks.within(frame.copies.get(store.host, []), at, size_bytes)
                if frame.is_packed or len(extents) != 1:
                    return None
                memory, at = store.host.pages.memory, extents[0][0]
            out[...] = np.ndarray(form.shape, dtype, memory, at)
            self._note_read(entry.key)
            # Its standing is brought up to date when the job moves on.
            self._outdated = frame
        return out

    def _split_if_alone(self, entry: Entry) -> None:
        """With no hint to go by, a read beside the last one is taken for one of a series."""
        frame, order = entry.rows[-1].frame, self._store.order
        if can_split(frame) and frame not in self._store.loose:
            is_hinted = order.next_use(frame) != NEVER
            if order.is_scattered(frame) if is_hinted else abs(entry.key - self._last_key) > 1:
                self._prefetch.split(frame)
                self._store.clerk.ring()

    def _note_read(self, key: int) -> None:
        self._last_key = key
        if (moved := self._store.order.note_read(key)) or self._prefetch.is_paused:
            self._store.reconsider(moved or ())
            self._prefetch.is_paused, self._last = False, None
            self._store.clerk.ring()

    def read(self, entry: Entry, block: Block) -> None:
        """Without the lock."""
        store, prefetch = self._store, self._prefetch
        try:
            with store.lock:
                self._split_if_alone(entry)
                self._note_read(entry.key)
                for row in entry.rows:
                    prefetch.reading.append(row.frame)
                    row.frame.is_wanted = True
                if entry.rows[1:]:
                    store.reconsider(prefetch.reading)
                if outdated := self._outdated:
                    self._outdated = None
                    store.reconsider((outdated,))
            for _, frame, start, at, size_bytes in entry.rows:
                with store.lock:
                    # With no call between them, where a signal handler could run.
                    self._pinned, frame.pins = frame, frame.pins + 1
                    store.reconsider((frame,))
                    source = self._find(frame, entry.key)
                if isinstance(source, Level):
                    source.read(frame.copies[source], at, block, start, size_bytes)
                else:
                    copy_into(block, start, source[at : at + size_bytes].data)
                with store.lock:
                    self._leave()
                # Within a batch, nothing changes for prefetch.
                if frame is not self._last and (store.order.keys or prefetch.reading):
                    store.clerk.ring()
                self._last = frame
        except BaseException:
            with store.lock:
                while prefetch.reading:
                    self._leave()
            raise

    def _leave(self) -> None:
        store, frame = self._store, self._prefetch.reading[0]
        if self._pinned:
            self._pinned, frame.pins = None, frame.pins - 1
        frame.is_wanted = False
        store.note_use(frame)
        store.reconsider((frame,))
        self._prefetch.reading.popleft()
        if frame.stage is Stage.AWAY:  # The packer may be waiting for it.
            store.changed.notify_all()

    def _find(self, frame: Frame, key: int) -> Level | Bytes:
        store, host = self._store, self._store.host
        while True:
            if store.device and store.device in frame.copies:
                return store.device
            if (raw := store.loose.get(frame)) is not None:
                return raw
            if host in frame.copies and not frame.is_packed:
                return host
            if store.order.keys or len(self._prefetch.reading) > 1:
                store.clerk.ring()
            if frame.fetching - {DEVICE}:
                store.wait()
            elif host in frame.copies:
                self._loosen(frame, key, host.views(frame.copies[host], frame.stored_bytes))
            else:
                self._fetch(frame, key)

    def _fetch(self, frame: Frame, key: int) -> None:
        """A cache that is full of unflushed frames is no reason to wait."""
        store, host = self._store, self._store.host
        extents = host.reserve(frame.stored_bytes, NOW)
        memory = host.pages.memory
        views = blocks.views_of(memory, extents) if extents else [aligned_room(frame.stored_bytes)]
        fault: str | None = "the read was interrupted"
        frame.fetching.add(HOST)
        try:
            with self._unlocked():
                fault = self._sources.load(frame, views)
        finally:
            frame.fetching.discard(HOST)
            if extents and fault:
                host.space.give(extents)
        if fault:
            known = frame.fault if frame.stage is Stage.LOST else fault
            raise CheckpointError(f"cannot read snapshot {key}: {known}")
        if frame.stage is not Stage.LOST:
            frame.fault = None
        if extents:
            store.install(host, frame, extents)
        else:
            self._loosen(frame, key, [views[0][: frame.stored_bytes]])

    def _loosen(self, frame: Frame, key: int, views: list[memoryview]) -> None:
        try:
            with self._unlocked():
                raw = raw_bytes_of(frame, views)
        except ValueError as error:
            raise CheckpointError(f"cannot unpack snapshot {key}: {error}") from error
        self._prefetch.keep_loose(frame, raw)

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._store.lock.release()
        try:
            yield
        finally:
            self._store.lock.acquire()
