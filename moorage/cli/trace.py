"""`moorage trace`: what a job log holds. `moorage simulate` reads logs by the same options."""

import re
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.cli.progress import progress
from moorage.errors import BadInputError
from moorage.units import format_count, format_time, parse_size_bytes, printable

# The readers are imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.simulation.trace import Trace


class Dates(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


ColumnsOption = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The columns of a table without a header.")
]
DatesOption = Annotated[
    Dates | None, typer.Option(help="How to read 01/02/2024, if no other date tells.")
]
DecimalOption = Annotated[
    Decimal | None, typer.Option(help="The decimal mark, if no other number tells.")
]
CpusOption = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Size jobs by their CPUs, N to a node: for shared nodes."
    ),
]
MaxInputOption = Annotated[
    str, typer.Option(metavar="SIZE", help="Refuse a larger log, once decompressed.")
]


def trace(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="SWF, sacct's output or CSV, gzipped or not; - is standard input."
        ),
    ],
    columns: ColumnsOption = None,
    dates: DatesOption = None,
    decimal: DecimalOption = None,
    cpus_per_node: CpusOption = None,
    max_input: MaxInputOption = "1G",
    as_json: JsonFlag = False,
) -> None:
    """Read a job log, and say what it holds and which rows were skipped."""
    log = read(file, columns, dates, decimal, cpus_per_node, max_input)
    if as_json:
        print_json(summary(log))
        return
    print(f"{printable(file)}: {format_count(len(log), 'job')}, read as {log.format}.")
    if len(log):
        _print_figures(log)
    for note in log.remarks():
        print(note)
    if log.skipped:
        rows = [(why, f"{count:,}", log.first_skipped[why]) for why, count in log.skipped.items()]
        title = f"\nSkipped {format_count(sum(log.skipped.values()), 'row')}"
        print_table(title, ("reason", "rows", "first at"), rows)


def read(
    file: str,
    columns: str | None,
    dates: Dates | None,
    decimal: Decimal | None,
    cpus_per_node: int | None,
    max_input: str,
) -> "Trace":
    from dataclasses import replace

    from moorage.simulation.readers import Hints, read_trace

    try:
        max_bytes = parse_size_bytes(max_input)
    except BadInputError as error:
        raise BadInputError(f"--max-input={error}") from None
    hints = Hints(
        # As sacct's --format takes them, with widths.
        columns=re.sub(r"%-?\d+", "", columns).split(",") if columns else (),
        day_first=None if dates is None else dates is Dates.DAY_FIRST,
        decimal=None if decimal is None else "." if decimal is Decimal.POINT else ",",
        by_processor=cpus_per_node is not None,
    )
    with progress("Reading") as tell:
        log = read_trace(file, hints, max_bytes=max_bytes, progress=tell)
    return replace(log, unit="processor", per_node=cpus_per_node) if cpus_per_node else log


def summary(log: "Trace") -> dict[str, object]:
    dated = len(log) > 0 and log.timed
    return {
        "jobs": len(log),
        "skipped": sum(log.skipped.values()),
        "max_size": int(log.size.max(initial=0)),
        "node_seconds": log.node_seconds,
        "skipped_by_reason": dict(log.skipped),
        "format": log.format,
        "unit": log.unit,
        "first_submit": float(log.submit[0]) if dated else None,
        "last_submit": float(log.submit[-1]) if dated else None,
        "notes": log.remarks(),
    }


def _print_figures(log: "Trace") -> None:
    import numpy as np

    figures = {"submitted": log.period()} if log.timed else {}
    figures["largest job"] = format_count(int(log.size.max()), log.unit)
    figures["work"] = f"{log.node_seconds / 3600:,.1f} {log.unit}-hours"
    figures["median run time"] = format_time(float(np.median(log.run_s)))
    if log.capacity:
        figures["machine"] = format_count(log.capacity, log.unit)
    if log.timed:
        figures["most in use at once"] = format_count(log.peak(), log.unit)
    figures["ran past their limit"] = format_count(int((log.run_s > log.limit_s).sum()), "job")
    figures["have no limit"] = format_count(int(np.isnan(log.limit_s).sum()), "job")
    for name, figure in figures.items():
        print(f"  {name:22}{figure}")
