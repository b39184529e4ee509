"""Copy a snapshot out of the cache, fetching in the job's own thread what no hint has brought."""

import contextlib
from collections.abc import Iterator

from moorage.checkpoint.direct import aligned_room
from moorage.checkpoint.frames import blocks
from moorage.checkpoint.providers.contract import Block, Bytes
from moorage.errors import CheckpointError
from moorage.history.frames import DEVICE, HOST, Entry, Frame, Stage
from moorage.history.host import copy_into
from moorage.history.level import Level
from moorage.history.prefetch import Prefetch, raw_bytes_of
from moorage.history.sources import Sources
from moorage.history.store import Store
from moorage.policies.history.eviction import NOW


class Reading:
    def __init__(self, store: Store, sources: Sources, prefetch: Prefetch) -> None:
        self._store, self._sources, self._prefetch = store, sources, prefetch
        self._last: Frame | None = None

    def read(self, entry: Entry, block: Block) -> None:
        """Without the lock."""
        store, prefetch = self._store, self._prefetch
        frames = [row.frame for row in entry.rows]
        try:
            with store.changed:
                moved = store.order.note_read(entry.key)
                prefetch.reading.extend(frames)
                for frame in frames:
                    frame.is_wanted = True
                store.reconsider([*frames[1:], *(moved or ())])
                if moved or prefetch.is_paused:
                    prefetch.is_paused, self._last = False, None
            for _, frame, start, at, size_bytes in entry.rows:
                with store.changed:
                    store.pin(frame)
                try:
                    with store.changed:
                        # Within a batch, nothing changes for prefetch.
                        if frame is not self._last:
                            self._last = frame
                            prefetch.advance()
                        source = self._find(frame, entry.key)
                    if isinstance(source, Level):
                        source.read(frame.copies[source], at, block, start, size_bytes)
                    else:
                        copy_into(block, start, source[at : at + size_bytes].data)
                finally:
                    with store.changed:
                        self._leave(frame)
        finally:
            if prefetch.reading:
                with store.changed:
                    prefetch.reading.clear()
                    for frame in frames:
                        frame.is_wanted = False
                    store.reconsider(frames)

    def _leave(self, frame: Frame) -> None:
        store = self._store
        self._prefetch.reading.popleft()
        frame.is_wanted = False
        store.note_use(frame)
        store.unpin(frame)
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
            if frame.fetching - {DEVICE}:
                store.changed.wait()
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
        self._store.changed.release()
        try:
            yield
        finally:
            self._store.changed.acquire()
