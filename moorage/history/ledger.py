"""What a history's index is owed and what it has: how far all is durable, and which files count."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable

from moorage.checkpoint.frames.files import SEGMENT
from moorage.history.frames import Frame, Row, Stage
from moorage.history.journal import contents_of
from moorage.history.store import Store
from moorage.protocol.history import Note, Place, Record

# So many fit in a packet.
_MOST_LOSSES, _MOST_VOID = 250, 200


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
        # Drops, and the files that they leave unused, each with the serial number of the last put.
        self._losses: deque[tuple[int, int | str]] = deque()
        # The serial number of the last row that the line has passed, and how much it has of that.
        self._tally = -1, 0
        self._last_serial = self._safe_serial = -1
        self._void: deque[Frame] = deque()
        self._adopted: deque[Frame] = deque()
        # By ticket, with the frames that each settles.
        self.unanswered: dict[int, tuple[Note, list[Frame]]] = {}

    @property
    def has_notes(self) -> bool:
        return bool(self._losses or self._void or self._adopted)

    @property
    def has_all_frames(self) -> bool:
        """Of those that are sealed and can become durable."""
        return len(self.owed) == len(self.lost)

    def open(self, frame: Frame) -> None:
        self._line.append(frame)
        self.owed.add(frame)

    def drop(self, key: int, serial: int) -> None:
        """Every version of it, up to the last put's serial number."""
        self._last_serial = serial
        self._losses.append((serial, key))

    def void(self, frame: Frame) -> None:
        self.lost.discard(frame)
        self._void.append(frame)

    def lose(self, frame: Frame, fault: str) -> None:
        frame.stage, frame.fault = Stage.LOST, fault
        self.lost.add(frame)

    def adopt(self, frame: Frame) -> None:
        """A lender has written it, and it is still to be listed."""
        self._adopted.append(frame)

    def next_note(self, *, is_current: bool) -> Note | None:
        """A drop waits until the last put before it, or a later one, is durable.

        Or a job that keeps only its latest snapshot could be killed with none on disk. No drop
        waits if the index `is_current`, with nothing more to come.
        """
        note, frames = Note(next(self.tickets), [], [], [], []), _first(self._adopted, 1)
        if frames and (place := frames[0].place):
            note.frames.append(Record(frames[0].number, place, contents_of(frames[0])))
        else:
            frames = _first(self._void, _MOST_VOID)
            note.void.extend(frame.number for frame in frames)
            while self._losses and len(note.dropped) + len(note.unused) < _MOST_LOSSES:
                serial, loss = self._losses[0]
                if serial > self._safe_serial and not is_current:
                    break
                self._losses.popleft()
                if isinstance(loss, str):
                    note.unused.append(loss)
                else:
                    note.dropped.append((loss, serial))
        if not (frames or note.dropped or note.unused):
            return None
        self.unanswered[note.ticket] = note, frames
        return note

    def hear_committed(self, ticket: int) -> None:
        for frame in self.unanswered.pop(ticket)[1]:
            self.settle(frame)

    def settle(self, frame: Frame) -> None:
        self.owed.discard(frame)
        if frame.stage is Stage.AWAY:
            frame.stage = Stage.DURABLE
        while self._line and self._line[0] not in self.owed:
            first = self._line.popleft()
            for row in first.rows if first.place else ():
                self._note_durable(row)
        self._store.bury_if_dead(frame)

    def _note_durable(self, row: Row) -> None:
        """A snapshot's rows come in order, less those in void frames."""
        entry = row.entry
        serial, size_bytes = self._tally
        self._tally = entry.serial, row.size_bytes + size_bytes * (serial == entry.serial)
        if self._tally[1] == entry.form.size_bytes:
            self.last_durable, self._safe_serial = entry.key, entry.serial
            older, entry.older = entry.older, None
            self._store.release(older)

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
                self._losses.append((self._last_serial, file))


def _series(file: str) -> str:
    found = SEGMENT.fullmatch(file)
    return found[1] if found else file


def _first(queue: deque[Frame], most: int) -> list[Frame]:
    return [queue.popleft() for _ in range(min(most, len(queue)))]
