"""`moorage simulate`: a job log replayed under each policy."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.cli import trace as logs
from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.cli.progress import progress
from moorage.cli.report import check_writable, write
from moorage.errors import BadInputError
from moorage.units import printable

# The simulator is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.simulation.study import Run
    from moorage.simulation.trace import Trace

_SYNTHETIC = "the built-in synthetic log"
_COLUMNS = 100

Text = str | None


def _assumes(metavar: str, meaning: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{meaning} [default: {default}]")


def simulate(
    context: typer.Context,
    file: Annotated[
        Text, typer.Argument(metavar="[FILE]", help="A job log; without one, a synthetic log.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="Also write a page to pass on.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        _assumes(
            "NAMES",
            "Of none, slurm, youngest, moorage-kill, slurm-ckpt, youngest-ckpt, greedy, moorage.",
            "all",
        ),
    ] = None,
    nodes: Annotated[Text, _assumes("N", "The machine's size.", "from the log")] = None,
    urgent: Annotated[
        list[str] | None,
        _assumes("FILTER", "The log's urgent jobs, as qos=high,nodes<=64.", "generate them"),
    ] = None,
    urgent_nodes: Annotated[
        Text, _assumes("N", "A generated urgent job's size.", "up to a quarter of the machine")
    ] = None,
    urgent_every: Annotated[Text, _assumes("TIME", "The mean time between them.", "1d")] = None,
    urgent_time: Annotated[Text, _assumes("TIME", "How long each runs.", "1h")] = None,
    deadline: Annotated[
        Text, _assumes("TIME", "How soon an urgent job is to start.", "15m")
    ] = None,
    clearing_time: Annotated[
        Text, _assumes("TIME", "From requeueing victims to the urgent job's start.", "48s")
    ] = None,
    victims: Annotated[
        list[str] | None, _assumes("FILTER", "The jobs that may be victims.", "all")
    ] = None,
    min_run_time: Annotated[Text, _assumes("TIME", "Younger jobs are no victims.", "0s")] = None,
    max_evictions: Annotated[Text, _assumes("N", "Of any one job.", "any")] = None,
    requeue: Annotated[
        Text, _assumes("in-place|last", "A victim's place in the queue.", "in-place")
    ] = None,
    checkpointing: Annotated[
        Text, _assumes("SHARE", "The share of jobs that can checkpoint.", "100%")
    ] = None,
    saves_every: Annotated[Text, _assumes("TIME", "How often those save unasked.", "never")] = None,
    node_memory: Annotated[Text, _assumes("GB", "A node's memory.", "192")] = None,
    checkpoint_size: Annotated[
        Text, _assumes("SHARES", "A checkpoint's share of that.", "40-90%")
    ] = None,
    node_bandwidth: Annotated[Text, _assumes("GB/S", "A node's, to storage.", "2")] = None,
    total_bandwidth: Annotated[Text, _assumes("GB/S", "The file system's.", "250")] = None,
    margin: Annotated[Text, _assumes("X", "As saves.margin in moorage.toml.", "1.5")] = None,
    delay_price: Annotated[Text, _assumes("X", "As preemption.delay_price.", "0")] = None,
    seed: Annotated[Text, _assumes("N", "Of all that is random; 1-5 is a range.", "0")] = None,
    columns: logs.ColumnsOption = None,
    dates: logs.DatesOption = None,
    decimal: logs.DecimalOption = None,
    cpus_per_node: logs.CpusOption = None,
    max_input: logs.MaxInputOption = "1G",
    as_json: JsonFlag = False,
) -> None:
    """Replay a job log under each preemption policy.

    Several values make a sweep, as in --deadline 5m,15m,1h. Under mpirun or srun, the replays are
    spread over the ranks.
    """
    from moorage.simulation import assumptions, study
    from moorage.simulation.ranks import Ranks
    from moorage.simulation.synthetic import synthetic_trace

    typed = {name.replace("_", "-"): text for name, text in context.params.items()}
    given = {flag: typed[flag] for flag in assumptions.FLAGS if typed[flag] is not None}
    ranks = Ranks()
    scenarios = ranks.from_first(lambda: assumptions.scenarios(given, urgent or (), victims or ()))
    policies = ranks.from_first(lambda: _policies(policy or (), report is not None))

    def read() -> "Trace":
        if report is not None:
            check_writable(report, [file] if file else [], "log")
        if file is None and any((columns, dates, decimal, cpus_per_node)):
            raise BadInputError("an option says how to read a log, but no log is named")
        if file is None:
            return synthetic_trace()
        return logs.read(file, columns, dates, decimal, cpus_per_node, max_input).without_runaways()

    log = ranks.from_first(read)
    with progress("Replaying") as tell:
        told = tell if ranks.rank == 0 else lambda share: None
        done = study.conduct(log, scenarios, policies, report is not None, ranks, told)
    if ranks.rank:
        return
    name = _SYNTHETIC if file is None else "standard input" if file == "-" else Path(file).name
    if as_json:
        runs = [_run_json(run) for run in done.runs]
        print_json({"log": logs.summary(log), "ranks": ranks.size, "runs": runs})
    else:
        _print(name, log, done.runs)
    if report is not None:
        from moorage.simulation.report import page

        write(report, page(name, log, done))
        if not as_json:
            print(f"\nThe report is in {printable(str(report))}.")


def _policies(given: Sequence[str], for_report: bool) -> list[str]:
    from moorage.simulation.rivals import MOORAGE, POLICIES, SLURM

    names = {name.strip().lower() for text in given for name in text.split(",")} or {*POLICIES}
    if unknown := sorted(names - POLICIES.keys()):
        raise BadInputError(f"--policy={printable(unknown[0])}: choose from {', '.join(POLICIES)}")
    # The report's headline compares these two.
    names |= {SLURM, MOORAGE} if for_report else set()
    return [name for name in POLICIES if name in names]


def _run_json(run: "Run") -> dict[str, object]:
    from dataclasses import asdict

    from moorage.simulation.assumptions import options

    filters = {"urgent": run.scenario.urgent, "victims": run.scenario.victims}
    return {
        "assumptions": {**options(run.scenario), **filters},
        "left_out": run.left_out,
        "policies": {
            policy: {**asdict(figures), "saved": run.saved(policy)}
            for policy, figures in run.figures.items()
        },
    }


def _print(name: str, log: "Trace", runs: "Sequence[Run]") -> None:
    from moorage.simulation import assumptions, wording

    def say(text: str, indent: str = "", further: str = "") -> None:
        print(*textwrap.wrap(text, _COLUMNS, initial_indent=indent, subsequent_indent=further,
                             break_on_hyphens=False), sep="\n")  # fmt: skip

    say(f"A simulated replay of {printable(name)}: {wording.about_log(log)}.")
    for caution in wording.cautions(log):
        say(caution)
    print("\nAssumptions" + (", in the first scenario" if len(runs) > 1 else ""))
    for words, flags in assumptions.in_words(log, runs[0].scenario, runs[0].left_out):
        say(words, "- ", "  ")
        if flags:
            say(flags, "    ", "    ")
    swept = assumptions.swept([run.scenario for run in runs])
    for run in runs:
        spelled = assumptions.options(run.scenario)
        _print_table("\n" + (" ".join(f"--{f}={spelled[f]}" for f in swept) or "Results"), run)
    closing = [wording.recorded_wait(log)]
    if len(runs) == 1 and (verdict := wording.verdict(runs[0])):
        closing = [verdict, *wording.smaller_savings(runs[0]), *closing]
    if any(closing):
        print()
        say(" ".join(filter(None, closing)))


def _print_table(title: str, run: "Run") -> None:
    from moorage.simulation.trace import format_span
    from moorage.simulation.wording import amount, met, percent

    headers = ("policy", "lost\nnode-hours", "saved", "urgent delay\nmean / max", "deadlines\nmet")
    rows = [
        (
            policy,
            amount(each.lost_node_hours),
            percent(run.saved(policy)),
            f"{format_span(each.urgent_delay_s.mean)} / {format_span(each.urgent_delay_s.max)}",
            met(each),
            format_span(each.batch_wait_s.mean),
            f"{each.useful_utilisation:.1%} / {each.utilisation:.1%}",
        )
        for policy, each in run.figures.items()
    ]
    print_table(title, (*headers, "batch\nwait", "utilisation\nuseful / all"), rows)
