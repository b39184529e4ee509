"""What the archive holds near a place that a scan could refer to: key scans and map parts."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from moorage.errors import MoorageError
from moorage.lidar.archive import manifest
from moorage.lidar.archive.drives import drive_names, segments_of
from moorage.lidar.archive.segments import DamagedError, Kind, Segment, Slot, folder_of


@dataclass(frozen=True)
class _Table:
    """A segment's slots of key scans and map parts, unchecked, and their indices."""

    segment: Segment
    indices: np.ndarray
    rows: np.ndarray


class Catalogue:
    """An archive may have millions of slots, so only those nearby are checked and made objects."""

    def __init__(self, archive: Path) -> None:
        self._archive = archive
        self._outlines: dict[str, manifest.Outline] = {}
        # Other adders may be at work, so only a complete drive is not read again.
        self._complete: dict[str, list[_Table]] = {}

    def near(self, places: np.ndarray, reach_m: float) -> list[Slot]:
        low, high = places.min(axis=0) - reach_m, places.max(axis=0) + reach_m
        tables = []
        for name in drive_names(self._archive):
            # A drive that is newer, or closed to this user, only goes unused.
            with contextlib.suppress(MoorageError):
                tables += self._tables(name, low, high)
        slots = []
        for table in tables:
            inside = ((low <= table.rows["place"]) & (table.rows["place"] <= high)).all(axis=1)
            for at in np.flatnonzero(inside).tolist():
                slots.append(table.segment.parse(int(table.indices[at]), table.rows[at].tobytes()))
        sound = [slot for slot in slots if isinstance(slot, Slot)]
        apart_m = KDTree(places).query(places_of(sound))[0]
        return [sound[index] for index in np.flatnonzero(apart_m <= reach_m)]

    def _tables(self, name: str, low: np.ndarray, high: np.ndarray) -> list[_Table]:
        if name not in self._outlines:
            self._outlines[name] = manifest.outline(folder_of(self._archive, name))
        area, scans = self._outlines[name]
        if area and ((high < area[0]).any() or (low > area[1]).any()):
            return []
        if name in self._complete:
            return self._complete[name]
        tables, is_stored = [], np.zeros(scans, bool)
        for segment in segments_of(self._archive, name):
            with contextlib.suppress(DamagedError):
                rows = segment.rows()
                numbers = segment.scans.start + np.flatnonzero(rows["kind"][: len(segment.scans)])
                is_stored[numbers[numbers < scans]] = True
                indices = np.flatnonzero((rows["kind"] == Kind.KEY) | (rows["kind"] == Kind.MAP))
                tables.append(_Table(segment, indices, rows[indices]))
        if is_stored.all():
            self._complete[name] = tables
        return tables


def places_of(slots: list[Slot]) -> np.ndarray:
    return np.reshape([slot.place for slot in slots], (-1, 3))
