"""Make written frames durable, many at a time: sync their segments, then list them in the index."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from moorage.checkpoint.commit import FENCED
from moorage.checkpoint.folder import Folder, attempt_path
from moorage.checkpoint.frames.files import SEGMENT, Commit, Index, Segment
from moorage.protocol import history as wire
from moorage.units import printable

# Unless the job waits, the file system sees at most ten commits a second from a slow history.
_GATHER_S = 0.1
_RETRY_S = 1.0
# So many places fit in a packet.
_MOST_IN_AN_ANSWER = 20


class Placed(NamedTuple):
    order: wire.Write
    segment: Segment
    place: wire.Place


class Committer:
    def __init__(
        self, folder: Folder, request: wire.OpenHistory, send: Callable[[msgspec.Struct], None]
    ) -> None:
        self._folder, self._attempt, self._send = folder, request.attempt, send
        self._index = Index(folder, request.attempt)
        self._enough_bytes = request.cache_bytes // 8
        self._changed = threading.Condition()
        self._placed: list[Placed] = []
        self._notes: list[wire.Note] = []
        self._gathered_bytes = 0
        self._due_at: float | None = None
        self._hurries_until = 0.0
        self._is_ending = False
        self.has_failed = False
        self._thread = threading.Thread(target=self._work)
        self._thread.start()

    def add(self, placed: list[Placed]) -> None:
        """Waits while syncing lags, so that a page cache does not pass for a quick link."""
        with self._changed:
            self._placed += placed
            self._gathered_bytes += sum(each.place.size_bytes for each in placed)
            self._schedule(0 if self._gathered_bytes >= self._enough_bytes else _GATHER_S)
            self._changed.wait_for(lambda: self._gathered_bytes < 2 * self._enough_bytes)

    def note(self, note: wire.Note) -> None:
        with self._changed:
            self._notes.append(note)
            self._schedule(_GATHER_S)

    def hurry(self) -> None:
        with self._changed:
            self._hurries_until = time.monotonic() + _GATHER_S
            if self._due_at is not None:
                self._schedule(0)

    def finish(self) -> None:
        with self._changed:
            self._is_ending = True
            self._changed.notify_all()
        self._thread.join()
        self._index.close()

    def _schedule(self, in_s: float) -> None:
        now = time.monotonic()
        due_at = now if now < self._hurries_until else now + in_s
        if self._due_at is None or due_at < self._due_at:
            self._due_at = due_at
            self._changed.notify_all()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                while not self._is_ending:
                    left_s = None if self._due_at is None else self._due_at - time.monotonic()
                    if left_s is not None and left_s <= 0:
                        break
                    self._changed.wait(left_s)
                placed, notes, is_last = self._placed, self._notes, self._is_ending
                self._placed, self._notes, self._gathered_bytes, self._due_at = [], [], 0, None
                self._changed.notify_all()
            if placed or notes:
                self._try(placed, notes)
            del placed

    def _try(self, placed: list[Placed], notes: list[wire.Note]) -> None:
        try:
            self._commit(placed, notes)
        except OSError as error:
            self.has_failed, reason = True, printable(error.strerror or str(error), 500)
            tickets: list[int | None] = [each.order.ticket for each in placed]
            for ticket in tickets or [None]:
                self._send(wire.Failed(ticket, reason))
            with self._changed:
                self._notes[:0] = notes
                if notes and self._due_at is None:
                    self._due_at = time.monotonic() + _RETRY_S
            return
        self.has_failed = False
        for name in (name for note in notes for name in note.unused):
            if SEGMENT.fullmatch(name):
                self._folder.remove(name)
        done: list[tuple[int, wire.Place | None]] = [(p.order.ticket, p.place) for p in placed]
        done += [(note.ticket, None) for note in notes]
        for start in range(0, len(done), _MOST_IN_AN_ANSWER):
            self._send(wire.Durable(done[start : start + _MOST_IN_AN_ANSWER]))

    def _commit(self, placed: list[Placed], notes: list[wire.Note]) -> None:
        for segment in {each.segment for each in placed}:
            segment.sync()
        own = [
            wire.Record(order.number, place, order.contents)
            for order, _, place in placed
            if not order.owner
        ]
        if own or notes:
            self._index.append(
                Commit(
                    own + [record for note in notes for record in note.frames],
                    [pair for note in notes for pair in note.dropped],
                    [number for note in notes for number in note.void],
                )
            )
        # Afterwards: a run that takes over fences this one before it reads the index.
        with contextlib.suppress(PermissionError):
            if not self._folder.exists(attempt_path(self._attempt)):
                raise OSError(FENCED)
