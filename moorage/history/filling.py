"""Put snapshots into frames: a large one into several, and small ones into a batch.

A signal handler may raise between any two lines of the job's thread. So its steps are ordered to
cost at worst some room, and the clerk does the sealing.
"""

import itertools
import time
from collections import deque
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

# A batch can be read back in parts of at least this size.
_PART_BYTES = 64 << 10
# Up to this size, a put's own steps take longer than its copy.
_TINY_BYTES = 32 << 10
# Of a frame's contents, which must fit in a packet with its extents and its parts; and the most
# that a row takes of them, without and with its long numbers.
_CONTENTS_BYTES, _ROW_BYTES, _MOST_ROW_BYTES = 11 << 10, 26, 80

Wait = Callable[[Callable[[], bool]], None]


class _Run(NamedTuple):
    """Arrays of one form, within one extent."""

    form: Form
    dtype: np.dtype[Any]
    # Where in the cache the frame would begin, if it were all in this extent.
    origin: int
    last_at: int


class _Draft:
    """A frame that is not sealed yet."""

    def __init__(self, frame: Frame, room_bytes: int, waited_s: float) -> None:
        self.frame, self.room_bytes, self.waited_s = frame, room_bytes, waited_s
        self.opened_at = time.monotonic()
        self.closed_at: float | None = None
        self.forms: set[Form] = set()
        self.contents_bytes = 0
        # Where each part begins.
        self.cuts = [0]
        self.run: _Run | None = None

    def has_room(self, form: Form, size_bytes: int) -> bool:
        described_bytes = 0 if form in self.forms else len(msgspec.json.encode(form))
        return (
            self.frame.raw_bytes + _aligned(size_bytes) <= self.room_bytes
            and self.contents_bytes + described_bytes + _MOST_ROW_BYTES <= _CONTENTS_BYTES
        )

    def add(self, row: Row) -> None:
        entry, frame, start, at, size_bytes = row
        self.contents_bytes += _ROW_BYTES + len(f"{entry.key}{entry.serial}{start}")
        end = frame.raw_bytes = at + (size_bytes + -size_bytes % ALIGN_BYTES or ALIGN_BYTES)
        if end - self.cuts[-1] >= _PART_BYTES and padded(end) < self.room_bytes:
            frame.raw_bytes = padded(end)
            self.cuts.append(frame.raw_bytes)
        frame.live += 1
        frame.rows.append(row)
        entry.rows.append(row)


class Filling:
    def __init__(
        self, store: Store, ledger: Ledger, packing: Packing, stored: Stored, *, batches: bool
    ) -> None:
        self._store, self._ledger, self._packing = store, ledger, packing
        self._numbers = itertools.count(stored.next_frame)
        self.last_serial = stored.next_serial - 1
        # Snapshots below this size share frames.
        self._small_bytes = store.frame_bytes // 4 if batches else 0
        # Only the last can be open.
        self.drafts: deque[_Draft] = deque()
        self._newest: Frame | None = None
        self._is_copying = False
        self._closed_at = 0.0

    def put_like_last(self, key: int, array: NDArray[Any]) -> bool:
        """The quick way, for a small array like the last one. False if it needs the other."""
        with self._store.lock:
            draft = self.drafts[-1] if self.drafts else None
            if not draft or not (run := draft.run) or draft.closed_at:
                return False
            form, dtype, origin, last_at = run
            if array.shape != form.shape or array.dtype != dtype:
                return False
            at = draft.frame.raw_bytes
            if at > last_at or draft.contents_bytes > _CONTENTS_BYTES - _MOST_ROW_BYTES:
                return False
            # Unlike NumPy's copy, this keeps the GIL. Letting go of it for so short a time wakes
            # the other threads, at a system call each, and hardly ever lets one in.
            memory = self._store.host.pages.memory
            memory[origin + at : origin + at + form.size_bytes] = array.tobytes()
            self.last_serial += 1
            entry = Entry(key, self.last_serial, form)
            draft.add(Row(entry, draft.frame, 0, at, form.size_bytes))
            self._publish(entry)
        return True

    def put(self, key: int, form: Form, part: Part, level: Level, wait: Wait) -> None:
        """Without the lock. If it fails, an earlier snapshot of that key still stands."""
        store, start = self._store, 0
        self.last_serial += 1
        entry = Entry(key, self.last_serial, form)
        try:
            while True:
                with store.lock:
                    draft = self._draft_for(form, form.size_bytes - start, level, wait)
                    frame, at = draft.frame, draft.frame.raw_bytes
                    count = min(form.size_bytes - start, draft.room_bytes - at)
                    self._is_copying = True
                extents, offset = frame.copies[level], at
                for block, first, size_bytes in part.spans(start, count):
                    level.write(extents, offset, block, first, size_bytes)
                    offset += size_bytes
                with store.lock:
                    self._is_copying = False
                    if form not in draft.forms:
                        draft.contents_bytes += len(msgspec.json.encode(form))
                        draft.forms.add(form)
                    draft.add(Row(entry, frame, start, at, count))
                    if (start := start + count) == form.size_bytes:
                        self._publish(entry)
                    # Rather than leave it open for a snapshot that will not fit.
                    if frame.raw_bytes + max(count, 1) > draft.room_bytes:
                        draft.closed_at = time.monotonic()
                    elif len(frame.rows) > 1 and frame.rows[-2].entry.form == form:
                        draft.run = self._run_of(form, draft)
                store.clerk.ring() if draft.closed_at else store.clerk.ring_later()
                if start == form.size_bytes:
                    return
        except BaseException:
            with store.lock:
                self._is_copying = False
                newest, drafted = self._newest, [draft.frame for draft in self.drafts]
                if newest and newest.stage is Stage.OPEN and newest not in drafted:
                    store.free(newest)
                if store.entries.get(key) is not entry:
                    entry.older = None
                    store.release(entry)
            store.clerk.ring()
            raise

    def _draft_for(self, form: Form, left_bytes: int, level: Level, wait: Wait) -> _Draft:
        store, began = self._store, time.monotonic()
        if self.drafts and not (last := self.drafts[-1]).closed_at:
            if level in last.frame.copies and last.has_room(form, left_bytes):
                return last
            last.closed_at = began
            store.clerk.ring()
        size_bytes = store.frame_bytes
        if left_bytes >= self._small_bytes:
            size_bytes = min(size_bytes, _aligned(left_bytes))
        frame, waited_s = Frame(-1, Stage.OPEN, level.depth), 0.0
        frame.width, frame.on_device = values.width_of(form), level.depth == DEVICE
        self._newest = frame

        def reserve() -> bool:
            return bool(
                (room := level.reserve(size_bytes)) and frame.copies.setdefault(level, room)
            )

        if not reserve():
            wait(reserve)
            waited_s = time.monotonic() - began
        self.drafts.append(_Draft(frame, size_bytes, waited_s))
        return self.drafts[-1]

    def _run_of(self, form: Form, draft: _Draft) -> _Run | None:
        host, at, size_bytes = self._store.host, draft.frame.raw_bytes, _aligned(form.size_bytes)
        if form.kind != "ndarray" or not 0 < form.size_bytes <= _TINY_BYTES:
            return None
        start, count = within(draft.frame.copies[host], at, draft.room_bytes - at)[0]
        if start + count > host.touched_bytes:
            return None
        # The one that fills the batch goes the other way, which closes it.
        last_at = min(at + count - size_bytes, draft.room_bytes - 2 * size_bytes)
        return _Run(form, dtypes.read_numpy(form.dtype), start - at, last_at)

    def _publish(self, entry: Entry) -> None:
        store = self._store
        entry.older = store.entries.get(entry.key)
        store.entries[entry.key] = entry
        if store.order.note_put(entry) and entry.rows[1:]:
            store.reconsider(row.frame for row in entry.rows)

    def advance(self) -> None:
        while self.drafts and (self.drafts[0].closed_at or self._is_due(self.drafts[0])):
            self._seal(self.drafts.popleft())

    def _is_due(self, draft: _Draft) -> bool:
        store, waited_s = self._store, time.monotonic() - draft.opened_at
        may_grow = batching.should_grow(
            waited_s, LINGER_S, self._packing.backlog_s, store.free_share
        )
        return not self._is_copying and (store.job_waits or not may_grow)

    def _seal(self, draft: _Draft) -> None:
        store, frame, closed_at = self._store, draft.frame, draft.closed_at or time.monotonic()
        # A wait for room is no part of the job's pace.
        took_s = closed_at - (
            self._closed_at + draft.waited_s if self._closed_at else draft.opened_at
        )
        self._packing.note_pace(frame.raw_bytes, took_s)
        self._closed_at = closed_at
        if not frame.live:
            store.free(frame)
            return
        frame.number, frame.stored_bytes = next(self._numbers), frame.raw_bytes
        sizes = [end - start for start, end in itertools.pairwise([*draft.cuts, frame.raw_bytes])]
        if len(sizes := [size for size in sizes if size]) > 1:
            frame.parts = list(zip(sizes, sizes, strict=True))
        (level,) = frame.copies
        level.trim(frame, frame.raw_bytes)
        store.note_use(frame)
        self._ledger.open(frame)
        if store.device and level is store.device:
            store.device.add(frame)
        else:
            self._packing.add(frame)


def _aligned(size_bytes: int) -> int:
    """An empty array takes room too, so that no frame is empty."""
    return max(ALIGN_BYTES, size_bytes + -size_bytes % ALIGN_BYTES)
