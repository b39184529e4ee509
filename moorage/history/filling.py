"""Put snapshots into frames: a large one into several, and small ones into a batch."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.layout import Part
from moorage.checkpoint.providers import dtypes
from moorage.history import values
from moorage.history.frames import ALIGN_BYTES, DEVICE, Entry, Form, Frame, Row, Stage
from moorage.history.journal import Stored
from moorage.history.ledger import Ledger
from moorage.history.level import Level
from moorage.history.packing import Packing
from moorage.history.store import LINGER_S, Store
from moorage.policies.history import batching
from moorage.protocol.history import Extents

# A batch is read back whole, and packs hardly faster for being larger.
BATCH_BYTES = 256 << 10
# Of a frame's contents, which must fit in a packet with its extents; and the most a row takes.
_CONTENTS_BYTES, _ROW_BYTES = 12 << 10, 72

Wait = Callable[[Callable[[], Extents | None]], Extents]


class Filling:
    def __init__(
        self, store: Store, ledger: Ledger, packing: Packing, stored: Stored, batch_bytes: int
    ) -> None:
        self._store, self._ledger, self._packing = store, ledger, packing
        self._numbers = itertools.count(stored.next_frame)
        self._serials = itertools.count(stored.next_serial)
        self._batch_bytes = min(batch_bytes, store.frame_bytes)
        self.open: Frame | None = None
        self._is_copying = False
        self._room_bytes = self._contents_bytes = 0
        self._forms: set[Form] = set()
        # Of an array in the open frame.
        self._last_form: Form | None = None
        self._last_kind: object = None
        self._opened_at = self._sealed_at = time.monotonic()

    def put_like_last(self, key: int, array: NDArray[Any]) -> bool:
        """The quick way, for a small array like the last one. False if it needs the other."""
        store, host = self._store, self._store.host
        with store.changed:
            frame, form = self.open, self._last_form
            if not frame or not form or (array.dtype, array.shape) != self._last_kind:
                return False
            (origin, room_bytes), at = frame.copies[host][0], frame.raw_bytes
            # The one that fills a batch goes the other way, which seals it.
            if not self._has_room(form, 2 * form.size_bytes, min(room_bytes, self._room_bytes)):
                return False
            if origin + room_bytes > host.touched_bytes:
                return False
            np.ndarray(form.shape, array.dtype, host.pages.memory, origin + at)[...] = array
            entry = Entry(key, next(self._serials), form)
            self._add(Row(entry, frame, 0, at, form.size_bytes))
            self._publish(entry)
        return True

    def put(self, key: int, form: Form, part: Part, level: Level, wait: Wait) -> None:
        """Without the lock. If it fails, an earlier snapshot of that key still stands."""
        store, start = self._store, 0
        entry = Entry(key, next(self._serials), form)
        try:
            while True:
                with store.changed:
                    frame = self._frame_for(form, form.size_bytes - start, level, wait)
                    at = frame.raw_bytes
                    count = min(form.size_bytes - start, self._room_bytes - at)
                    self._is_copying = True
                extents, offset = frame.copies[level], at
                for block, first, size_bytes in part.spans(start, count):
                    level.write(extents, offset, block, first, size_bytes)
                    offset += size_bytes
                with store.changed:
                    self._add(Row(entry, frame, start, at, count))
                    if (start := start + count) == form.size_bytes:
                        self._publish(entry)
                        if form.kind == "ndarray" and form.size_bytes:
                            self._last_form = form
                            self._last_kind = dtypes.read_numpy(form.dtype), form.shape
                    # Rather than leave it open for a snapshot that will not fit.
                    if is_full := frame.raw_bytes + max(count, 1) > self._room_bytes:
                        self.seal()
                store.clerk.ring() if is_full else store.clerk.ring_later()
                if start == form.size_bytes:
                    return
        except BaseException:
            with store.changed:
                self._is_copying = False
                if store.entries.get(key) is not entry:
                    store.release(entry)
            store.clerk.ring()
            raise

    def _frame_for(self, form: Form, left_bytes: int, level: Level, wait: Wait) -> Frame:
        store, frame = self._store, self.open
        if frame:
            if level in frame.copies and self._has_room(form, left_bytes, self._room_bytes):
                return frame
            self.seal()
            store.clerk.ring()
        size_bytes = min(store.frame_bytes, max(_aligned(left_bytes), self._batch_bytes))
        extents = level.reserve(size_bytes)
        if not extents:
            began = time.monotonic()
            extents = wait(lambda: level.reserve(size_bytes))
            # It is no part of the job's pace.
            self._sealed_at += time.monotonic() - began
        frame = self.open = Frame(next(self._numbers), Stage.OPEN, level.depth)
        frame.width, frame.on_device = values.width_of(form), level.depth == DEVICE
        self._ledger.open(frame)
        store.install(level, frame, extents)
        self._room_bytes, self._contents_bytes, self._forms = size_bytes, 0, set()
        self._opened_at = time.monotonic()
        return frame

    def _has_room(self, form: Form, size_bytes: int, room_bytes: int) -> bool:
        assert self.open
        is_known = form is self._last_form or form in self._forms
        described_bytes = _ROW_BYTES + (0 if is_known else len(msgspec.json.encode(form)))
        return (
            self.open.raw_bytes + _aligned(size_bytes) <= room_bytes
            and self._contents_bytes + described_bytes <= _CONTENTS_BYTES
        )

    def _publish(self, entry: Entry) -> None:
        store = self._store
        entry.older = store.entries.pop(entry.key, None)
        store.entries[entry.key] = entry
        if store.order.note_put(entry) and entry.rows[1:]:
            store.reconsider(row.frame for row in entry.rows)

    def _add(self, row: Row) -> None:
        frame, form = row.frame, row.entry.form
        self._is_copying = False
        if form is not self._last_form and form not in self._forms:
            self._forms.add(form)
            self._contents_bytes += len(msgspec.json.encode(form))
        self._contents_bytes += _ROW_BYTES
        frame.rows.append(row)
        row.entry.rows.append(row)
        frame.live += 1
        frame.raw_bytes = frame.stored_bytes = row.at + _aligned(row.size_bytes)

    def advance(self) -> None:
        if not self.open or self._is_copying:
            return
        store, waited_s = self._store, time.monotonic() - self._opened_at
        backlog_s = self._packing.backlog_s
        if store.job_waits or not batching.should_grow(
            waited_s, LINGER_S, backlog_s, store.free_share
        ):
            self.seal()

    def seal(self) -> None:
        store, frame = self._store, self.open
        self.open = self._last_form = None
        if not frame:
            return
        now, (level,) = time.monotonic(), frame.copies
        self._packing.pace_s_per_byte = (now - self._sealed_at) / max(1, frame.raw_bytes)
        self._sealed_at = now
        level.trim(frame, frame.raw_bytes)
        store.note_use(frame)
        if not frame.live:
            self._ledger.void(frame)
            store.free(frame)
        elif store.device and level is store.device:
            store.device.add(frame)
        else:
            self._packing.add(frame)


def _aligned(size_bytes: int) -> int:
    """An empty array takes room too, so that no frame is empty."""
    return max(ALIGN_BYTES, size_bytes + -size_bytes % ALIGN_BYTES)
