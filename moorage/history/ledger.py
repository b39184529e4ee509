"""What a history's index is owed and what it has: how far all is durable, and which files count."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from typing import TypeVar

from moorage.checkpoint.frames.files import SEGMENT
from moorage.history.frames import Frame, Stage
from moorage.history.journal import contents_of
from moorage.history.store import Store
from moorage.protocol.history import Note, Place, Record

# So many fit in a packet.
_MOST_DROPPED, _MOST_VOID, _MOST_UNUSED = 200, 200, 50

Item = TypeVar("Item")


class Ledger:
    def __init__(self, store: Store, frames: Iterable[Frame]) -> None:
        self._store = store
        self.tickets = itertools.count()
        # From the first frame that the index lacks; `owed` are those of them that it lacks.
        self._line: deque[Frame] = deque()
        self.owed: set[Frame] = set()
        self.lost: set[Frame] = set()
        self.last_durable: int | None = next(reversed(store.entries), None)
        # Live frames by segment, and by series the segment that may still be written to.
        self.files = Counter(frame.place.file for frame in frames if frame.place)
        self._newest: dict[str, str] = {}
        self._dropped: deque[tuple[int, int]] = deque()
        self._void: deque[Frame] = deque()
        self._adopted: deque[Frame] = deque()
        self._unused: deque[str] = deque()
        # By ticket, with the frames that each settles.
        self.unanswered: dict[int, tuple[Note, list[Frame]]] = {}

    @property
    def has_notes(self) -> bool:
        return bool(self._dropped or self._void or self._adopted or self._unused)

    @property
    def is_settled(self) -> bool:
        """Whether all that can become durable is."""
        return len(self.owed) == len(self.lost) and not (self.has_notes or self.unanswered)

    def open(self, frame: Frame) -> None:
        self._line.append(frame)
        self.owed.add(frame)

    def drop(self, key: int, serial: int) -> None:
        self._dropped.append((key, serial))

    def void(self, frame: Frame) -> None:
        self.lost.discard(frame)
        self._void.append(frame)

    def lose(self, frame: Frame, fault: str) -> None:
        frame.stage, frame.fault = Stage.LOST, fault
        self.lost.add(frame)

    def adopt(self, frame: Frame) -> None:
        """A lender has written it, and it is still to be listed."""
        self._adopted.append(frame)

    def next_note(self) -> Note:
        """A drop is never committed later than what follows from it."""
        ticket = next(self.tickets)
        if self._adopted:
            frame = self._adopted.popleft()
            assert frame.place
            note, frames = (
                Note(ticket, [Record(frame.number, frame.place, contents_of(frame))]),
                [frame],
            )
        else:
            dropped = _first(self._dropped, _MOST_DROPPED)
            frames = _first(self._void, 0 if self._dropped else _MOST_VOID)
            unused = _first(self._unused, 0 if self._dropped else _MOST_UNUSED)
            note = Note(ticket, [], dropped, [frame.number for frame in frames], unused)
        self.unanswered[ticket] = note, frames
        return note

    def hear_committed(self, ticket: int) -> None:
        for frame in self.unanswered.pop(ticket)[1]:
            self.settle(frame)

    def settle(self, frame: Frame) -> None:
        self.owed.discard(frame)
        if frame.stage is Stage.AWAY:
            frame.stage = Stage.DURABLE
        while self._line and self._line[0] not in self.owed:
            for row in self._line.popleft().rows:
                entry = row.entry
                if entry.rows and row.start + row.size_bytes == entry.form.size_bytes:
                    self.last_durable = entry.key
                    older, entry.older = entry.older, None
                    self._store.release(older)
        self._store.bury_if_dead(frame)

    def gain(self, place: Place) -> None:
        self.files[place.file] += 1
        series = _series(place.file)
        before, self._newest[series] = self._newest.get(series), place.file
        if before and before != place.file:
            self._review(before)

    def give_up(self, place: Place) -> None:
        self.files[place.file] -= 1
        self._review(place.file)

    def _review(self, file: str) -> None:
        if not self.files[file]:
            del self.files[file]
            if self._newest.get(_series(file)) != file:
                self._unused.append(file)


def _series(file: str) -> str:
    found = SEGMENT.fullmatch(file)
    return found[1] if found else file


def _first(queue: deque[Item], most: int) -> list[Item]:
    return [queue.popleft() for _ in range(min(most, len(queue)))]
