"""`moorage llm profile`: a server's record as totals, a verdict and a page of plots."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.cli.progress import progress
from moorage.cli.report import check_writable, write
from moorage.errors import BadInputError
from moorage.units import parse_rate_bytes, printable

# The profile is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.llm.profile.advice import Advice
    from moorage.llm.profile.study import Profile, RunProfile

_COLUMNS = 100
_ROWS = _NOTES = 20
# About what PCIe 4.0 x16 gives from pinned memory.
_SWAP_RATE = "20G"


def profile(
    records: Annotated[
        list[str],
        typer.Argument(metavar="RECORD...", help="Records, folders of them, or - for stdin."),
    ],
    report: Annotated[
        Path | None,
        typer.Option(metavar="OUT.html", help="The page. [default: NAME.profile.html, here]"),
    ] = None,
    swap_rate: Annotated[
        str, typer.Option(metavar="RATE", help="Bytes a second from host memory to one GPU.")
    ] = _SWAP_RATE,
    as_json: JsonFlag = False,
) -> None:
    """Say what bounds a server and what would help, from its record, and write a page of plots.

    Moorage's scheduler writes a record where MOORAGE_LLM_RECORD says.
    """
    from moorage.llm.profile import reading, study
    from moorage.llm.profile.report import page
    from moorage.llm.profile.summary import summary

    swap_bytes_s = _rate(swap_rate)
    files = reading.files(records)
    if report is None:
        name = "" if records[0] == "-" else reading.stem(Path(os.path.abspath(records[0])).name)
        report = Path(f"{name or 'record'}.profile.html")
    check_writable(report, files, "record")
    with progress("Reading") as tell:
        found = study.read(files, tell)
    with progress("Modelling") as tell:
        study.model(found, swap_bytes_s, tell)
    # First, so that a reader of the output who leaves early costs no page.
    write(report, page(found))
    if as_json:
        print_json({**summary(found), "report": str(report).encode(errors="replace").decode()})
    else:
        _print(found)
        print(f"\nThe plots are in {printable(str(report))}.")


def _rate(text: str) -> int:
    try:
        rate = parse_rate_bytes(text)
    except BadInputError as error:
        raise BadInputError(f"--swap-rate={error}") from None
    if rate < 1 << 20:
        raise BadInputError(f"--swap-rate={printable(text)}: too slow for a link; write 20G")
    return rate


def _say(*sentences: str, indent: str = "") -> None:
    text = " ".join(filter(None, sentences))
    further = " " * len(indent)
    lines = textwrap.wrap(
        text, _COLUMNS, initial_indent=indent, subsequent_indent=further, break_on_hyphens=False
    )
    print(*lines, sep="\n")


def _print(found: "Profile") -> None:
    from moorage.llm.profile import wording

    main = found.main
    if main:
        about = wording.about(main)
        _say(f"Profile of {about}.", wording.settings(main))
        print()
    print_table("Totals", ("", "", "vLLM's counter"), wording.totals(found.totals))
    if len(found.runs) > 1:
        title = f"The {_ROWS} longest runs" if len(found.runs) > _ROWS else "Runs"
        print_table(f"\n{title}", *wording.run_rows(found, _ROWS))
    _print_list(wording.some(found.notes, _NOTES))
    print()
    if main is None:
        print(wording.NOTHING)
        return
    verdict = f"Verdict: this server is {wording.BOUNDS[main.verdict.bound]}."
    _say(verdict, wording.evidence(main), wording.among(found, main))
    if main.advice:
        print()
        _print_advice(main, main.advice)


def _print_list(items: Sequence[str]) -> None:
    if items:
        print()
    for item in items:
        _say(item, indent="- ")


def _print_advice(main: "RunProfile", advice: "Advice") -> None:
    from moorage.llm.profile import wording

    if advice.check is None or not advice.what_ifs:
        _say(wording.trust(main, advice))
        return
    title = "What would help (modelled)"
    if advice.tried:
        print_table(title, *wording.what_if_rows(advice, advice.check))
    else:
        print(title)
    _print_list([" ".join(answer) for answer in wording.answers(advice)])
    if helpful := [each.change for each in advice.what_ifs if each.helps]:
        print("\nvLLM's flags")
        for change in helpful:
            print(f"  {change.title}: {change.flags}")
    print()
    _say(
        wording.trust(main, advice),
        wording.cost(main.fit),
        wording.stand_in(main, advice.check),
        wording.pace(advice.check),
        wording.coverage(main, advice.check),
        wording.caveats(advice),
    )
