"""Traces with named columns: CSV, TSV and the like."""

import csv
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from moorage.errors import BadInputError
from moorage.llm.traffic import columns
from moorage.llm.traffic.requests import Collector, Traffic
from moorage.tables.values import AmbiguousError, Spelling
from moorage.units import printable

Lines = Callable[[], Iterable[str]]

# Titles and comments end well before this line.
_HEAD_LINES = 200
_DELIMITERS = ",;\t| "
# A column may hold the prompts themselves.
_LONGEST_CELL = 1 << 26
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


class _Header(NamedTuple):
    line: int
    names: tuple[str, ...]
    delimiter: str
    found: columns.Columns


def read(lines: Lines, name: str) -> Traffic:
    """`lines` starts at the top each time that it is called."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    header = _header(lines)
    spelling = Spelling(None, None, point_is_decimal=header.delimiter in ", ")
    try:
        return _collect(lines, header, spelling).finish(name)
    except AmbiguousError:
        if (time := header.found.time) is not None:
            spelling.learn(cells[time] for _, cells in _rows(lines, header) if time < len(cells))
    try:
        return _either_order(lines, header, spelling, name)
    except AmbiguousError as error:
        # Its advice names flags of `moorage trace`.
        raise BadInputError(
            f"{str(error).partition(';')[0]}; write times as 2024-02-01 13:00:05, or as seconds "
            "in a file with commas between its cells"
        ) from None


def _either_order(lines: Lines, header: _Header, spelling: Spelling, name: str) -> Traffic:
    """Only the gaps between times count, so within one day either reading of a date will do."""
    if spelling.day_first is None:
        one, other = (
            _collect(lines, header, Spelling(order, spelling.decimal, header.delimiter in ", "))
            for order in (True, False)
        )
        traffic = one.finish(name)
        if np.array_equal(np.array(traffic.arrived_s), np.array(other.finish(name).arrived_s)):
            return traffic
    return _collect(lines, header, spelling).finish(name)


def _header(lines: Lines) -> _Header:
    first = ""
    for number, line in enumerate(itertools.islice(lines(), _HEAD_LINES), 1):
        first = first or line.strip()
        for delimiter in _DELIMITERS:
            names = tuple(next(_split([line.lstrip("#")], delimiter), ()))
            if found := columns.find(names):
                return _Header(number, names, delimiter, found)
    raise BadInputError(
        f"no line names columns of both lengths, {columns.WANTED}; "
        f"it begins `{printable(first, 60)}`"
    )


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        return (line.split() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _rows(lines: Lines, header: _Header) -> Iterator[tuple[int, list[str]]]:
    at = header.line

    def counted() -> Iterator[str]:
        nonlocal at
        for line in itertools.islice(lines(), header.line, None):
            at += 1
            yield line
        # Only an open quote takes this into the row before it.
        at += 1
        yield "\0"

    began = at + 1
    try:
        for cells in _split(counted(), header.delimiter):
            if cells and cells[-1].endswith("\0") and at > began:
                raise csv.Error
            if "".join(cells).strip(" \t\n\0"):
                yield began, [cell.strip(' \t\n"\u00a0') for cell in cells]
            began = at + 1
    except csv.Error:
        raise BadInputError(f"line {began:,}: a quote opens and is not closed") from None


def _collect(lines: Lines, header: _Header, spelling: Spelling) -> Collector:
    requests = Collector()
    prompt, output, time, unit_s = header.found
    # Tokens are whole, so the mark in 1,024 or 1.024 parts thousands.
    counts = Spelling(None, None, point_is_decimal=False)
    needed, width = max(prompt, output, time or 0) + 1, len(header.names)
    for at, cells in _rows(lines, header):
        if len(cells) < needed or any(cells[width:]):
            requests.skip("wrong number of fields", at, f"the header has {width}")
            continue
        if cells[prompt] == header.names[prompt].strip():
            # Files that were joined repeat it.
            continue
        if cells[0].lower().rstrip(":") in _SUMMARIES:
            requests.skip("a summary", at)
            continue
        try:
            lengths = _tokens(cells[prompt], counts), _tokens(cells[output], counts)
            arrived_s = math.nan if time is None else _moment(cells[time], spelling, unit_s)
        except BadInputError as error:
            raise type(error)(f"line {at:,}: {error}") from None
        except (ValueError, OverflowError):
            requests.skip("unreadable", at, printable(header.delimiter.join(cells), 60))
        else:
            requests.add(at, *lengths, arrived_s)
    return requests


def _moment(text: str, spelling: Spelling, unit_s: float) -> float:
    try:
        return spelling.moment(text, unit_s)
    except BadInputError:
        raise
    except (ValueError, OverflowError):
        return math.nan


def _tokens(text: str, counts: Spelling) -> float:
    if text.isdecimal():
        return float(text)
    counts.learn_from_count(text)
    try:
        return counts.number(text)
    except AmbiguousError:
        # A thousand is more likely than 1 to three places.
        return float(text.replace(",", "").replace(".", ""))
