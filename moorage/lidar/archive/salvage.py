"""Reads a sound record whose slot is lost, or whose key scan was hurt and has been mended."""

import contextlib
import functools
import re
from pathlib import Path

from moorage.errors import MoorageError
from moorage.lidar.archive.drives import Copies, Drive, Whole, gather, segments_of, whole
from moorage.lidar.archive.segments import (
    CHECKSUM_BYTES,
    Address,
    DamagedError,
    Kind,
    Record,
    Segment,
    Slot,
    parse_record,
    read_record,
)

# MessagePack for an array of four, a name and a pose. Coded points may look so by chance.
_RECORD_HEAD = re.compile(rb"\x94(?=(?:[\xa0-\xbf]|\xd9.)[^\0]{0,255}?\xc4\x60)", re.DOTALL)
_MOST_FALSE_HEADS = 16
_KEPT_SEGMENTS = 4


class Salvager:
    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self._records_in = functools.lru_cache(_KEPT_SEGMENTS)(_records_in)
        self._keys_in = functools.lru_cache(_KEPT_SEGMENTS)(_keys_in)

    def by_slots(self, copies: Copies) -> Whole:
        try:
            return whole(self._drive.archive, copies)
        except DamagedError:
            return whole(self._drive.archive, copies, self._read_or_twin)

    def by_any_means(self, number: int, name: str, copies: Copies) -> Whole:
        try:
            return self.by_slots(copies)
        except DamagedError:
            archive, scans = self._drive.archive, range(number, number + 1)
            for segment in segments_of(archive, self._drive.name, scans):
                with contextlib.suppress(DamagedError):
                    if at := self._records_in(segment).get(name):
                        return gather(archive, at, self._read_or_twin)
            raise

    def _read_or_twin(self, archive: Path, where: Address) -> Record:
        """A key scan that is stored again has the same bytes. The codec refuses any other."""
        try:
            return read_record(archive, where)
        except DamagedError:
            first, count, twins = where.segment.first, where.segment.count, []
            with contextlib.suppress(MoorageError):
                for segment in segments_of(archive, where.drive, range(first, first + count)):
                    if segment.name != where.segment:
                        twins += self._keys_in(segment)
            for twin in sorted(twins, key=lambda twin: abs(twin.start - where.start)):
                if twin.size_bytes == where.size_bytes:
                    with contextlib.suppress(DamagedError):
                        return read_record(archive, twin)
            raise


def _keys_in(segment: Segment) -> list[Address]:
    return [s.address for s in segment.table() if isinstance(s, Slot) and s.kind is Kind.KEY]


def _records_in(segment: Segment) -> dict[str, Address]:
    """By name, without the slots."""
    data, found = segment.read(), {}
    starts = [head.start() - CHECKSUM_BYTES for head in _RECORD_HEAD.finditer(data, CHECKSUM_BYTES)]
    ends = [*starts[1:], len(data)]
    for index, start in enumerate(starts):
        for end in ends[index : index + _MOST_FALSE_HEADS]:
            if record := parse_record(data[start:end]):
                found[record.name] = Address(segment.drive, segment.name, start, end - start)
                break
    return found
