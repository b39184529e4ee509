"""A chart's axes, and the marks that are drawn between them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from moorage.llm.profile.steps import Floats
from moorage.pages import axes
from moorage.pages.markup import tag

WIDE, HALF = 950, 460
_LEFT, _RIGHT, _TOP, _BELOW = 52, 14, 26, 42
_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        low, high, at = map(self.scale, (self.low, self.high, min(max(value, self.low), self.high)))
        return (at - low) / (high - low)


def short(number: float) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.4g}{unit}"
    return f"{number:.4g}"


def linear(title: str, most: float, say: Callable[[float], str] = short) -> Axis:
    ticks = axes.ticks(most, 4)
    return Axis(title, 0, ticks[-1], {tick: say(tick) for tick in ticks})


def counts(title: str, most: float) -> Axis:
    axis = linear(title, max(most, 1))
    return axis._replace(ticks={at: text for at, text in axis.ticks.items() if at % 1 == 0})


def logarithmic(title: str, values: Floats) -> Axis:
    ticks = axes.log_ticks(float(values.min()), float(values.max()))
    return Axis(title, ticks[0], ticks[-1], {tick: short(tick) for tick in ticks}, math.log)


def clock(span_s: float) -> Axis:
    unit = next((name for name, size in _TIME_UNITS.items() if span_s >= 4 * size), "seconds")
    size = _TIME_UNITS[unit]
    ticks = {tick * size: f"{tick:g}" for tick in axes.ticks(span_s / size, 12)}
    shown = {at: text for at, text in ticks.items() if at <= span_s}
    return Axis(f"{unit} since the first step", 0, span_s, shown)


class Frame:
    def __init__(self, across: Axis, up: Axis, width: int = WIDE, height: int = 190) -> None:
        self._across, self._up, self._width, self._height = across, up, width, height
        right, bottom = width - _RIGHT, height - _BELOW
        self._marks = [
            tag("text.small", up.title, x=0, y=12),
            tag("text.small.end", across.title, x=right, y=height - 6),
        ]
        for tick, text in up.ticks.items():
            y = self._y(tick)
            self._marks.append(tag("line.grid", x1=_LEFT, x2=right, y1=y, y2=y))
            self._marks.append(tag("text.small.end", text, x=_LEFT - 8, y=y + 4))
        for tick, text in across.ticks.items():
            x = self._x(tick)
            self._marks.append(tag("line.grid", x1=x, x2=x, y1=bottom, y2=bottom + 5))
            self._marks.append(tag("text.small.middle", text, x=x, y=bottom + 18))

    def _x(self, value: float) -> float:
        return _LEFT + (self._width - _RIGHT - _LEFT) * self._across.share(value)

    def _y(self, value: float) -> float:
        return _TOP + (self._height - _BELOW - _TOP) * (1 - self._up.share(value))

    def _stairs(self, edges: Floats, values: Floats) -> str:
        """The moves from the first edge to the last."""
        heights = [f"{self._y(value):.1f}" for value in values]
        moves = [
            f"V{height}H{self._x(edge):.1f}"
            for height, following, edge in zip(heights, [*heights[1:], ""], edges[1:], strict=True)
            if height != following
        ]
        return "".join(moves)

    def stack(self, edges: Floats, layers: Mapping[str, Floats]) -> None:
        """Areas, the first at the bottom. Each hides those behind it, so no seam shows."""
        tops = np.cumsum(list(layers.values()), axis=0)
        floor = f"{self._y(0):.1f}"
        for (kind, layer), top in reversed(list(zip(layers.items(), tops, strict=True))):
            if layer.any():
                outline = f"M{self._x(edges[0]):.1f} {floor}{self._stairs(edges, top)}V{floor}Z"
                self._marks.append(tag(f"path.area.{kind}", d=outline))

    def bar(self, kind: str, at: float, low: float, high: float, meaning: str) -> None:
        left, top = self._x(at - 0.42), self._y(high)
        size = {"width": self._x(at + 0.42) - left, "height": self._y(low) - top}
        self._marks.append(tag(f"rect.area.{kind}", tag("title", meaning), x=left, y=top, **size))

    def _moves(self, points: Iterable[Sequence[float]]) -> list[str]:
        return [f"{self._x(across):.1f} {self._y(up):.1f}" for across, up in points]

    def dots(self, kind: str, points: Iterable[Sequence[float]]) -> None:
        if moves := dict.fromkeys(self._moves(points)):
            self._marks.append(tag(f"path.dots.{kind}", d="".join(f"M{at}h0" for at in moves)))

    def line(self, kind: str, points: Iterable[Sequence[float]]) -> None:
        self._marks.append(tag(f"path.line.{kind}", d="M" + "L".join(self._moves(points))))

    def limit(self, value: float, words: str) -> None:
        self.line("limit", [(self._across.low, value), (self._across.high, value)])
        self._marks.append(tag("text.small.end", words, x=self._width - _RIGHT, y=12))

    def svg(self, said: str) -> Element:
        box = f"0 0 {self._width} {self._height}"
        chart = tag("svg", *self._marks, viewBox=box, role="img", aria_label=said)
        return tag("div.scrolls", chart)
