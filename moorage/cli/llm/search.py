"""`moorage llm search`: solves problems by searching a model's reasoning, within a budget."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.cli.progress import progress
from moorage.cli.report import check_writable, write
from moorage.errors import BadInputError, MoorageError
from moorage.units import parse_time_s, printable

if TYPE_CHECKING:
    from moorage.llm.search.results import Found
    from moorage.llm.search.run import Means
    from moorage.llm.search.settings import Settings
    from moorage.llm.search.tasks import Task

_NOTES = 10


def search(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")],
    problems: Annotated[
        str | None,
        typer.Argument(metavar="PROBLEMS", help="JSON Lines. Without it, only report on DIR."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A hub name, a folder, or the server's name.")
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server. Else the model runs here."),
    ] = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="adaptive (the default), dpts, ssdp, self-consistency or all."
        ),
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Generated tokens a problem.  [default: 5k]"),
    ] = None,
    scorer: Annotated[
        str,
        typer.Option(metavar="KIND", help="logprob, agreement, reward:MODEL or FILE.py:FUNCTION."),
    ] = "logprob",
    prompt: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own prompt, with {question} in it.")
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose chat template, if not the model's; or none."),
    ] = None,
    embedder: Annotated[
        str, typer.Option(metavar="NAME", help="For ssdp.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    step_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Of a tree's node.")] = 100,
    solution_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="A longer solution is given up.")
    ] = 1024,
    temperature: Annotated[float, typer.Option(metavar="T", help="Of sampling.")] = 0.7,
    top_p: Annotated[float, typer.Option(metavar="P", help="Of sampling.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**32, metavar="N", help="Of sampling.")] = 0,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the first problems.")
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Only share I of N of them, counted from 0.")
    ] = "0/1",
    batch: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Samples at once.")] = 32,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="For local models. By default a GPU, if any.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For the server's reply.")] = "10m",
    retries: Annotated[int, typer.Option(min=0, metavar="N", help="While the server fails.")] = 6,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="The plot.  [default: DIR/report.html]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Solve problems by tree search under a budget of tokens, and plot accuracy against budget.

    A rerun does only what DIR lacks. A server's key is read from MOORAGE_LLM_API_KEY.
    """
    notices = _listen()

    from moorage.llm.search import tasks
    from moorage.llm.search.problems import read_problems
    from moorage.llm.search.prompt import read_prompt
    from moorage.llm.search.results import read_results
    from moorage.llm.search.run import Means
    from moorage.llm.search.scorers import source_digest
    from moorage.llm.search.settings import Settings
    from moorage.policies.reasoning import REVISION

    if report:
        check_writable(report, filter(None, (problems, prompt)), "input")
    if problems is None:
        found = read_results(out)
        if model or not found.results:
            fault = "--model needs them" if model else f"{printable(str(out))} has no results"
            raise BadInputError(f"name a file of problems: {fault}")
        _show(found, [], out, report, as_json)
        return
    if not model:
        raise BadInputError("name a model with --model")
    if not 0.01 <= temperature <= 10:
        raise BadInputError(f"--temperature={temperature}: samples must differ; write 0.01 to 10")
    if not 0 < top_p <= 1:
        raise BadInputError(f"--top-p={top_p}: write a share above 0, and at most 1")
    means = Means(server, device, batch, _timeout_s(timeout), retries)
    strategies = tasks.parse_strategies(strategy or ["adaptive"])
    budgets, share = tasks.parse_budgets(budget or ["5k"]), tasks.parse_shard(shard)
    every = read_problems(problems)
    settings = Settings(
        problems=tasks.digest(every),
        model=model,
        template=template or model,
        prompt=read_prompt(prompt),
        scorer=scorer,
        scorer_source=source_digest(scorer),
        embedder=embedder,
        step_tokens=step_tokens,
        solution_tokens=solution_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        revision=REVISION,
    )
    wanted = [
        tasks.Task(problem, name, tokens)
        for problem in every[:limit][share]
        for name in strategies
        for tokens in budgets
    ]
    faults = _work(wanted, settings, means, out, notices)
    _show(read_results(out, settings), wanted, out, report, as_json)
    if faults:
        raise MoorageError(
            f"{len(faults):,} of the searches failed, and a rerun tries them again; {faults[0]}"
        )


def _listen() -> list[int]:
    """The list fills when the job is asked to save."""
    notices: list[int] = []

    def hear(number: int, _frame: object) -> None:
        notices.append(number)
        # Not print, which this may have interrupted.
        os.write(2, b"moorage: told to stop; ending the searches that are under way\n")

    signal.signal(signal.SIGUSR1, hear)
    return notices


def _timeout_s(text: str) -> float:
    try:
        seconds = parse_time_s(text)
    except BadInputError as error:
        raise BadInputError(f"--timeout={error}") from None
    if not 0 < seconds <= 86400:
        raise BadInputError(f"--timeout={printable(text)}: write a time above 0, and up to a day")
    return seconds


def _lacking(wanted: list["Task"], found: "Found") -> list["Task"]:
    return [at for at in wanted if (at.problem.number, at.strategy, at.budget) not in found.results]


def _work(
    wanted: list["Task"], settings: "Settings", means: "Means", out: Path, notices: list[int]
) -> list[str]:
    from moorage.llm.search.results import read_results
    from moorage.llm.search.run import run

    lacking = _lacking(wanted, read_results(out, settings))
    done = len(wanted) - len(lacking)
    print(f"moorage: {done:,} of {len(wanted):,} searches are done already", file=sys.stderr)
    if not lacking or notices:
        return []
    with progress("Searching") as tell:
        return run(lacking, settings, means, out, lambda: not notices, tell)


def _show(
    found: "Found", wanted: list["Task"], out: Path, report: Path | None, as_json: bool
) -> None:
    from moorage.llm.search.report import page
    from moorage.llm.search.summary import HEADS, summarise

    cells, notes = summarise(found.results.values())
    notes += found.notes[:_NOTES]
    report = (report or out / "report.html") if cells else None
    if report and found.settings:
        write(report, page(found.settings, cells, notes))
    left = len(_lacking(wanted, found))
    if as_json:
        shown = report and str(report).encode(errors="replace").decode()
        figures = {"settings": found.settings, "cells": cells, "left": left}
        print_json(figures | {"notes": notes, "report": shown})
        return
    if cells:
        print_table(f"Results in {printable(str(out))}", HEADS, (cell.row() for cell in cells))
        print("", *notes, f"The plot is in {printable(str(report))}.", sep="\n")
    if left:
        print(f"{left:,} of {len(wanted):,} searches are left for a rerun.")
