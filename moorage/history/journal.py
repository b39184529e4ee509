"""Read a history's index, and begin the next attempt's. docs/history-format.md has the format."""

import contextlib
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

import msgspec

from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames.files import INDEX, SEGMENT, Commit, index_name, line_of, text_of
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.history.frames import DURABLE, Entry, Form, Frame, Row, Stage
from moorage.protocol.flusher import Count
from moorage.protocol.history import Record
from moorage.units import printable

FORMAT, VERSION = "moorage-history", 1
_RECORDS_IN_A_LINE = 256


class Header(msgspec.Struct):
    format: str
    version: int
    # Frames from this one on count only up to the first that is missing.
    first_frame: Count = 0
    first_serial: Count = 0
    # How many lines came with the header, none of which can be torn.
    base_lines: Count = 0


class Contents(msgspec.Struct):
    raw_bytes: Count
    # 0 if the frame is stored raw.
    width: Count
    forms: list[Form]
    # Key, serial number, form, start in the snapshot, start in the frame, and size.
    rows: list[tuple[int, int, Count, Count, Count, Count]]
    # The raw and the stored size of each, if it has several.
    parts: list[tuple[Count, Count]]


class Stored(NamedTuple):
    entries: dict[int, Entry]
    frames: list[Frame]
    next_frame: int = 0
    next_serial: int = 0


def contents_of(frame: Frame) -> msgspec.Raw:
    forms: dict[Form, int] = {}
    rows = [
        (entry.key, entry.serial, forms.setdefault(entry.form, len(forms)), start, at, size)
        for entry, _, start, at, size in frame.rows
    ]
    width = frame.width * frame.is_packed
    contents = Contents(frame.raw_bytes, width, list(forms), rows, frame.parts)
    return msgspec.Raw(msgspec.json.encode(contents))


def newest_index(folder: Folder) -> int:
    """Its attempt, or 0."""
    return max((int(m[1]) for m in map(INDEX.fullmatch, folder.names(".")) if m), default=0)


def read(folder: Folder, directory: str, *, salvage: bool) -> Stored:
    """With `salvage`, damage is told and passed over. Without, the next write would bury it."""
    while attempt := newest_index(folder):
        name = index_name(attempt)
        try:
            lines = folder.read(name).splitlines(keepends=True)
        except FileNotFoundError:  # A writer has just replaced it.
            if name in folder.names("."):
                raise
            continue
        path = printable(f"{directory}/{name}")
        try:
            return _stored(*_decoded(lines, path, salvage=salvage))
        except (msgspec.MsgspecError, IndexError) as error:
            raise CheckpointError(f"{path} is not a history's index: {error}") from error
    if any(map(SEGMENT.fullmatch, folder.names("."))):
        raise CheckpointError(
            f"{printable(directory)} has a history's frames but no index; "
            "restore the index, or delete the folder"
        )
    return Stored({}, [])


def _decoded(lines: list[bytes], path: str, *, salvage: bool) -> tuple[Header, list[Commit], bool]:
    texts = list(map(text_of, lines))
    if not texts or texts[0] is None:
        raise CheckpointError(f"{path} is damaged in its first line, or is no history's index")
    header = msgspec.json.decode(texts[0], type=Header)
    if header.format != FORMAT or header.version > VERSION:
        raise CheckpointError(
            f"{path} is {printable(header.format)} version {header.version}, and this Moorage "
            f"reads up to version {VERSION}; upgrade it"
        )
    # A crash tears only the last line, which then lacks its end or has a hole of zeros.
    is_torn = texts[-1] is None and (not lines[-1].endswith(b"\n") or b"\0" in lines[-1])
    if is_torn:
        texts.pop()
    texts += [None] * (1 + header.base_lines - len(texts))
    if is_damaged := None in texts:
        fault = f"{path} is damaged in line {texts.index(None) + 1}"
        if not salvage:
            raise CheckpointError(f"{fault}; readonly=True reads the snapshots that are left")
        say(f"{fault}; some snapshots are missing, or are older versions")
    return header, [msgspec.json.decode(t, type=Commit) for t in texts[1:] if t], is_damaged


def _stored(header: Header, commits: list[Commit], is_damaged: bool) -> Stored:
    records = {record.number: record for commit in commits for record in commit.frames}
    accounted = {*records, *(number for commit in commits for number in commit.void)}
    end = header.first_frame
    while end in accounted:
        end += 1
    dropped: defaultdict[int, int] = defaultdict(lambda: -1)
    for key, serial in (pair for commit in commits for pair in commit.dropped):
        dropped[key] = max(dropped[key], serial)
    versions: dict[int, Entry] = {}
    frames = [
        _frame(record, versions)
        for number, record in sorted(records.items())
        if number < end or is_damaged
    ]
    entries: dict[int, Entry] = {}
    for serial, entry in sorted(versions.items()):
        is_whole = sum(row.size_bytes for row in entry.rows) == entry.form.size_bytes
        if is_whole and serial > dropped[entry.key]:
            entries.pop(entry.key, None)
            entries[entry.key] = entry
    for entry in entries.values():
        for row in entry.rows:
            row.frame.rows.append(row)
            row.frame.live += 1
    next_serial = max(header.first_serial, 1 + max(versions, default=-1))
    return Stored(entries, [frame for frame in frames if frame.live], end, next_serial)


def _frame(record: Record, versions: dict[int, Entry]) -> Frame:
    contents = msgspec.json.decode(record.contents, type=Contents)
    if not SEGMENT.fullmatch(record.place.file):
        raise msgspec.ValidationError("it names a file that is no segment")
    frame = Frame(record.number, Stage.DURABLE, DURABLE)
    frame.place, frame.xxh3 = record.place, record.place.xxh3
    frame.is_packed, frame.width = bool(contents.width), contents.width or 1
    frame.stored_bytes, frame.parts = record.place.size_bytes, contents.parts
    frame.raw_bytes = contents.raw_bytes if frame.is_packed else frame.stored_bytes
    for key, serial, form, start, at, size_bytes in contents.rows:
        entry = versions.setdefault(serial, Entry(key, serial, contents.forms[form]))
        # Copies trust these numbers.
        if at + size_bytes > frame.raw_bytes or start + size_bytes > entry.form.size_bytes:
            raise msgspec.ValidationError("a row lies outside its frame or its snapshot")
        entry.rows.append(Row(entry, frame, start, at, size_bytes))
        frame.on_device |= bool(entry.form.device)
    return frame


def base_of(stored: Stored) -> bytes:
    """The start of an index that holds just that."""
    records = [Record(f.number, f.place, contents_of(f)) for f in stored.frames if f.place]
    starts = range(0, len(records), _RECORDS_IN_A_LINE)
    header = Header(FORMAT, VERSION, stored.next_frame, stored.next_serial, len(starts))
    commits = (Commit(records[start : start + _RECORDS_IN_A_LINE]) for start in starts)
    return line_of(header) + b"".join(map(line_of, commits))


def begin(folder: Folder, attempt: int, base: bytes, files: Container[str]) -> None:
    """Publish the attempt's index, and then delete all that only older ones refer to."""
    name = index_name(attempt)
    try:
        folder.write(f"{name}.new", base, sync=True)
        folder.rename(f"{name}.new", name)
    finally:
        folder.remove(f"{name}.new")
    folder.sync()
    for other in folder.names("."):
        if INDEX.fullmatch(other.removesuffix(".new")) and other != name:
            folder.remove(other)
    remove_segments_but(folder, files)


def remove_segments_but(folder: Folder, files: Container[str]) -> None:
    with contextlib.suppress(OSError):
        for name in folder.names("."):
            if SEGMENT.fullmatch(name) and name not in files:
                folder.remove(name)
