"""Tables with named columns: sacct's parsable and padded output, and CSV."""

import contextlib
import csv
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from moorage.errors import BadInputError
from moorage.simulation.readers import columns, parsable
from moorage.simulation.readers.header import BLANKS, USUAL_DELIMITERS, Header
from moorage.simulation.trace import EPOCH_ABOVE, LABELS, UNKNOWN, UNREADABLE, Collector, Trace
from moorage.tables.values import AmbiguousError, Spelling
from moorage.units import printable

Lines = Callable[[], Iterable[str]]

_MOMENTS = ("submit", "eligible", "start", "end")
_NEEDED = (*_MOMENTS, "wait", "run", "nodes", "processors", "tres")
_STEP = re.compile(r"(\d[\d_+]*)\.(?:(\d+)(?:\+\d+)?|batch|extern|interactive|\w*\+)")
_RUNNING = ("RUNNING", "SUSPENDED")
# A spreadsheet counts days from 1899: these are 1982 and 2064.
_SERIAL_DAYS = (30_000, 60_000)
_DAY_IN_DIGITS = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_OTHER_UNIT = re.compile(r"ms|min(ute)?s?|h((ou)?rs?)?|days?")
_IN_TRES = {
    unit: re.compile(rf"\b{kind}=(\d+(?:\.\d+)?[KM]?)")
    for unit, kind in (("node", "node"), ("processor", "cpu"))
}


def read(
    lines: Lines, header: Header, day_first: bool | None, decimal: str | None, by_processor: bool
) -> Trace:
    """`lines` starts at the top each time that it is called."""
    # Where the comma is the decimal mark, spreadsheets part cells with something else.
    spelling = Spelling(day_first, decimal, point_is_decimal=header.delimiter == ",")
    try:
        return _Reader(header, spelling, by_processor).read(_rows(lines, header))
    except AmbiguousError:
        spelling.learn(_values(lines, header, spelling))
        if header.delimiter == "," and spelling.decimal is None:
            spelling.decimal = "."
        return _Reader(header, spelling, by_processor).read(_rows(lines, header))


def _values(lines: Lines, header: Header, spelling: Spelling) -> Iterator[str]:
    """All numbers and dates, for other rows to settle what one left open."""
    found = columns.roles(header.names)
    for _, cells in _rows(lines, header):
        for role, column in found.items() if len(cells) == len(header.names) else ():
            if role in ("nodes", "processors"):
                spelling.learn_from_count(cells[column.index].strip())
            if role in (*_NEEDED, "limit"):
                yield cells[column.index].strip()


def _rows(lines: Lines, header: Header) -> Iterator[parsable.Row]:
    numbered = itertools.islice(enumerate(lines(), 1), header.line, None)
    delimiter = header.delimiter
    if header.spans:
        return _padded_rows(numbered, header.spans)
    if delimiter == BLANKS:
        return ((at, line.split()) for at, line in numbered)
    if columns.is_sacct(header.names) or delimiter not in USUAL_DELIMITERS:
        return parsable.rows(numbered, header)
    return _quoted_rows((line for _, line in numbered), header)


def _padded_rows(
    lines: Iterable[tuple[int, str]], spans: Sequence[slice]
) -> Iterator[parsable.Row]:
    """sacct pads by bytes, and a line break in a text counts as one."""
    # A blank and a line break end each row, unless an editor has trimmed it.
    full = spans[-1].stop + 2
    short: deque[tuple[int, bytes]] = deque()

    def row(at: int, data: bytes) -> parsable.Row:
        return at, [data[span].decode(errors="replace") for span in spans]

    for at, line in lines:
        # A byte that was not UTF-8 has become a character of three.
        short.append((at, line.replace("\ufffd", "?").encode()))
        while (size := sum(len(data) for _, data in short)) > full:
            yield row(*short.popleft())
        if size == full and short[-1][1].endswith(b" \n"):
            yield row(short[0][0], b"".join(data for _, data in short))
            short.clear()
    yield from itertools.starmap(row, short)


def _quoted_rows(lines: Iterable[str], header: Header) -> Iterator[parsable.Row]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    width, began = len(header.names), header.line + 1
    needed = 1 + max(c.index for role, c in columns.roles(header.names).items() if role in _NEEDED)
    try:
        for cells in reader:
            ended = header.line + reader.line_num
            if (
                len(cells) != width
                and len(cells) >= needed
                and not any(cells[width + header.unnamed :])
            ):
                # Spreadsheets add and drop empty cells at the end.
                cells = (cells + [""] * width)[:width]
            if ended > began and any(_swallows_rows(cell, header) for cell in cells):
                raise csv.Error
            yield began, cells
            began = ended + 1
    except csv.Error:
        raise BadInputError(f"line {began:,}: a quote opens and is not closed") from None


def _swallows_rows(cell: str, header: Header) -> bool:
    return any(
        line.count(header.delimiter) >= len(header.names) - 1 for line in cell.split("\n")[1:]
    )


class _Reader:
    def __init__(self, header: Header, spelling: Spelling, by_processor: bool) -> None:
        self._header, self._spelling = header, spelling
        self._columns = found = columns.roles(header.names)
        self._sacct = columns.is_sacct(header.names)
        self._labels = [label for label in LABELS if label in found]
        self._jobs = Collector(self._labels)
        has_nodes = "nodes" in found or ("tres" in found and not header.spans)
        if by_processor and not ("processors" in found or "tres" in found):
            raise BadInputError("--cpus-per-node needs a column of CPUs, such as NCPUS or cpus")
        self._unit = "node" if has_nodes and not by_processor else "processor"
        self._timed = any(role in found for role in _MOMENTS)
        self._names = [columns.plain(name) for name in header.names]
        # In Slurm a bare limit is minutes. Other tables share some of its names, such as ncpus.
        limit = found.get("limit")
        self._slurms_limit = self._sacct and limit is not None and limit.name.lower() == "timelimit"
        parsers: dict[str, Callable[[str], float]] = {
            **{role: self._in_its_unit(spelling.moment, role) for role in _MOMENTS},
            "wait": self._in_its_unit(spelling.seconds, "wait"),
            "run": self._in_its_unit(spelling.seconds, "run"),
            "limit": self._in_its_unit(spelling.seconds, "limit", 60 if self._slurms_limit else 1),
            f"{self._unit}s": spelling.count,
        }
        self._parsers = [
            (slot, found[role].index, parse)
            for slot, (role, parse) in enumerate(parsers.items())
            if role in found
        ]
        self._last_job = ""
        # Rows whose run time is borne out by their start and end, less those where it is not.
        self._borne_out = 0
        self._contradiction = ""

    def _in_its_unit(
        self, parse: Callable[..., float], role: str, default_s: float = 1
    ) -> Callable[[str], float]:
        column = self._columns.get(role)
        return partial(parse, unit_s=(column and column.unit_s) or default_s)

    def read(self, rows: Iterable[parsable.Row]) -> Trace:
        width = len(self._header.names)
        for at, cells in rows:
            if len(cells) == width:
                self._row(at, cells)
            elif any(cell.strip() for cell in cells):
                self._jobs.skip("wrong number of fields", at, f"the header has {width}")
        return self._finish()

    def _cell(self, cells: list[str], role: str) -> str:
        column = self._columns.get(role)
        return cells[column.index].strip() if column else ""

    def _row(self, at: int, cells: list[str]) -> None:
        job = self._cell(cells, "id")
        if ("." in job or job.endswith("+")) and self._is_step(job, cells):
            self._jobs.skip("job step", at)
            return
        values = [UNKNOWN] * 8
        for slot, index, parse in self._parsers:
            try:
                values[slot] = parse(cells[index].strip(' \t\n"\u00a0'))
            except BadInputError as error:
                name = printable(self._header.names[index], 40)
                raise type(error)(f"line {at:,}, column {name}: {error}") from None
            except (ValueError, OverflowError):
                self._unreadable(at, cells, index)
                return
        submit, eligible, start, end, wait_s, run_s, limit_s, size = values
        if not size > 0:
            size = self._in_tres(cells, self._unit)
        if not run_s > 0 and not "".join(cells).strip():
            return
        if start == 0 and submit > 0:
            start = UNKNOWN
        if submit == 0 and start > EPOCH_ABOVE:
            submit = UNKNOWN
        if run_s > 0 and end - start > 120:
            self._compare(at, cells, run_s, end - start)
        if math.isnan(start):
            start = submit + wait_s if wait_s >= 0 else end - run_s
        if math.isnan(run_s) or (end > start and self._cell(cells, "run").endswith("+")):
            run_s = end - start
        if math.isnan(submit):
            submit = start - wait_s if wait_s >= 0 else start
        # A job that was held or depended on another joined the queue only when it became eligible.
        if eligible <= start and not eligible <= submit:
            submit = eligible
        if not self._timed:
            submit = 0
        running = self._cell(cells, "state").upper() in _RUNNING
        self._last_job = job
        labels = tuple(self._cell(cells, label) for label in self._labels)
        cpus = UNKNOWN
        if self._unit == "node":
            text = self._cell(cells, "processors")
            cpus = float(text) if text.isdecimal() else self._in_tres(cells, "processor")
        self._jobs.add(at, job, submit, start - submit, run_s, limit_s, size, labels, running, cpus)

    def _in_tres(self, cells: list[str], unit: str) -> float:
        held = _IN_TRES[unit].search(self._cell(cells, "tres"))
        with contextlib.suppress(ValueError):
            return self._spelling.count(held[1]) if held else UNKNOWN
        return UNKNOWN

    def _compare(self, at: int, cells: list[str], run_s: float, between_s: float) -> None:
        # Two units differ by 60 times or more. Suspension and dates with no time of day do less.
        if between_s / 40 < run_s < between_s * 40 or not between_s % 86400:
            self._borne_out += 1
            return
        self._borne_out -= 1
        self._contradiction = self._contradiction or (
            f"line {at:,}: {printable(self._columns['run'].name, 40)} is "
            f"`{printable(self._cell(cells, 'run'), 40)}`, which reads as {run_s:g} s, but the job "
            f"ends {between_s:g} s after its start, and most rows are as far out"
        )

    def _is_step(self, job: str, cells: list[str]) -> bool:
        step = _STEP.fullmatch(job)
        if step and (step[2] is None or step[1] == self._last_job):
            return True
        # 12.0 may be a job's own id, and the padded layout cuts long ids short. But sacct leaves
        # these columns empty for a step.
        of_jobs = [self._cell(cells, role) for role in ("user", "limit") if role in self._columns]
        return self._sacct and not any(of_jobs) and bool(step or (of_jobs and job.endswith("+")))

    def _unreadable(self, at: int, cells: list[str], index: int) -> None:
        name, text = self._header.names[index], cells[index].strip()
        if self._header.line and columns.plain(text) in self._names:
            names = [columns.plain(cell) for cell in cells]
            if names != self._names and not columns.lacking(columns.roles(names)):
                raise BadInputError(
                    f"line {at:,} is a header with other columns than the first; "
                    "export every part with the same columns in the same order"
                )
        for _, other, _ in self._parsers:
            if _OTHER_UNIT.fullmatch(unit := columns.plain(cells[other])):
                raise BadInputError(
                    f"line {at:,} gives {printable(self._header.names[other], 40)} in {unit}; "
                    "remove that row, and put the unit in the column's name, as in run_time_min"
                )
        if columns.plain(text) == columns.plain(name):
            self._jobs.skip("repeated header", at)
        elif not "".join(cells).strip("-=: "):
            self._jobs.skip("ruled line", at)
        else:
            fault = f"{printable(name, 40)} is `{printable(text, 60)}`"
            if any(
                self._columns[role].index == index for role in _MOMENTS if role in self._columns
            ):
                fault += ", which is no full date; write 2024-01-31T14:00:00, or a Unix time"
            self._jobs.skip(UNREADABLE, at, fault)

    def _finish(self) -> Trace:
        jobs = self._jobs
        if self._borne_out < 0:
            raise BadInputError(
                f"{self._contradiction}; put the column's unit in its name, as in run_time_min, "
                "run_time_h or run_time_days"
            )
        if self._sacct and "id" not in self._columns:
            jobs.notes.append(
                "With no JobID, steps count as jobs; that is right only after sacct --allocations."
            )
        if self._spelling.met_minutes_and_seconds:
            jobs.notes.append("Lengths of time such as 12:30 are read as minutes and seconds.")
        if not self._timed:
            jobs.notes.append("No column says when jobs were submitted or started.")
        trace = jobs.trace("sacct" if self._sacct else "CSV", self._unit, merge_repeats=self._timed)
        like_days = (_SERIAL_DAYS[0] < trace.submit) & (trace.submit < _SERIAL_DAYS[1])
        if like_days.all() and (trace.submit % 1).any():
            raise BadInputError(
                f"times such as {trace.submit[0]:.5f} look like a spreadsheet's day numbers; "
                "format those columns as dates with seconds, and save it again"
            )
        if len(trace) and all(_DAY_IN_DIGITS.fullmatch(f"{at:.10g}") for at in trace.submit):
            raise BadInputError(
                f"times such as {trace.submit[0]:.0f} look like days with no time; "
                "write 2024-01-31T14:00:00, or a Unix time"
            )
        limit = self._columns.get("limit")
        if limit and limit.unit_s is None and not self._slurms_limit:
            trace = _limits_in_minutes_if_need_be(trace, limit.name)
        return trace if self._timed else replace(trace, timed=False)


def _limits_in_minutes_if_need_be(trace: Trace, name: str) -> Trace:
    """Exports from Slurm's database keep its minutes, under names that give no unit."""
    known = trace.limit_s > 0
    run_s, limit_s = trace.run_s[known], trace.limit_s[known]
    if (
        not len(run_s)
        or (run_s > 2 * limit_s).mean() < 0.25
        or (run_s > 120 * limit_s).mean() > 0.01
    ):
        return trace
    note = f"{printable(name, 40)} is read as minutes: as seconds, many jobs would be far past it."
    return replace(trace, limit_s=trace.limit_s * 60, notes=(*trace.notes, note))
