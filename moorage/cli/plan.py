"""`moorage plan`: what freeing nodes would cost, for each deadline. It evicts nobody."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from msgspec.structs import replace

from moorage import config
from moorage.cli.output import ConfigOption, JsonFlag, print_json, print_table
from moorage.cli.status import job_id
from moorage.errors import BadInputError, MoorageError
from moorage.protocol.questions import MAX_NODES, AskPlan, Quote, ask
from moorage.units import format_count, format_work, parse_time_s, printable

# The planner is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.policies.preemption import Candidate, Plan

# A curve can have hundreds of points; people are shown this many, and --json has them all.
_CURVE_ROWS = 12
# The time for a file's whole curve, and then as long again for its deadline alone.
_CURVE_S = 30
_YEAR_S = 365 * 86400

Point = TypeVar("Point")


@dataclass(frozen=True)
class Answer:
    """A problem with its plans, quickest first; there are none if it is infeasible."""

    candidates: "Sequence[Candidate]"
    need: int
    deadline_s: int
    plans: "Sequence[Plan]"
    solve_seconds: float
    gap: float = 0
    # Whether every point of the curve is proven.
    exact: bool = True


def plan(
    nodes: Annotated[int | None, typer.Option(help="How many whole nodes it needs.")] = None,
    within: Annotated[
        str | None, typer.Option(metavar="TIME", help="Its deadline, as for --urgent.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(help="Its partition, if not the default.")
    ] = None,
    job: Annotated[
        str | None,
        typer.Option(
            "--job", metavar="JOB", help="Plan for what this pending or held job asks for."
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="FILE", help="A JSON problem, or a list of them; - is standard input."
        ),
    ] = None,
    config_path: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what an urgent job would cost, for each deadline. Evicts nobody."""
    if source is not None and (nodes, within, partition, job) == (None, None, None, None):
        _plan_from(source, as_json)
        return
    if source is None and within is not None and nodes is not None and job is None:
        question = _question(nodes, within, partition)
    elif source is None and within is not None and job and (nodes, partition) == (None, None):
        question = replace(_question(1, within, None), job=job_id(job))
    else:
        raise BadInputError(
            "plan: write --nodes N --within TIME, or --job JOB --within TIME, or --from FILE"
        )
    _print_quote(ask(config.load(config_path), question, Quote), as_json)


def _question(nodes: int, within: str, partition: str | None) -> AskPlan:
    if not 1 <= nodes <= MAX_NODES:
        raise BadInputError(f"--nodes={nodes}: write a count from 1 to {MAX_NODES:,}")
    try:
        within_s = parse_time_s(within)
    except BadInputError as error:
        raise BadInputError(f"--within={error}") from None
    return AskPlan(nodes, min(within_s, _YEAR_S), partition and partition[:200])


def _print_quote(quote: Quote, as_json: bool) -> None:
    if as_json:
        print_json(quote)
    else:
        print(f"Plan: {quote.summary}." if quote.feasible else f"No plan: {quote.summary}.")
        if quote.victims:
            victims = [(victim.id, victim.action, victim.reason) for victim in quote.victims]
            print_table("\nVictims", ("job", "action", "price"), victims)
        if quote.victims or quote.awaited:
            curve = [(f"{p.deadline:,} s", format_work(p.loss)) for p in _thinned(quote.curve)]
            print_table("\nDelay against loss", ("starts within", "loses"), curve)
    if not quote.feasible:
        raise typer.Exit(1)


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= _CURVE_ROWS:
        return points
    return [points[row * (len(points) - 1) // (_CURVE_ROWS - 1)] for row in range(_CURVE_ROWS)]


def solve(candidates: "Sequence[Candidate]", need: int, deadline_s: int) -> Answer:
    from moorage.policies.preemption import plan_curve

    started = time.perf_counter()

    def within(seconds: float) -> Callable[[], bool]:
        return lambda: time.perf_counter() < started + seconds

    curve = plan_curve(candidates, need, deadline_s, in_time=within(_CURVE_S))
    plans, gap = curve.plans, curve.gap
    if not curve.exact:
        # The deadline alone is a far smaller problem.
        last = plan_curve(
            candidates, need, deadline_s, last_only=True, in_time=within(2 * _CURVE_S)
        )
        merged = curve.joined(last)
        plans, gap = merged.plans, merged.gap
    return Answer(
        candidates, need, deadline_s, plans, time.perf_counter() - started, gap, curve.exact
    )


def report(answer: Answer, as_json: bool) -> None:
    """Print one answer, and exit with status 1 if it is no."""
    if as_json:
        print_json(answer_json(answer))
    else:
        print_answer(answer)
    if not answer.plans:
        raise typer.Exit(1)


def answer_json(answer: Answer) -> dict[str, object]:
    best = answer.plans[-1] if answer.plans else None
    return {
        "feasible": best is not None,
        "loss": best.loss if best else None,
        "seconds": best.seconds if best else None,
        "victims": best.victims if best else [],
        "curve": [{"deadline": each.seconds, "loss": each.loss} for each in answer.plans],
        "solve_seconds": round(answer.solve_seconds, 6),
        "gap": answer.gap,
        "exact": answer.exact,
    }


def print_answer(answer: Answer) -> None:
    wanted = format_count(answer.need, "node")
    if not answer.plans:
        held = sum(candidate.nodes for candidate in answer.candidates)
        print(f"No plan frees {wanted}: the jobs that may be preempted hold {held:,}.")
        return
    best = answer.plans[-1]
    if not best.victims:
        print("No job needs to be preempted.")
        return
    print(
        f"Freeing {wanted} within {answer.deadline_s:,} s loses {format_work(best.loss)} "
        f"and takes {best.seconds:,} s.\n"
    )
    if not answer.exact:
        proof = (
            f"has a gap of at most {math.ceil(answer.gap * 1000) / 1000:.1%}"
            if answer.gap
            else "is the best"
        )
        print(f"Too many ways to weigh them all. This plan {proof}; quicker ones are rough.\n")
    _print_victims(best, answer.candidates)
    print()
    _print_curve(answer.plans)


def _plan_from(source: str, as_json: bool) -> None:
    from moorage.cli.problems import Problem, read_problems

    problems = read_problems(source)
    if isinstance(problems, Problem):
        report(solve(problems.candidates, problems.need, problems.deadline_s), as_json)
        return
    objects = []
    for number, problem in enumerate(problems):
        try:
            answer = solve(problem.candidates, problem.need, problem.deadline_s)
        except MoorageError as error:
            raise MoorageError(f"{problem.title}: {error}") from None
        if as_json:
            objects.append(answer_json(answer))
        else:
            print(f"\n== {problem.title}" if number else f"== {problem.title}")
            print_answer(answer)
    if as_json:
        print_json(objects)
    elif not problems:
        print("The list holds no problem.")


def _print_victims(chosen: "Plan", candidates: "Sequence[Candidate]") -> None:
    by_id = {candidate.id: candidate for candidate in candidates}
    rows = []
    for victim in chosen.victims:
        job = by_id[victim.id]
        option = next((option for option in job.options if option.name == victim.action), None)
        seconds, loss = (option.seconds, option.loss) if option else (0, job.kill_loss)
        action = printable(victim.action)
        rows.append((printable(job.id), job.nodes, action, f"{seconds:,} s", format_work(loss)))
    print_table("Victims", ("job", "nodes", "action", "takes", "loses"), rows)


def _print_curve(plans: "Sequence[Plan]") -> None:
    from moorage.policies.preemption import KILL

    if len(plans) == 1:
        print("No delay within the deadline would lose less.")
        return
    title = "Delay against loss"
    if len(plans) > _CURVE_ROWS:
        title += f" ({_CURVE_ROWS} of {len(plans):,} points; --json has them all)"
    rows = []
    for each in _thinned(plans):
        killed = sum(victim.action == KILL for victim in each.victims)
        saved = f"{1 - each.loss / plans[0].loss:.0%}"
        checkpointed = len(each.victims) - killed
        rows.append((f"{each.seconds:,} s", format_work(each.loss), saved, killed, checkpointed))
    print_table(title, ("delay", "loses", "saves", "killed", "checkpointed"), rows)
