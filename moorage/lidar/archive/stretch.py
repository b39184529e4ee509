"""Stores one stretch of a drive: key scans, a map part if that pays, and then the other scans."""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from moorage.errors import MoorageError
from moorage.lidar import bounds, codec
from moorage.lidar.archive import basemap, spacing
from moorage.lidar.archive.basemap import Cloud
from moorage.lidar.archive.catalogue import places_of
from moorage.lidar.archive.segments import (
    SCANS_A_MAP_SLOT,
    SLOT_BYTES,
    Address,
    Kind,
    Record,
    Slot,
    Writer,
    pose_bytes,
)
from moorage.lidar.archive.source import Scan, Source
from moorage.lidar.files.access import about
from moorage.lidar.frames import relative

_REACH_M = {Kind.KEY: spacing.KEY_REACH_M, Kind.MAP: spacing.STRETCH_M}
_MOST_DRIVES_TRIED = 4
# A key scan of fewer bytes than this share of a scan's is too coarse to stand in for one's own.
_LEAST_KEY_SHARE = 0.5
_TRIAL_SCANS = 3
# The trial is a sample, so a map part must seem to save this many times its cost.
_MAP_MARGIN = 2
# About what a record spends on naming a reference.
_ADDRESS_BYTES = 25


class Stretch:
    def __init__(
        self,
        source: Source,
        places: dict[int, np.ndarray],
        writer: Writer,
        load: Callable[[Address], Cloud],
    ) -> None:
        self._source, self._places, self._writer, self._load = source, places, writer, load
        self._tolerance = bounds.for_codec(source.tolerance)
        self._usable: list[Slot] = []

    def store(self, nearby: list[Slot], hurt_keys: list[int]) -> Iterator[Slot]:
        """Yields each record's slot once it is stored."""
        self._choose_drives(nearby)
        # Stored alone again, they serve the scans of other drives that referred to them.
        for number in hurt_keys:
            yield self._store(self._source.scan(number), [])
        numbers = [number for number in self._places if number not in hurt_keys]
        places = np.reshape([self._places[number] for number in numbers], (-1, 3))
        keys = places_of([slot for slot in self._usable if slot.kind is Kind.KEY])
        chosen = [numbers[at] for at in spacing.new_keys(places, keys)]
        for number in chosen:
            yield self._store(self._source.scan(number), [])
        others = [number for number in numbers if number not in chosen]
        if len(others) >= SCANS_A_MAP_SLOT and (part := self._new_map_part(others)):
            self._usable = [slot for slot in self._usable if slot.kind is Kind.KEY] + [part]
            yield part
        for number in others:
            yield self._store(self._source.scan(number), self._nearest(number, *_REACH_M))

    def _choose_drives(self, nearby: list[Slot]) -> None:
        """Tries other drives once each, since poses may be in a frame that they do not share."""
        own = self._source.recording.name
        self._usable = [slot for slot in nearby if slot.address.drive == own]
        numbers, places = list(self._places), np.array([*self._places.values()])
        pairs: dict[str, list[tuple[float, int, Slot]]] = {}
        for slot in nearby:
            apart_m = np.linalg.norm(places - slot.place, axis=1)
            if slot.address.drive != own and apart_m.min() <= _REACH_M[slot.kind]:
                pair = apart_m.min() / _REACH_M[slot.kind], numbers[apart_m.argmin()], slot
                pairs.setdefault(slot.address.drive, []).append(pair)
        for drive in sorted(pairs, key=lambda name: -len(pairs[name]))[:_MOST_DRIVES_TRIED]:
            for _, number, slot in sorted(pairs[drive], key=lambda pair: pair[0]):
                if self._is_sound(slot):
                    trial = self._encode(self._source.scan(number), [self._load(slot.address)])
                    self._usable += [each for _, _, each in pairs[drive] if _serves(each, trial)]
                    break

    def _is_sound(self, slot: Slot) -> bool:
        try:
            self._load(slot.address)
        except MoorageError:
            return False
        return True

    def _nearest(self, number: int, *kinds: Kind) -> list[Slot]:
        """One of each kind, if there is one within reach."""
        found = []
        for kind in kinds:
            slots = [slot for slot in self._usable if slot.kind is kind]
            apart_m = np.linalg.norm(places_of(slots) - self._places[number], axis=1)
            order = [
                at for at in np.argsort(apart_m, kind="stable") if apart_m[at] <= _REACH_M[kind]
            ]
            found.append(next((slots[at] for at in order if self._is_sound(slots[at])), None))
        return [slot for slot in found if slot]

    def _new_map_part(self, numbers: list[int]) -> Slot | None:
        """Only if these scans alone pay for it, against what they could refer to already."""
        nearest = [slot for number in numbers for slot in self._nearest(number, Kind.KEY)]
        keys = spacing.spread(list(dict.fromkeys(nearest)), basemap.MOST_KEYS)
        if len(keys) < 2:
            return None
        clouds = {slot.address: self._load(slot.address) for slot in keys}
        part = basemap.build(clouds)
        cloud = basemap.points_of(part, [points for points, _ in clouds.values()]), part.pose
        savings = []
        for number in spacing.spread(numbers, _TRIAL_SCANS):
            scan = self._source.scan(number)
            key = [self._load(slot.address) for slot in self._nearest(number, Kind.KEY)]
            old = [self._load(slot.address) for slot in self._nearest(number, Kind.MAP)]
            without, with_it = self._encode(scan, key + old), self._encode(scan, [*key, cloud])
            savings.append(_cost_bytes(without) - _cost_bytes(with_it))
        cost_bytes = len(msgspec.msgpack.encode(part)) + SLOT_BYTES
        if np.mean(savings) * len(numbers) < _MAP_MARGIN * cost_bytes:
            return None
        return self._writer.append(None, part, places_of(keys).mean(axis=0), 0, len(cloud[0]))

    def _encode(self, scan: Scan, clouds: list[Cloud]) -> codec.Packed:
        references = [codec.Reference(points, relative(scan.pose, pose)) for points, pose in clouds]
        with about(self._source.recording.files[scan.number]):
            return codec.encode(scan.points, self._tolerance, references)

    def _store(self, scan: Scan, slots: list[Slot]) -> Slot:
        packed = self._encode(scan, [self._load(slot.address) for slot in slots])
        used = tuple(slots[index].address for index in packed.used)
        record = Record(scan.name, pose_bytes(scan.pose), used, packed.data)
        slot = self._writer.append(scan.number, record, scan.place, scan.checksum, len(scan.points))
        if slot.kind is Kind.KEY:
            self._usable.append(slot)
        return slot


def _serves(slot: Slot, trial: codec.Packed) -> bool:
    is_fine = slot.address.size_bytes >= _LEAST_KEY_SHARE * len(trial.data)
    return bool(trial.used) and (is_fine or slot.kind is Kind.MAP)


def _cost_bytes(packed: codec.Packed) -> int:
    return len(packed.data) + _ADDRESS_BYTES * len(packed.used)
