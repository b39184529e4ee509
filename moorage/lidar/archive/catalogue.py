"""What the archive holds near a place that a scan could refer to: key scans and map parts."""

import contextlib
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from moorage.errors import MoorageError
from moorage.lidar.archive.drives import Drive, drive_names
from moorage.lidar.archive.segments import Kind, Slot


class Catalogue:
    def __init__(self, archive: Path) -> None:
        self._archive = archive
        self._drives: dict[str, Drive] = {}
        # Other adders may be at work, so only a complete drive is not read again.
        self._complete: dict[str, list[Slot]] = {}

    def near(self, places: np.ndarray, reach_m: float) -> list[Slot]:
        low, high = places.min(axis=0) - reach_m, places.max(axis=0) + reach_m
        slots = []
        for name in drive_names(self._archive):
            # A drive that is newer, or closed to this user, only goes unused.
            with contextlib.suppress(MoorageError):
                slots += self._within(name, low, high)
        apart_m = KDTree(places).query(places_of(slots))[0]
        return [slots[index] for index in np.flatnonzero(apart_m <= reach_m)]

    def _within(self, name: str, low: np.ndarray, high: np.ndarray) -> list[Slot]:
        if name not in self._drives:
            self._drives[name] = Drive(self._archive, name)
        drive = self._drives[name]
        if not drive.manifest:
            return []
        if (area := drive.manifest.area) and ((high < area[0]).any() or (low > area[1]).any()):
            return []
        if name in self._complete:
            return self._complete[name]
        contents = drive.contents()
        slots = [slot for slot in contents.slots() if slot.kind is Kind.KEY] + contents.map_parts
        if len(contents.scans) == len(drive.manifest.scans):
            self._complete[name] = slots
        return slots


def places_of(slots: list[Slot]) -> np.ndarray:
    return np.reshape([slot.place for slot in slots], (-1, 3))
