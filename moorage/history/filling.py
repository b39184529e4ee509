"""Put snapshots into frames: a large one into several, and small ones into a batch."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.frames.blocks import padded, within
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

# A batch can be read back in parts of at least this size.
_PART_BYTES = 64 << 10
# Up to this size, a put's own steps take longer than its copy.
_TINY_BYTES = 32 << 10
# Of a frame's contents, which must fit in a packet with its extents and its parts; and the most
# that a row takes of them, without and with its long numbers.
_CONTENTS_BYTES, _ROW_BYTES, _MOST_ROW_BYTES = 11 << 10, 26, 80

Wait = Callable[[Callable[[], Extents | None]], Extents]


class _Run(NamedTuple):
    """Arrays of one form in the open frame."""

    form: Form
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    memory: memoryview
    # Where in it the frame would begin, if it were all in this extent.
    origin: int
    last_at: int


class Filling:
    def __init__(
        self, store: Store, ledger: Ledger, packing: Packing, stored: Stored, *, batches: bool
    ) -> None:
        self._store, self._ledger, self._packing = store, ledger, packing
        self._numbers = itertools.count(stored.next_frame)
        self._serials = itertools.count(stored.next_serial)
        # Snapshots below this size share frames.
        self._small_bytes = store.frame_bytes // 4 if batches else 0
        self.open: Frame | None = None
        self._is_copying = False
        self._room_bytes = self._contents_bytes = self._part_start = 0
        self._forms: set[Form] = set()
        self._run: _Run | None = None
        self._opened_at = self._sealed_at = 0.0

    def put_like_last(self, key: int, array: NDArray[Any]) -> bool:
        """The quick way, for a small array like the last one. False if it needs the other."""
        with self._store.lock:
            frame, run = self.open, self._run
            if not frame or not run or array.shape != run.shape or array.dtype != run.dtype:
                return False
            at, form = frame.raw_bytes, run.form
            if at > run.last_at or self._contents_bytes > _CONTENTS_BYTES - _MOST_ROW_BYTES:
                return False
            # Unlike NumPy's copy, this keeps the GIL. Letting go of it for so short a time wakes
            # the other threads, at a system call each, and hardly ever lets one in.
            start = run.origin + at
            run.memory[start : start + form.size_bytes] = array.tobytes()
            entry = Entry(key, next(self._serials), form)
            self._add(Row(entry, frame, 0, at, form.size_bytes))
            self._publish(entry)
        return True

    def _run_of(self, form: Form, frame: Frame) -> "_Run | None":
        host = self._store.host
        if form.kind != "ndarray" or not 0 < form.size_bytes <= _TINY_BYTES:
            return None
        at, size_bytes = frame.raw_bytes, _aligned(form.size_bytes)
        start, count = within(frame.copies[host], at, self._room_bytes - at)[0]
        if start + count > host.touched_bytes:
            return None
        # Within this extent. The one that fills the batch goes the other way, which seals it.
        last_at = min(at + count - size_bytes, self._room_bytes - 2 * size_bytes)
        dtype = dtypes.read_numpy(form.dtype)
        return _Run(form, form.shape, dtype, host.pages.memory, start - at, last_at)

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
                    self._is_copying = False
                    if form not in self._forms:
                        self._forms.add(form)
                        self._contents_bytes += len(msgspec.json.encode(form))
                    self._add(Row(entry, frame, start, at, count))
                    if (start := start + count) == form.size_bytes:
                        self._publish(entry)
                    # Rather than leave it open for a snapshot that will not fit.
                    if is_full := frame.raw_bytes + max(count, 1) > self._room_bytes:
                        self.seal()
                    elif len(frame.rows) > 1 and frame.rows[-2].entry.form == form:
                        self._run = self._run_of(form, frame)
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
            if level in frame.copies and self._has_room(frame, form, left_bytes):
                return frame
            self.seal()
            store.clerk.ring()
        is_small = left_bytes < self._small_bytes
        size_bytes = store.frame_bytes if is_small else min(store.frame_bytes, _aligned(left_bytes))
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
        self._room_bytes, self._forms = size_bytes, set()
        self._contents_bytes = self._part_start = 0
        self._opened_at = time.monotonic()
        self._sealed_at = self._sealed_at or self._opened_at
        return frame

    def _has_room(self, frame: Frame, form: Form, size_bytes: int) -> bool:
        described_bytes = 0 if form in self._forms else len(msgspec.json.encode(form))
        return (
            frame.raw_bytes + _aligned(size_bytes) <= self._room_bytes
            and self._contents_bytes + described_bytes + _MOST_ROW_BYTES <= _CONTENTS_BYTES
        )

    def _publish(self, entry: Entry) -> None:
        store = self._store
        entry.older = store.entries.pop(entry.key, None)
        store.entries[entry.key] = entry
        if store.order.note_put(entry) and entry.rows[1:]:
            store.reconsider(row.frame for row in entry.rows)

    def _add(self, row: Row) -> None:
        entry, frame, start, at, size_bytes = row
        self._contents_bytes += _ROW_BYTES + len(f"{entry.key}{entry.serial}{start}")
        frame.rows.append(row)
        entry.rows.append(row)
        frame.live += 1
        end = at + (size_bytes + -size_bytes % ALIGN_BYTES or ALIGN_BYTES)
        if end - self._part_start >= _PART_BYTES and padded(end) < self._room_bytes:
            end = padded(end)
            frame.parts.append((end - self._part_start,) * 2)
            self._part_start = end
        frame.raw_bytes = frame.stored_bytes = end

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
        self.open = self._run = None
        if not frame:
            return
        now, (level,) = time.monotonic(), frame.copies
        self._packing.note_pace(frame.raw_bytes, now - self._sealed_at)
        self._sealed_at = now
        if frame.raw_bytes > self._part_start:
            frame.parts.append((frame.raw_bytes - self._part_start,) * 2)
        if len(frame.parts) == 1:
            frame.parts = []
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
