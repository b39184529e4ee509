"""Draws a scene and the final table, for a terminal of 80 by 24 or more."""

import re
import time

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from moorage.demo.queue import Entry
from moorage.demo.report import Outcome, Report
from moorage.demo.scene import Scene
from moorage.demo.workload import DEADLINE_S, NODES, STEP_S, URGENT
from moorage.protocol.questions import Quote
from moorage.units import format_count, format_work

PREAMBLE = (
    f"A real Slurm of {NODES} nodes on this machine, full of work, gets an urgent job.\n"
    f"The jobs compute little, so each step waits until it has lasted {STEP_S} s."
)
# The frame shows these in its own way, and a line has no room to spare.
_SAID_ELSEWHERE = re.compile(r" for urgent job \d+| (at|by) \d\d:\d\d:\d\d|; it is requeued")


def frame(scene: Scene, height: int) -> RenderableType:
    title = _line(f"{scene.title} ({time.time() - scene.began_at:.0f} s)", "bold")
    if not scene.entries:
        return Group(title, _line("Starting the cluster...", "dim"))
    plan = [_line(line) for line in plan_lines(scene, scene.quote)] if scene.quote else []
    # The title, the table with its heading, the plan, and a row for the cursor.
    room = height - (1 + 1 + len(scene.entries) + len(plan) + 1)
    return Group(title, _jobs(scene), *plan, *_handover(scene, room))


def plan_lines(scene: Scene, quote: Quote) -> list[str]:
    if not quote.feasible:
        return [f"No plan: {quote.summary}"]
    names = {entry.job.id: name for name, entry in scene.entries.items()}
    actions = ", ".join(f"{victim.action} {names[victim.id]}" for victim in quote.victims)
    curve = ", ".join(f"{point.deadline} s: {point.loss:.1f}" for point in quote.curve)
    when = "The plan" if scene.urgent_at else "If it came now, the plan"
    return [
        f"{when} for {URGENT.nodes} nodes within {DEADLINE_S} s: {actions or 'evict nobody'}",
        f"Worst delay, node-seconds lost: {curve}",
    ]


def _jobs(scene: Scene) -> Table:
    table = Table(box=None, padding=(0, 1, 0, 0), header_style="dim")
    for header, width in (("job", 11), ("", 11), (" ".join(scene.nodes), None), ("steps", 7)):
        table.add_column(header, no_wrap=True, width=width)
    table.add_column(no_wrap=True, max_width=24)
    for name, entry in scene.entries.items():
        task, job = entry.task, entry.job
        colour = "red" if task == URGENT else "green" if task.checkpoints else "blue"
        held = () if entry.is_done else job.nodes
        cells = ("█" * len(n) if n in held else "·".ljust(len(n)) for n in scene.nodes)
        table.add_row(
            Text(f"{job.id} {name}", colour),
            task.about,
            Text(" ".join(cells), colour),
            f"{entry.log.progress:>3}/{task.steps}",
            _state(entry),
        )
    return table


def _state(entry: Entry) -> Text:
    job, log = entry.job, entry.log
    if entry.is_done and job.restarts:
        twice = len(log.repeats_s())
        return Text(f"done, {format_count(twice, 'step')} twice", "red" if twice else "green")
    if entry.is_done or log.result:
        return Text("done", "dim")
    if job.state != "RUNNING":
        return Text("preempted", "yellow") if job.restarts else Text("waiting", "dim")
    if len(log.attempts) <= job.restarts or not log.attempts[-1].began_at:
        return Text("loading", "dim")
    return Text(f"back, from step {log.attempts[-1].first_step}" if job.restarts else "running")


def _handover(scene: Scene, room: int) -> list[Text]:
    """It is over in a blink, so its events stay, timed from the urgent job's submission."""
    if scene.urgent_at is None:
        return []
    lines = [
        Text.assemble(
            (f"{moment.time - scene.urgent_at:+.2f} s ", "cyan"),
            f"{moment.job}: {_SAID_ELSEWHERE.sub('', moment.text)}",
            no_wrap=True,
            overflow="ellipsis",
        )
        for moment in sorted(scene.moments)
        if moment.in_handover
    ]
    return [Text(), *lines][-max(1, room) :]


def verdict(report: Report) -> RenderableType:
    table = Table("", "Moorage", "Slurm alone", box=box.SIMPLE_HEAD, pad_edge=False)
    labels = ("time to start", "victims", "steps done twice", "work done twice", "all jobs done in")
    for row in zip(labels, _column(report.moorage), _column(report.slurm), strict=True):
        table.add_row(*row)
    notes = []
    if (lead_s := report.moorage.time_to_start_s - report.slurm.time_to_start_s) >= 0.01:
        notes.append(Text(f"Slurm alone started the urgent job {lead_s:.2f} s sooner."))
    for check in report.checks:
        mark = ("ok     ", "green") if check.passed else ("FAILED ", "bold red")
        notes.append(Text.assemble(mark, check.detail))
    return Group(table, *notes, Text(f"The demo took {report.wall_s:.0f} s."))


def _column(outcome: Outcome) -> tuple[str, ...]:
    victims = (
        f"{v.name} ({format_count(v.nodes, 'node')}, {'notified' if v.notified else 'killed'})"
        for v in outcome.victims
    )
    return (
        f"{outcome.time_to_start_s:.2f} s",
        "\n".join(victims) or "none",
        str(outcome.repeated_steps),
        format_work(outcome.repeated_node_seconds),
        f"{outcome.all_done_s:.0f} s",
    )


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")
