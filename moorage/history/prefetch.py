"""Bring frames nearer, level by level, in the order in which they will be read."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from moorage.checkpoint.background import Background
from moorage.checkpoint.direct import aligned_room
from moorage.checkpoint.frames import blocks
from moorage.checkpoint.providers.contract import Bytes
from moorage.history import codec
from moorage.history.disks import Disk
from moorage.history.frames import DEVICE, HOST, LOCAL, Frame
from moorage.history.level import Level
from moorage.history.sources import FOLDER, Sources
from moorage.history.splitting import can_split
from moorage.history.store import Store
from moorage.policies.history.eviction import NOW
from moorage.protocol.history import Extents

# For each source: two reads at a time hide its latency, and two more wait their turn.
_READERS, _MOST_UNDER_WAY = 2, 4
# The lock is held while the hint is walked.
_MOST_STEPS = 1024
# The frame that is being read, two after it, and one that has just been.
_UNPACKED_AHEAD, _MOST_LOOSE = 3, 4
# Among a frame's `fetching`, beside the depths.
UNPACKING = -1


class Prefetch:
    def __init__(
        self, store: Store, sources: Sources, unpacker: Background, split: Callable[[Frame], None]
    ) -> None:
        self.split = split
        self._kept_whole: Frame | None = None
        self._store, self._sources, self._unpacker = store, sources, unpacker
        self._readers: dict[Disk | str, deque[Background]] = {}
        self._under_way: Counter[Disk | str] = Counter()
        # The frames of the snapshot that is being read, from the one that is needed next.
        self.reading: deque[Frame] = deque()
        # While the job writes, what came in would be pushed out again before it was read.
        self.is_paused = False

    def advance(self) -> None:
        store = self._store
        if self.is_paused or not (store.order.keys or self.reading):
            return
        # The first of `reading` is the job's own to fetch.
        if all(self._to_host(frame, NOW) for frame in itertools.islice(self.reading, 1, 64)):
            self._walk(HOST, self._to_host)
        if store.disks:
            store.order.fetched[LOCAL] = max(store.order.fetched[HOST:])
            self._walk(LOCAL, self._to_disk)
        if store.device:
            self._walk(DEVICE, store.device.prefetch)
        self._unpack_ahead()

    def _walk(self, depth: int, fetch: Callable[[Frame, int], bool]) -> None:
        """`fetch` says whether the frame is dealt with; it may evict only what is wanted later."""
        order, entries = self._store.order, self._store.entries
        start = max(order.fetched[depth], order.cursor)
        for place in range(start, min(len(order.keys), start + _MOST_STEPS)):
            order.fetched[depth] = place
            entry = entries.get(order.keys[place])
            if entry and can_split(last := entry.rows[-1].frame):
                self._split_if_scattered(last)
            if entry and not all(fetch(row.frame, place) for row in entry.rows):
                return
            order.fetched[depth] = place + 1

    def _split_if_scattered(self, frame: Frame) -> None:
        # The walk meets a batch once for each of its snapshots.
        if frame is not self._kept_whole:
            if self._store.order.is_scattered(frame):
                self.split(frame)
            self._kept_whole = frame

    def _is_near(self, frame: Frame) -> bool:
        """Or beyond help: a read that has failed is tried again only for the job itself."""
        store = self._store
        is_held = store.host in frame.copies or store.device in frame.copies
        return is_held or HOST in frame.fetching or bool(frame.fault)

    def _to_host(self, frame: Frame, wanted_at: int) -> bool:
        return self._is_near(frame) or self.fetch_to_host(frame, wanted_at)

    def fetch_to_host(self, frame: Frame, wanted_at: int) -> bool:
        source = self._sources.nearest(frame)
        if LOCAL in frame.fetching or self._under_way[source] >= _MOST_UNDER_WAY:
            return False
        return self._start(frame, source, self._store.host, wanted_at)

    def _to_disk(self, frame: Frame, wanted_at: int) -> bool:
        if self._is_near(frame) or frame.fetching or self._sources.nearest(frame) != FOLDER:
            return True
        # Half, so that what the host asks for is never far back in the queue.
        if self._under_way[FOLDER] >= _MOST_UNDER_WAY // 2:
            return False
        disks = (d for d in self._store.disks if not d.is_broken and d not in frame.copies)
        return any(self._start(frame, FOLDER, disk, wanted_at) for disk in disks)

    def _start(self, frame: Frame, source: Disk | str, level: Level, wanted_at: int) -> bool:
        if not (extents := level.reserve(frame.stored_bytes, wanted_at)):
            return False
        self._store.pin(frame)
        frame.fetching.add(level.depth)
        self._under_way[source] += 1
        if source not in self._readers:
            self._readers[source] = deque(Background("prefetch") for _ in range(_READERS))
        self._readers[source].rotate()
        self._readers[source][0].submit(
            self._store.guarded(partial(self._fetch, frame, source, level, extents))
        )
        return True

    def _fetch(self, frame: Frame, source: Disk | str, level: Level, extents: Extents) -> None:
        store, fault, is_there = self._store, None, False
        try:
            if store.is_closed or not frame.live:
                pass
            elif isinstance(level, Disk):
                room = aligned_room(frame.stored_bytes)
                if is_there := not (fault := self._sources.load(frame, [room])):
                    blocks.write(level.fd, extents, [room])
            else:
                views = blocks.views_of(store.host.pages.memory, extents)
                is_there = not (fault := self._sources.load(frame, views))
        except OSError as error:
            is_there = False
            if isinstance(level, Disk):
                level.give_up(error.strerror or str(error))
        with store.changed:
            frame.fault = frame.fault or fault
            frame.fetching.discard(level.depth)
            self._under_way[source] -= 1
            if is_there:
                store.install(level, frame, extents)
            else:
                level.space.give(extents)
            store.unpin(frame)
            store.advance()

    def _coming(self) -> Iterator[Frame]:
        order, entries = self._store.order, self._store.entries
        yield from self.reading
        for place in range(order.cursor, min(len(order.keys), order.cursor + _MOST_STEPS)):
            if entry := entries.get(order.keys[place]):
                yield from (row.frame for row in entry.rows)

    def _unpack_ahead(self) -> None:
        store, seen = self._store, set[Frame]()
        for frame in self._coming():
            if frame in seen:
                continue
            seen.add(frame)
            is_due = frame.is_packed and store.host in frame.copies and not frame.on_device
            is_jobs = bool(self.reading) and frame is self.reading[0]
            if is_due and not (is_jobs or frame in store.loose or frame.fetching or frame.fault):
                store.pin(frame)
                frame.fetching.add(UNPACKING)
                self._unpacker.submit(store.guarded(partial(self._unpack, frame)))
            if len(seen) == _UNPACKED_AHEAD:
                return

    def _unpack(self, frame: Frame) -> None:
        store, raw, fault = self._store, None, None
        try:
            raw = raw_bytes_of(
                frame, store.host.views(frame.copies[store.host], frame.stored_bytes)
            )
        except (ValueError, MemoryError) as error:
            fault = repr(error)
        with store.changed:
            frame.fetching.discard(UNPACKING)
            frame.fault = fault
            if raw is not None:
                self.keep_loose(frame, raw)
            store.unpin(frame)
            store.advance()

    def keep_loose(self, frame: Frame, raw: Bytes) -> None:
        loose = self._store.loose
        while len(loose) >= _MOST_LOOSE:
            del loose[max(loose, key=self._store.order.next_use)]
        loose[frame] = raw

    def close(self, timeout_s: float) -> None:
        for reader in itertools.chain(*self._readers.values()):
            reader.close(timeout_s)


def raw_bytes_of(frame: Frame, views: list[memoryview]) -> Bytes:
    """From its stored bytes, which are in one piece unless it is packed."""
    if frame.is_packed:
        return codec.unpack(
            views, frame.width, frame.parts or [(frame.raw_bytes, frame.stored_bytes)]
        )
    return np.frombuffer(views[0], np.uint8)
