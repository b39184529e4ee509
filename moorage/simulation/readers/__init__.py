"""Reads a job log, whatever its format."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

from moorage.errors import BadInputError
from moorage.simulation.readers import header, sacct_json, swf, table
from moorage.simulation.trace import UNREADABLE, Trace
from moorage.tables import source
from moorage.units import printable

# Titles, warnings and SWF's comments end well before this line.
_HEAD_LINES = 500
# JSON may be one long line.
_HEAD_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Hints:
    """What a table may not say of itself."""

    columns: Sequence[str] = ()
    day_first: bool | None = None
    decimal: str | None = None
    # Take jobs' sizes from their CPUs, not their nodes.
    by_processor: bool = False


def read_trace(
    path: str | os.PathLike[str],
    hints: Hints | None = None,
    *,
    max_bytes: int = source.MAX_BYTES,
    progress: Callable[[float], None] | None = None,
) -> Trace:
    """`-` is standard input. `progress` is told the share that has been read."""
    name = os.fspath(path)
    try:
        with source.open_text(name, max_bytes) as (text, size_bytes):
            lines = partial(source.lines, text, size_bytes, progress)
            trace = _read(text, lines, hints or Hints())
        if not trace and UNREADABLE in trace.skipped:
            raise BadInputError(f"no job can be read; {trace.first_skipped[UNREADABLE]}")
    except source.TooLargeError as error:
        raise BadInputError(f"{printable(name)}: {error}, or raise --max-input") from None
    except BadInputError as error:
        raise BadInputError(f"{printable(name)}: {error}") from None
    return trace


def _read(text: IO[str], lines: table.Lines, hints: Hints) -> Trace:
    if sacct_json.recognises(text.read(_HEAD_CHARACTERS).splitlines(keepends=True)):
        text.seek(0)
        return sacct_json.read(text.read(), hints.by_processor)
    head = list(itertools.islice(lines(), _HEAD_LINES))
    if not any(line.strip() for line in head):
        raise BadInputError("it is empty" if len(head) < _HEAD_LINES else "it begins with no text")
    if any(line.startswith(("%YAML", "jobs:\n")) for line in head):
        raise BadInputError("it is YAML; export it with sacct --json or --parsable2")
    if hints.columns:
        found = header.given(hints.columns, head)
    elif swf.recognises(head):
        return swf.read(lines())
    else:
        found = header.find(head)
    return table.read(lines, found, hints.day_first, hints.decimal, hints.by_processor)
