"""A scorer of one's own: --scorer=examples/search/arithmetic.py:score"""

import math
import operator
import re

NUMBER = r"(\d+(?:\.\d+)?)"
# Not the tail of a longer sum, nor a result that the step's end may have cut short.
EQUATION = re.compile(
    rf"(?<![-+*/\d.,])(?<![-+*/] ){NUMBER} ?([-+*]) ?{NUMBER} ?= ?{NUMBER}(?=[.,]?\s)"
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def score(question: str, solutions: list[str]) -> list[float]:
    """Each wrong sum, difference or product so far halves a solution's score."""
    return [0.5 ** mistakes(solution) for solution in solutions]


def mistakes(solution: str) -> int:
    return sum(
        not math.isclose(OPERATIONS[sign](float(left), float(right)), float(result))
        for left, sign, right, result in EQUATION.findall(solution)
    )
