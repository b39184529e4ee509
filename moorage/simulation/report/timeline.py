"""The timeline of one hand-over, under Moorage and under Slurm's default order."""

import time
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from moorage.pages.markup import Child, legend, table, tag
from moorage.policies.clearing import SAVE
from moorage.policies.preemption import KILL
from moorage.simulation.assumptions import say_time
from moorage.simulation.evictions import ENDED
from moorage.simulation.rivals import MOORAGE, POLICIES, SLURM
from moorage.simulation.scenario import Scenario
from moorage.simulation.story import Part, Story
from moorage.simulation.trace import EPOCH_ABOVE, format_span
from moorage.simulation.wording import amount
from moorage.units import format_count, printable

# For each action; more are summed up in one row.
_ROWS = 5
# The shares of the track before the urgent job arrives, and after its deadline.
_BEFORE, _AFTER = 0.12, 0.10
_FATES = {SAVE: "saves", KILL: "is killed", ENDED: "ends by itself"}


def section(story: Story, scenario: Scenario) -> list[Child]:
    when = f"On day {story.arrived_at // 86400 + 1:.0f}"
    if story.arrived_at > EPOCH_ABOVE:
        when = time.strftime("On %Y-%m-%d at %H:%M UTC", time.gmtime(story.arrived_at))
    opening = (
        f"{when}, an urgent job needs {_nodes(story.urgent.nodes)}, with "
        f"{_nodes(story.idle_nodes)} idle. This is a typical case: the median by work saved"
    )
    if any(part.action == SAVE for part in story.victims):
        opening += ", among the hand-overs with a checkpoint"
    track = _Track(max(scenario.deadline_s, story.starts_s, 1), scenario.deadline_s)
    stock_s = story.notice_s + scenario.clearing_s
    return [
        tag("p", opening + "."),
        legend(
            kept="work kept",
            redone="work thrown away",
            saving="saving, or waiting for the others",
            waiting="urgent job waits",
            urgent="urgent job runs",
        ),
        *_panel(POLICIES[MOORAGE].title, story, story.victims, story.starts_s, track),
        *_panel(f"{POLICIES[SLURM].title}, at that moment", story, story.instead, stock_s, track),
    ]


def _nodes(count: float) -> str:
    whole = count % 1 == 0 or count >= 100
    return format_count(round(count), "node") if whole else f"{count:.3g} nodes"


class _Track:
    def __init__(self, length_s: float, deadline_s: float) -> None:
        self._length_s, self._deadline_s = length_s, deadline_s

    def _at(self, seconds: float) -> float:
        return 100 * min(1, max(0, _BEFORE + (1 - _BEFORE - _AFTER) * seconds / self._length_s))

    def cell(self, *spans: tuple[str, float, float]) -> Element:
        bars = [
            tag(
                f"i.{kind}", style=f"left:{self._at(a):.2f}%;width:{self._at(b) - self._at(a):.2f}%"
            )
            for kind, a, b in spans
        ]
        rules = [tag("b", style=f"left:{self._at(s):.2f}%") for s in (0, self._deadline_s)]
        return tag("td.track", tag("div", *bars, *rules))

    def head(self) -> Element:
        marks = {0.0: "arrival", self._deadline_s: f"deadline, {say_time(self._deadline_s)}"}
        if self._at(self._deadline_s) - self._at(0) < 25:
            del marks[0.0]
        return tag(
            "div.marks",
            *(tag("span", t, style=f"left:{self._at(s):.2f}%") for s, t in marks.items()),
        )


def _panel(
    title: str, story: Story, parts: Sequence[Part], starts_s: float, track: _Track
) -> list[Child]:
    def row(
        name: str, detail: str, nodes: float, cell: Element, fate: str, lost: str, then: str = ""
    ) -> Element:
        job = tag("th", name, tag("small", detail, title=detail), scope="row")
        count = (
            f"{nodes:,.0f}" if nodes % 1 == 0 else f"{nodes:,.1f}" if nodes > 1 else f"{nodes:.2g}"
        )
        return tag(
            "tr",
            job,
            tag("td", count),
            cell,
            tag("td.words", fate, tag("small", then)),
            tag("td", lost),
        )

    def bars(part: Part) -> Element:
        began_s = story.notice_s - part.age_s
        if part.action == SAVE:
            kept = ("kept", began_s, part.stopped_s)
            return track.cell(kept, ("saving", part.stopped_s, part.left_s))
        return track.cell(("redone" if part.action == KILL else "kept", began_s, part.left_s))

    urgent = story.urgent
    runs = track.cell(("waiting", 0, starts_s), ("urgent", starts_s, float("inf")))
    name = f"Urgent job {printable(urgent.job, 24)}".strip()
    started = f"starts after {format_span(starts_s)}"
    rows = [row(name, printable(urgent.label, 120), urgent.nodes, runs, started, "")]
    for action, fate in _FATES.items():
        alike = [part for part in parts if part.action == action]
        shown = alike if len(alike) <= _ROWS else alike[: _ROWS - 1]
        for part in shown:
            said = f"{fate}, {format_span(part.age_s)} into its run"
            back = ""
            if part.resumed_s is not None:
                back = f"runs again {format_span(part.resumed_s - part.left_s)} later"
            name, lost = f"Job {printable(part.job, 24)}", amount(part.lost_node_hours)
            rows.append(
                row(name, printable(part.label, 120), part.nodes, bars(part), said, lost, back)
            )
        if rest := alike[len(shown) :]:
            nodes, lost = sum(p.nodes for p in rest), amount(sum(p.lost_node_hours for p in rest))
            last = max(rest, key=lambda part: (part.left_s, part.age_s))
            rows.append(
                row(f"{len(rest):,} more jobs", "", nodes, bars(last), f"each {fate}", lost)
            )
    total = amount(sum(part.lost_node_hours for part in parts))
    return [
        tag("h3", f"{title}: ", tag("span", f"{total} node-hours lost")),
        table("timeline", ["", "nodes", track.head(), "", "node-hours lost"], rows),
    ]
