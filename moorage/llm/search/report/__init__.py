"""The page that plots accuracy against budget."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from moorage.llm.search.settings import Settings
from moorage.llm.search.summary import HEADS, Cell
from moorage.pages import document, section
from moorage.pages.axes import ticks
from moorage.pages.markup import legend, table, tag
from moorage.policies.reasoning import STRATEGIES

_WIDTH, _HEIGHT = 950, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 920, 15, 350
# Between the strategies' marks at one budget, so that their intervals can be told apart.
_APART = 5


def page(settings: Settings, cells: Sequence[Cell], notes: Sequence[str]) -> str:
    about = (
        f"Scored by {settings.scorer}, in steps of {settings.step_tokens:,} tokens, at temperature "
        f"{settings.temperature:g} and top-p {settings.top_p:g}, with seed {settings.seed}."
    )
    rows = [
        tag("tr", tag("th", name, scope="row"), *(tag("td", each) for each in figures))
        for name, *figures in map(Cell.row, cells)
    ]
    graded = [cell for cell in cells if cell.interval and cell.strategy in STRATEGIES]
    return document(
        "accuracy against budget",
        "moorage llm search",
        __name__,
        tag("p.eyebrow", settings.model),
        tag("h1", "Accuracy against budget"),
        tag("p", about),
        *(tag("p.caution", note) for note in notes),
        *(_chart(graded) if graded else ()),
        section("Each strategy and budget", table("cells", list(HEADS), rows)),
    )


def _chart(cells: Sequence[Cell]) -> list[Element]:
    across = ticks(max(cell.budget for cell in cells))
    up = ticks(max(cell.interval[1] for cell in cells if cell.interval))

    def x(budget: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * budget / across[-1]

    def y(accuracy: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * accuracy / up[-1]

    label = "generated tokens that a problem may take"
    marks = [tag("text.small.middle", label, x=x(across[-1] / 2), y=_HEIGHT - 8)]
    for tick in up:
        marks.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick)))
        marks.append(tag("text.small.end", f"{100 * tick:.3g}%", x=_LEFT - 8, y=y(tick) + 4))
    marks += [tag("text.small.middle", f"{at:,.10g}", x=x(at), y=_BOTTOM + 20) for at in across]
    names = list(dict.fromkeys(cell.strategy for cell in cells))
    for order, name in enumerate(names):
        points, series = [], []
        for cell in cells:
            if cell.strategy == name and cell.interval and cell.accuracy is not None:
                at = x(cell.budget) + _APART * (order - (len(names) - 1) / 2)
                low, high = map(y, cell.interval)
                hint = tag("title", f"{name}, {cell.budget:,} tokens: {cell.accuracy:.1%}")
                series.append(tag("line", x1=at, x2=at, y1=low, y2=high))
                series.append(tag("circle", hint, cx=at, cy=y(cell.accuracy), r=4))
                points.append(f"{at:.1f},{y(cell.accuracy):.1f}")
        marks.append(tag(f"g.series.{name}", tag("polyline", points=" ".join(points)), *series))
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    svg = tag("svg", *marks, viewBox=box, role="img", aria_label="Accuracy against budget")
    note = tag("p.note", "The bars are 95% Wilson intervals over the problems.")
    return [legend(**{name: name for name in names}), tag("div.scrolls", svg), note]
