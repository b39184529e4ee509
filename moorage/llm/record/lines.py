"""Decodes a record's lines, and counts those that cannot be used."""

import re
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from moorage.errors import BadInputError
from moorage.llm.record import VERSION, Hold, Line, Run
from moorage.llm.record.source import OPENING, Source
from moorage.units import printable

_DECODER = msgspec.json.Decoder(Line)
_KINDS = tuple(kind.__struct_config__.tag for kind in get_args(Line))
# A later release's kinds are spelled as ours; anything else is damage.
_A_KIND = re.compile(r"[a-z][a-z0-9_]*")
# No count or time of a server's comes near it, and sums of such stay exact enough in floats.
LARGEST = 1e12


class Lines:
    """Iterates over what can be read. None stands for a run whose first line cannot be."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.number = self.blank = self.damaged = self.cut = 0
        self.first_damaged = 0
        # What is wrong with the first run whose line is JSON, and not a run's.
        self.run_fault = ""

    def __iter__(self) -> Iterator[Line | None]:
        # A line that breaks off was cut if a run or the file's end follows, and else damaged.
        broken = 0
        for texts in self._source:
            for text in texts:
                self.number += 1
                try:
                    line: Line | None = _DECODER.decode(text)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    if not text.strip(b" \t\r\0"):
                        self.blank += 1
                        continue
                    if broken:
                        self.reject(broken)
                    broken, line = self._rescue(text)
                    if line is None:
                        if b'"run"' in text:
                            yield None
                        continue
                if broken:
                    if type(line) is Run:
                        self.cut += 1
                    else:
                        self.reject(broken)
                    broken = 0
                if type(line) is Run and not _is_sound(line):
                    self.reject(self.number)
                    yield None
                    continue
                yield line
        self.cut += bool(broken)

    def reject(self, number: int) -> None:
        self.damaged += 1
        self.first_damaged = self.first_damaged or number

    def _rescue(self, text: bytes) -> tuple[int, Line | None]:
        """The line's number if it breaks off, else 0; and what it holds."""
        if isinstance(whole := _json(text), dict):
            return 0, self._convert(whole)
        starts = [match.start() for match in OPENING.finditer(text)]
        # The next run's first line continues the last one of a run that was killed.
        last = _json(text[starts[-1] :]) if starts else None
        if isinstance(last, dict):
            return self.number, self._convert(last)
        if starts or b'{"kind"'.startswith(text.rstrip()):
            return self.number, None
        self.reject(self.number)
        return 0, None

    def _convert(self, fields: dict[str, Any]) -> Line | None:
        kind = fields.get("kind")
        if kind == "run":
            _check_version(fields.get("version"))
        if isinstance(kind, str) and kind not in _KINDS and _A_KIND.fullmatch(kind):
            return None
        if isinstance(hold := fields.get("hold"), str) and hold not in get_args(Hold):
            fields["hold"] = "other"
        try:
            line: Line = msgspec.convert(fields, Line)
        except msgspec.ValidationError as error:
            if kind == "run":
                self.run_fault = self.run_fault or f"line {self.number:,}: {printable(str(error))}"
            self.reject(self.number)
            return None
        return line


def _json(text: bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _check_version(version: object) -> None:
    if isinstance(version, int) and version > VERSION:
        raise BadInputError(
            f"it is a record of version {version}, and this Moorage reads up to {VERSION}; "
            "use a newer Moorage"
        )


def _is_sound(run: Run) -> bool:
    _check_version(run.version)
    sizes = [run.version, run.max_num_seqs, run.max_num_batched_tokens]
    sizes += [size for group in run.groups for size in group if size is not None]
    # An encoder has no cache, so no groups and no blocks.
    sizes += [run.blocks] if run.groups else []
    return (
        all(0 < size < LARGEST for size in sizes)
        and all(0 <= each < LARGEST for each in (run.engine, run.blocks, run.block_bytes))
        and 0 <= run.started < 1e11
        and 0 <= run.watermark <= 1
    )
