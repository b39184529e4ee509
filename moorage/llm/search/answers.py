"""Finds a solution's answer, and says which answers are equal. Math-Verify does both.

It limits its time with an alarm signal, so it runs on the main thread alone.
"""

import logging
import re
from typing import Any

from moorage.llm.search.extra import package

_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_EXPONENT = re.compile(r"(-?[\d.]+)[eE]\+?(-?\d+)")


class Answers:
    """Those of one search. Equal answers have one number."""

    def __init__(self) -> None:
        self._checker = package("math_verify")
        # It would print each solution that it gives up on.
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        self._parsed: list[list[Any]] = []
        self._numbers: dict[str, int] = {}

    def number(self, solution: str) -> int | None:
        parsed = self._checker.parse(solution)
        if not parsed or not (text := str(parsed[-1]).strip()):
            return None
        if text not in self._numbers:
            equal = (at for at, old in enumerate(self._parsed) if self._checker.verify(old, parsed))
            self._numbers[text] = next(equal, len(self._parsed))
            if self._numbers[text] == len(self._parsed):
                self._parsed.append(parsed)
        return self._numbers[text]

    def text(self, number: int) -> str:
        return str(self._parsed[number][-1])

    def is_right(self, number: int, expected: str) -> bool:
        return bool(
            self._checker.verify(self._checker.parse(_boxed(expected)), self._parsed[number])
        )


def _boxed(expected: str) -> str:
    """Bare LaTeX is read only in a box. There 1,000,000 could be a list, and 1e5 a product."""
    if "\\boxed" in expected:
        return expected
    if _THOUSANDS.fullmatch(expected):
        expected = expected.replace(",", "")
    elif power := _EXPONENT.fullmatch(expected):
        expected = rf"{power[1]} \times 10^{{{int(power[2])}}}"
    return rf"\boxed{{{expected.strip('$')}}}"
