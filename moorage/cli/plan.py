"""`moorage plan`: what freeing nodes would cost, for each deadline. It evicts nobody."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.errors import BadInputError, MoorageError
from moorage.units import format_work, printable

# The planner is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.policies.preemption import Candidate, Plan

# A curve can have hundreds of points; people are shown this many, and --json has them all.
_CURVE_ROWS = 12


@dataclass(frozen=True)
class Answer:
    """A problem with its plans, quickest first; there are none if it is infeasible."""

    candidates: "Sequence[Candidate]"
    need: int
    deadline_s: int
    plans: "Sequence[Plan]"
    solve_seconds: float


def plan(
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="FILE", help="A JSON problem, or a list of them; - is standard input."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what an urgent job would cost, for each deadline. Evicts nobody."""
    if source is None:
        raise BadInputError("plan: no problem given; write --from FILE")
    _plan_from(source, as_json)


def solve(candidates: "Sequence[Candidate]", need: int, deadline_s: int) -> Answer:
    from moorage.policies.preemption import cheapest_plans

    started = time.perf_counter()
    plans = cheapest_plans(candidates, need, deadline_s)
    return Answer(candidates, need, deadline_s, plans, time.perf_counter() - started)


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
    }


def print_answer(answer: Answer) -> None:
    wanted = _count(answer.need, "node")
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
        plans = [plans[row * (len(plans) - 1) // (_CURVE_ROWS - 1)] for row in range(_CURVE_ROWS)]
    rows = []
    for each in plans:
        killed = sum(victim.action == KILL for victim in each.victims)
        saved = f"{1 - each.loss / plans[0].loss:.0%}"
        checkpointed = len(each.victims) - killed
        rows.append((f"{each.seconds:,} s", format_work(each.loss), saved, killed, checkpointed))
    print_table(title, ("delay", "loses", "saves", "killed", "checkpointed"), rows)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
