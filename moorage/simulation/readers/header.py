"""Finds a table's header among its first lines, and how its columns are parted."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.errors import BadInputError
from moorage.simulation.readers import columns
from moorage.units import printable

USUAL_DELIMITERS = (",", ";", "\t", "|")
# Any run of white space.
BLANKS = ""
_RULE = re.compile(r" *-+( +-+)+\s*")
_LONGEST_HEADER = 20_000


@dataclass(frozen=True)
class Header:
    # Of the last line before the rows.
    line: int
    names: tuple[str, ...]
    delimiter: str
    # Where each column lies, in sacct's padded layout.
    spans: tuple[slice, ...] = ()
    # Columns without a name at the end.
    unnamed: int = 0


def find(head: Sequence[str]) -> Header:
    nearest: tuple[int, Header] | None = None
    for number, line in enumerate(head, 1):
        if not line.strip() or len(line) > _LONGEST_HEADER:
            continue
        header = _header(number, line.rstrip("\n"), head[number] if number < len(head) else "")
        found = columns.roles(header.names)
        if not columns.lacking(found):
            return header
        if len(found) >= 2 and (nearest is None or len(found) > nearest[0]):
            nearest = len(found), header
    if nearest is None:
        first = next(line.strip() for line in head if line.strip())
        raise BadInputError(
            f"it is not SWF or sacct's JSON, and no line names its columns; it begins "
            f"`{printable(first, 60)}`. Export it with a header, or name the columns in order, "
            "as in --columns=JobID,Submit,Start,End,NNodes"
        )
    raise _lacks(f"the header ({printable(', '.join(nearest[1].names), 120)})", nearest[1].names)


def given(names: Sequence[str], head: Sequence[str]) -> Header:
    """For a file without a header: the delimiter is what parts most lines into that many cells."""
    if columns.lacking(columns.roles(names)):
        raise _lacks("--columns", names)
    lines = [line.rstrip("\n") for line in head if line.strip()]

    def fitting(delimiter: str) -> int:
        return sum(
            len(split(line.removesuffix(delimiter), delimiter)) == len(names) for line in lines
        )

    delimiter = max(_delimiters(lines[0]), key=lambda each: (fitting(each), len(each)))
    if not fitting(delimiter):
        raise BadInputError(f"--columns names {len(names)} columns, but no line has that many")
    return Header(0, tuple(names), delimiter)


def _lacks(what: str, names: Sequence[str]) -> BadInputError:
    missing = " or ".join(columns.lacking(columns.roles(names)))
    return BadInputError(
        f"{what} has no column for {missing}. From Slurm, export with: {columns.SACCT_LINE}"
    )


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == BLANKS:
        return line.split()
    if delimiter in USUAL_DELIMITERS and '"' in line and len(line) < csv.field_size_limit():
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return line.split(delimiter)


def _header(number: int, line: str, below: str) -> Header:
    if _RULE.fullmatch(below):
        spans = tuple(slice(*dashes.span()) for dashes in re.finditer("-+", below))
        return Header(number + 1, tuple(line[span].strip() for span in spans), BLANKS, spans)

    # Of `|` and `|#`, which both seem to work, the longer is right.
    def merit(delimiter: str) -> tuple[int, bool, int, int]:
        names = split(line, delimiter)
        return len(columns.roles(names)), delimiter != BLANKS, len(names), len(delimiter)

    delimiter = max(_delimiters(line), key=merit)
    names = [name.strip() for name in split(line, delimiter)]
    if delimiter == BLANKS and " ".join(names) == line.rstrip() and columns.is_sacct(names):
        delimiter = " "
    # sacct --parsable ends each line with a delimiter, and spreadsheets add empty columns.
    width = len(names)
    while names and not names[-1]:
        names.pop()
    return Header(number, tuple(names), delimiter, unnamed=width - len(names))


def _delimiters(line: str) -> list[str]:
    gaps = Counter(gap.strip(' "') for gap in re.findall(r"[\W_]+", line))
    gaps.update(gap.strip(' "') for gap in columns.SACCT_NAME.split(line)[1:-1])
    odd = [gap for gap, _ in gaps.most_common(4) if gap and line.count(gap) > 1]
    return [each for each in (*USUAL_DELIMITERS, *odd, BLANKS) if each in line]
