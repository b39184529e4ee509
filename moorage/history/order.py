"""The hinted order of reads, and how far the job and each level's prefetch have got in it."""

import bisect
from collections.abc import Mapping

from moorage.history.frames import DURABLE, Entry, Frame
from moorage.policies.history import eviction
from moorage.policies.history.eviction import NEVER, NOW

# Two reads so close together in the hint show that the job has moved there.
_NEAR = 16


class Order:
    def __init__(self, entries: Mapping[int, Entry]) -> None:
        self._entries = entries
        self.keys: list[int] = []
        self._places: dict[int, list[int]] = {}
        self.cursor = 0
        # By depth: all before this place is at that level, or on its way.
        self.fetched = [0] * DURABLE
        self._stray: list[int] = []
        # Reads in a row that followed the cursor, and that lay together elsewhere; and how many
        # of those it takes to move it.
        self._followed, self._streak, self._patience = 0, 0, 1

    def replace(self, keys: list[int]) -> set[Frame]:
        """Returns the frames whose next use may have changed, as `note_read` does."""
        changed = self._frames_between(0, len(self.keys))
        for frame in changed:
            frame.uses = []
        self.keys, self._places, self._stray = keys, {}, []
        self.cursor, self.fetched = 0, [0] * DURABLE
        for place, key in enumerate(keys):
            self._places.setdefault(key, []).append(place)
            if entry := self._entries.get(key):
                for row in entry.rows:
                    row.frame.uses.append(place)
                    changed.add(row.frame)
        return changed

    def note_put(self, entry: Entry) -> bool:
        """Whether the hint names it."""
        if places := self._places.get(entry.key):
            first = bisect.bisect_left(places, self.cursor)
            for row in entry.rows:
                for place in places[first : first + _NEAR]:
                    bisect.insort(row.frame.uses, place)
                # The first pieces of a large one may have left the cache already.
                if entry.rows[1:]:
                    self.note_missing(row.frame)
        return bool(places)

    def note_new(self, frame: Frame) -> None:
        frame.uses = sorted(at for row in frame.rows for at in self._places.get(row.entry.key, ()))

    def is_scattered(self, frame: Frame) -> bool:
        """Whether the hint has its snapshots read apart."""
        first = bisect.bisect_left(frame.uses, self.cursor)
        return eviction.is_scattered(frame.uses[first : first + frame.live], frame.live)

    def note_read(self, key: int) -> set[Frame] | None:
        """One read out of turn moves nothing, so a hint survives a look elsewhere."""
        cursor = self.cursor
        if cursor < len(self.keys) and self.keys[cursor] == key:
            self.cursor, self._stray, self._followed = cursor + 1, [], self._followed + 1
            if self._followed == _NEAR:
                self._patience = 1
            return None
        if not (places := self._places.get(key)):
            return None
        first = bisect.bisect_left(places, cursor)
        near = places[first : first + _NEAR] + places[max(0, first - _NEAR) : first][::-1]
        before, self._stray = self._stray, near
        place = next((p for p in near if any(0 < p - earlier <= _NEAR for earlier in before)), None)
        self._followed, self._streak = 0, 0 if place is None else self._streak + 1
        if place is None or self._streak < self._patience:
            return None
        # A jump refills the cache, so a job that keeps jumping must be the surer each time.
        self.cursor, self._streak, self._patience = place + 1, 0, min(2 * self._patience, _NEAR)
        self.fetched = [min(at, place + 1) for at in self.fetched]
        return self._frames_between(min(cursor, place), max(cursor, place + 1))

    def note_missing(self, frame: Frame) -> None:
        if frame.uses and (place := self._hinted_use(frame)) != NEVER:
            self.fetched = [min(at, place) for at in self.fetched]

    def next_use(self, frame: Frame) -> int:
        return NOW if frame.is_wanted else self._hinted_use(frame)

    def _hinted_use(self, frame: Frame) -> int:
        found = bisect.bisect_left(frame.uses, self.cursor)
        return frame.uses[found] if found < len(frame.uses) else NEVER

    def _frames_between(self, start: int, end: int) -> set[Frame]:
        entries = filter(None, map(self._entries.get, self.keys[start:end]))
        return {row.frame for entry in entries for row in entry.rows}
