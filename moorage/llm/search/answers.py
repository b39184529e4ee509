"""Finds a solution's answer, and says which answers are equal. Math-Verify does both.

It limits its time with an alarm signal, so it runs on the main thread alone.
"""

import logging
import re
import time
from typing import Any

from moorage.llm.search.extra import package

_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_EXPONENT = re.compile(r"(-?[\d.]+)[eE]\+?(-?\d+)")
# For one comparison.
_TIMEOUT_S = 5


class Answers:
    """Those of one search. Equal answers have one number."""

    def __init__(self) -> None:
        self._checker = package("math_verify")
        # It would print each solution that it gives up on.
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        # The forms of each number's answer. One that takes too long to work out has none.
        self._forms: list[list[list[Any]]] = []
        self._numbers: dict[str, int] = {}

    def number(self, solution: str) -> int | None:
        parsed = self._checker.parse(solution)
        if not (text := _text(parsed)):
            return None
        if text not in self._numbers:
            self._numbers[text] = self._place(parsed)
        return self._numbers[text]

    def text(self, solution: str) -> str:
        return _text(self._checker.parse(solution))

    def is_right(self, solution: str, expected: str) -> bool:
        return self._equal(self._checker.parse(_boxed(expected)), self._checker.parse(solution))

    def _place(self, parsed: list[Any]) -> int:
        if self._is_too_slow(parsed):
            self._forms.append([])
            return len(self._forms) - 1
        for number, forms in enumerate(self._forms):
            # All of them, since to the checker 25% is both 25 and 0.25.
            if forms and all(self._equal(form, parsed) for form in forms):
                forms.append(parsed)
                return number
        self._forms.append([parsed])
        return len(self._forms) - 1

    def _equal(self, expected: list[Any], parsed: list[Any]) -> bool:
        return bool(self._checker.verify(expected, parsed, timeout_seconds=_TIMEOUT_S))

    def _is_too_slow(self, parsed: list[Any]) -> bool:
        """A tower of powers would hold up the batch again for each answer that it met."""
        started_s = time.monotonic()
        self._equal(self._checker.parse("1"), parsed)
        return time.monotonic() - started_s >= _TIMEOUT_S


def _text(parsed: list[Any]) -> str:
    return str(parsed[-1]).strip() if parsed else ""


def _boxed(expected: str) -> str:
    """Bare LaTeX is read only in a box. There 1,000,000 could be a list, and 1e5 a product."""
    if "\\boxed" in expected:
        return expected
    # A full stop, but not that of \right.
    expected = re.sub(r"(?<=[\d$})])\.$", "", expected)
    if _THOUSANDS.fullmatch(expected):
        expected = expected.replace(",", "")
    elif power := _EXPONENT.fullmatch(expected):
        expected = rf"{power[1]} \times 10^{{{int(power[2])}}}"
    return rf"\boxed{{{expected.strip('$')}}}"
