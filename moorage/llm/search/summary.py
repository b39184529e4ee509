"""Accuracy for each strategy and budget."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import NormalDist, fmean

import msgspec

from moorage.llm.search.results import Result

_Z = NormalDist().inv_cdf(0.975)
HEADS = "strategy", "budget", "problems", "accuracy", "95% interval", "no answer", "mean tokens"


class Cell(msgspec.Struct):
    strategy: str
    budget: int
    problems: int
    graded: int
    correct: int
    # None where nothing is graded.
    accuracy: float | None
    interval: tuple[float, float] | None
    unanswered: int
    mean_tokens: float
    lost_tokens: int

    def row(self) -> list[str]:
        accuracy = "-" if self.accuracy is None else f"{self.accuracy:.1%}"
        interval = "{:.1%} to {:.1%}".format(*self.interval) if self.interval else "-"
        counts = f"{self.budget:,}", f"{self.problems:,}"
        rest = f"{self.unanswered:,}", f"{self.mean_tokens:,.0f}"
        return [self.strategy, *counts, accuracy, interval, *rest]


def summarise(results: Iterable[Result]) -> tuple[list[Cell], list[str]]:
    """With what a reader should know before comparing the cells."""
    groups = defaultdict(list)
    for result in results:
        groups[result.strategy, result.budget].append(result)
    cells = [_cell(*key, group) for key, group in sorted(groups.items())]
    notes = []
    if len({frozenset(each.problem for each in group) for group in groups.values()}) > 1:
        notes.append("The rows do not yet cover the same problems, so compare them with care.")
    if any(cell.graded < cell.problems for cell in cells):
        notes.append("Problems with no `answer` in their file do not count towards accuracy.")
    if lost := sum(cell.lost_tokens for cell in cells):
        notes.append(f"Failed requests took {lost:,} tokens of the budgets.")
    return cells, notes


def _cell(strategy: str, budget: int, results: list[Result]) -> Cell:
    grades = [each.correct for each in results if each.correct is not None]
    return Cell(
        strategy=strategy,
        budget=budget,
        problems=len(results),
        graded=len(grades),
        correct=sum(grades),
        accuracy=fmean(grades) if grades else None,
        interval=_wilson(sum(grades), len(grades)) if grades else None,
        unanswered=sum(each.answer is None for each in results),
        mean_tokens=fmean(each.tokens for each in results),
        lost_tokens=sum(each.lost_tokens for each in results),
    )


def _wilson(correct: int, count: int) -> tuple[float, float]:
    """SciPy's would cost a second to import."""
    middle = (correct + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0, middle - reach), min(1, middle + reach)
