"""The folder of results. Each run appends to a file of its own, so that none needs a lock."""

import os
import secrets
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from moorage.checkpoint.folder import Folder, make_durably
from moorage.errors import BadInputError, MoorageError
from moorage.llm.search.settings import Settings
from moorage.units import printable

VERSION = 1
_FILES = "results-*.jsonl"
_NO_FLAG = {
    "problems": "another file of problems",
    "prompt": "another --prompt",
    "scorer_source": "another version of the scorer's file",
    "revision": "another release's strategies",
}


class Result(msgspec.Struct, frozen=True):
    problem: int
    id: str | None
    strategy: str
    budget: int
    tokens: int
    lost_tokens: int
    # How many solutions had an answer.
    solutions: int
    answer: str | None
    expected: str | None
    # None where no answer is expected.
    correct: bool | None
    solution: str | None


class _Version(msgspec.Struct):
    format: Literal["moorage-search"]
    version: int


class _Header(_Version):
    settings: Settings


@dataclass
class Found:
    settings: Settings | None = None
    # By problem, strategy and budget.
    results: dict[tuple[int, str, int], Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_results(folder: Path, settings: Settings | None = None) -> Found:
    """Refuses a folder with other settings than these, or than its own first file's."""
    found = Found(settings)
    try:
        names = os.listdir(folder) if folder.exists() else []
        for path in sorted(folder / name for name in names if Path(name).match(_FILES)):
            _read_file(path, found)
    except OSError as error:
        raise BadInputError(f"{printable(str(error.filename))}: {error.strerror}") from None
    return found


def _read_file(path: Path, found: Found) -> None:
    shown = printable(str(path))
    # What follows the last newline was being written when its run was killed, or still is.
    lines = path.read_bytes().split(b"\n")[:-1]
    if not lines:
        return
    try:
        if (version := msgspec.json.decode(lines[0], type=_Version).version) > VERSION:
            raise BadInputError(f"{shown}: it has version {version} of the format; upgrade Moorage")
        settings = msgspec.json.decode(lines[0], type=_Header).settings
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInputError(f"{shown}: line 1 is damaged ({error}); move the file away") from None
    found.settings = found.settings or settings
    if settings != found.settings:
        raise BadInputError(
            f"{shown}: these results were made with {_differences(settings, found.settings)}; "
            "other settings need another --out"
        )
    for number, line in enumerate(lines[1:], 2):
        try:
            result = msgspec.json.decode(line, type=Result)
        except (msgspec.DecodeError, UnicodeDecodeError):
            found.notes.append(f"{shown}: line {number} is damaged, and is left out")
        else:
            found.results.setdefault((result.problem, result.strategy, result.budget), result)


def _differences(theirs: Settings, ours: Settings) -> str:
    return " and ".join(
        _NO_FLAG.get(name) or printable(f"--{name.replace('_', '-')}={value}")
        for name, value in msgspec.structs.asdict(theirs).items()
        if value != getattr(ours, name)
    )


class Writer:
    """The file is made with its first result, so a run that fails early binds the folder to
    nothing."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._path = folder / _FILES.replace("*", secrets.token_hex(8))
        self._header = [_Header("moorage-search", VERSION, settings)]
        try:
            make_durably(os.path.abspath(folder))
        except OSError as error:
            raise BadInputError(f"--out={printable(str(folder))}: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise BadInputError(f"--out={printable(str(folder))}: it cannot be written")

    def add(self, results: Sequence[Result]) -> None:
        """They are durable when this returns."""
        if self._header:
            # A run with other settings may have found the folder empty too, and written first.
            read_results(self._path.parent, self._header[0].settings)
        try:
            with self._path.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines([*self._header, *results]))
                file.flush()
                os.fsync(file.fileno())
            if self._header:
                with closing(Folder.at(str(self._path.parent))) as folder:
                    folder.sync()
        except OSError as error:
            raise MoorageError(
                f"{printable(str(self._path))}: {error.strerror}; a rerun goes on from here"
            ) from None
        self._header = []
