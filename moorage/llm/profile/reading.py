"""Reads the files that were named into runs, and notes whatever is amiss with them."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from moorage.errors import BadInputError
from moorage.llm.profile.digest import Digest
from moorage.llm.profile.totals import Totals, total
from moorage.llm.record import Finished, Held, Run, Step
from moorage.llm.record.lines import Lines
from moorage.llm.record.source import CHUNK_BYTES, Source
from moorage.units import format_count, printable

_FIRST_LINE = re.compile(rb'"kind"\s*:\s*"run"')
_ENGINE = re.compile(r"\.dp\d+(?=\.|$)")
_SUFFIXES = re.compile(rf"{_ENGINE.pattern}|(\.(jsonl|ndjson|json))?(\.gz)?$")
_PACKED = {b"\xfd7zXZ": "xzcat", b"BZh": "bzcat", b"\x28\xb5\x2f\xfd": "zstdcat"}


def stem(name: str) -> str:
    """What the records of one server's engines have in common."""
    return _SUFFIXES.sub("", name)


def files(names: Sequence[str]) -> list[str]:
    """Each once. A folder stands for the records in it, and `-` for standard input."""
    found: dict[object, str] = {}
    for name in names:
        try:
            inside = [name]
            if name != "-" and os.path.isdir(name):
                inside = [str(path) for path in sorted(Path(name).iterdir()) if _is_record(path)]
            if not inside:
                raise BadInputError(f"{printable(name)}: no file in that folder is a record")
            for each in inside:
                status = None if each == "-" else os.stat(each)
                found.setdefault(status and (status.st_dev, status.st_ino), each)
        except OSError as error:
            where = printable(str(error.filename or name))
            raise BadInputError(f"{where}: {error.strerror}") from None
    return list(found.values())


def _is_record(path: Path) -> bool:
    """By its name, or else by its first line."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            first = next((lines[0] for lines in Source([file.read(8192)]) if lines), None)
    except OSError:
        first = None
    if first is None:
        return path.name.endswith((".jsonl", ".jsonl.gz"))
    return first.startswith(b"{") and bool(_FIRST_LINE.search(first))


@dataclass
class Reader:
    # Is told the share that has been read.
    tell: Callable[[float], None]
    notes: list[str] = field(default_factory=list)
    # Of lines that belong to no known run.
    stray: Totals = field(default_factory=Totals)
    _read_bytes: int = 0
    _size_bytes: int = 0

    def runs(self, names: Sequence[str]) -> Iterator[tuple[str, Run, Digest]]:
        self._size_bytes = sum(os.path.getsize(name) for name in names if os.path.isfile(name))
        for name in names:
            try:
                yield from ((name, run, digest) for run, digest in self._runs_of(name))
            except (BadInputError, OSError) as error:
                fault = error.strerror if isinstance(error, OSError) else error
                raise BadInputError(f"{printable(name)}: {fault}") from None
        self._note_other_engines(names)

    def _chunks(self, name: str) -> Iterator[bytes]:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            # A record that is growing is read as far as it went, so that reading ends.
            left = sys.maxsize
            if name != "-" and stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                left = status.st_size
            is_first = True
            while chunk := file.read(min(CHUNK_BYTES, left)):
                if is_first:
                    _check_packing(chunk)
                left, is_first = left - len(chunk), False
                self._read_bytes += len(chunk)
                self.tell(min(1, self._read_bytes / (self._size_bytes or sys.maxsize)))
                yield chunk

    def _runs_of(self, name: str) -> Iterator[tuple[Run, Digest]]:
        source = Source(self._chunks(name))
        lines = Lines(source)
        runs = dropped = stray = unfinished = 0
        for run, digest in _split(lines):
            lines.damaged += digest.rejected
            dropped += digest.dropped
            if run is not None:
                runs += 1
                unfinished += digest.tally.unfinished_share > 0
                yield run, digest
            else:
                totals = digest.tally.totals()
                stray += totals.steps + totals.requests + totals.aborted
                self.stray = total([self.stray, totals])
        if not runs and lines.run_fault:
            raise BadInputError(lines.run_fault)
        if not runs and stray:
            raise BadInputError('it has no sound line of the kind "run", which opens a record')
        if not runs and (lines.damaged or source.corrupt or lines.number > lines.cut + lines.blank):
            raise BadInputError("it is no record of a server; MOORAGE_LLM_RECORD=FILE makes one")
        notes = _faults(source, lines, dropped, stray) if runs else ["it is empty"]
        if unfinished and not notes:
            notes = [
                f"{'it' if runs == 1 else 'a run in it'} ends while requests were running, so the "
                "server is still at work or was stopped, and its own counters may be further on"
            ]
        self.notes += [f"{printable(name)}: {note}." for note in notes]

    def _note_other_engines(self, names: Sequence[str]) -> None:
        read = {os.path.realpath(name) for name in names}
        for folder, wanted in sorted({(Path(n).parent, stem(Path(n).name)) for n in names}):
            others = set(folder.glob("*.dp[0-9]*"))
            # Engine 0 has no tag, so `NAME.dp*` leaves it out.
            tagged = (path for path in others if os.path.realpath(path) in read)
            others |= {folder / _ENGINE.sub("", path.name) for path in tagged}
            for path in sorted(filter(os.path.isfile, others)):
                if stem(path.name) == wanted and os.path.realpath(path) not in read:
                    self.notes.append(
                        f"{printable(str(path))} is another engine's record, and was not named."
                    )


def _check_packing(head: bytes) -> None:
    for magic, tool in _PACKED.items():
        if head.startswith(magic):
            raise BadInputError(f"it is compressed; pipe it through {tool}, and give - as the file")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise BadInputError("it is in UTF-16, and a record is in UTF-8")


def _split(lines: Lines) -> Iterator[tuple[Run | None, Digest]]:
    run, digest = None, Digest()
    for line in lines:
        if isinstance(line, Step):
            digest.add_step(line)
        elif isinstance(line, Finished):
            digest.add_request(line)
        elif isinstance(line, Held):
            digest.held += 1
            digest.risks += min(max(line.risk, 0), 1)
        elif line is None or isinstance(line, Run):
            digest.close()
            yield run, digest
            run, digest = line, Digest()
        else:
            digest.dropped += max(0, line.lines)
    digest.close()
    yield run, digest


def _faults(source: Source, lines: Lines, dropped: int, stray: int) -> list[str]:
    faults = []
    if lines.cut or source.unclosed:
        times = max(lines.cut, source.unclosed)
        faults.append(
            f"it breaks off{f' {times} times' if times > 1 else ''}, as when a server was killed "
            "or is still writing; the rest was read, and the last steps may be missing"
        )
    if source.corrupt:
        faults.append("its gzip data is damaged, so the totals may be short")
    if lines.damaged:
        first = f", the first at line {lines.first_damaged:,}" if lines.first_damaged else ""
        faults.append(
            f"skipped {format_count(lines.damaged, 'damaged line')}{first}, so the totals are short"
        )
    if dropped:
        faults.append(
            f"the server dropped {format_count(dropped, 'line')} while its disk stalled, "
            "so the totals are short"
        )
    if stray:
        faults.append(
            f"a run's first line is missing, so {format_count(stray, 'line')} of it went into "
            "the totals alone"
        )
    return faults
