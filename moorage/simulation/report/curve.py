"""The chart of delay against loss."""

from xml.etree.ElementTree import Element

from moorage.pages import axes
from moorage.pages.markup import tag
from moorage.simulation.assumptions import say_time
from moorage.simulation.rivals import MOORAGE, POLICIES, SLURM, YOUNGEST
from moorage.simulation.study import Study
from moorage.simulation.trace import format_span
from moorage.simulation.wording import amount

_WIDTH, _HEIGHT = 900, 370
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 660, 34, 304
_INSET = 36
_LABEL_HEIGHT = 18


def chart(study: Study) -> Element:
    run, ours = study.runs[0], study.curves[MOORAGE]
    # Deadlines are spaced evenly, since they span seconds to hours.
    gap = (_RIGHT - _LEFT - 2 * _INSET) / max(1, len(ours) - 1)
    x = {deadline_s: _LEFT + _INSET + gap * at for at, deadline_s in enumerate(ours)}
    # Slurm kills at once, whatever the deadline.
    flat = {p: dict.fromkeys(ours, run.figures[p]) for p in (SLURM, YOUNGEST) if p in run.figures}
    lines = {**flat, **study.curves}
    ticks = axes.ticks(max(f.lost_node_hours for line in lines.values() for f in line.values()))

    def y(lost: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * lost / ticks[-1]

    chosen = x[run.scenario.deadline_s]
    marks = [
        tag("rect.chosen", x=chosen - 32, y=_TOP - 4, width=64, height=_BOTTOM - _TOP + 48, rx=6),
        tag("text.small.middle", "this report", x=chosen, y=_TOP - 10),
        tag("text.small", "node-hours lost", x=0, y=_TOP - 18),
        tag("text.small", "deadline", x=_RIGHT + 12, y=_BOTTOM + 20),
        tag("text.small", "mean delay under Moorage", x=_RIGHT + 12, y=_BOTTOM + 37),
    ]
    for tick in ticks:
        marks.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick)))
        marks.append(tag("text.small.end", f"{tick:,.10g}", x=_LEFT - 8, y=y(tick) + 4))
    for deadline_s, figures in ours.items():
        delay = format_span(figures.urgent_delay_s.mean)
        marks.append(tag("text.middle", say_time(deadline_s), x=x[deadline_s], y=_BOTTOM + 20))
        marks.append(tag("text.small.middle", delay, x=x[deadline_s], y=_BOTTOM + 37))

    ends = {policy: y([*line.values()][-1].lost_node_hours) for policy, line in lines.items()}
    for policy, label_y in _apart(ends).items():
        points = [(x[at_s], each.lost_node_hours) for at_s, each in lines[policy].items()]
        path = " ".join(f"{across:.1f},{y(lost):.1f}" for across, lost in points)
        dots = [
            tag("circle", tag("title", f"{amount(lost)} node-hours"), cx=across, cy=y(lost), r=4)
            for across, lost in (() if policy in flat else points)
        ]
        label = tag("text", POLICIES[policy].title, x=_RIGHT + 12, y=label_y + 4)
        lead = tag("line.lead", x1=points[-1][0] + 6, y1=ends[policy], x2=_RIGHT + 7, y2=label_y)
        marks.append(tag(f"g.series.{policy}", tag("polyline", points=path), lead, *dots, label))
    said = "Node-hours lost under Moorage, by deadline: " + "; ".join(
        f"{say_time(at_s)}: {amount(each.lost_node_hours)}" for at_s, each in ours.items()
    )
    box = f"0 0 {_WIDTH} {_HEIGHT - 18}"
    return tag("div.scrolls", tag("svg", *marks, viewBox=box, role="img", aria_label=said))


def _apart(wanted: dict[str, float]) -> dict[str, float]:
    """Moves labels up until none overlaps, lowest first."""
    placed, free = {}, float(_BOTTOM - 6)
    for name in sorted(wanted, key=lambda name: -wanted[name]):
        placed[name] = min(wanted[name], free)
        free = placed[name] - _LABEL_HEIGHT
    overflow = max(0.0, _LABEL_HEIGHT / 2 - min(placed.values()))
    return {name: placed[name] + overflow for name in wanted}
