import math
import runpy

import pytest

from moorage.llm.search.scorers import Step, agreement, logprob
from tests.support import ROOT


def steps(*solutions, depth=1):
    return [Step(solution, solution, depth, math.log(0.25)) for solution in solutions]


def test_log_probability_becomes_a_probability():
    assert logprob("", steps("a"), []) == [pytest.approx(0.25)]


def test_part_of_a_character_needs_no_log_probability():
    assert logprob("", [Step("\ufffd", "\ufffd", 1, None)], []) == [1]


def test_agreement_prefers_the_numbers_that_others_of_its_depth_reached():
    earlier = steps("so 2 + 3 = 5") + steps("2 + 3 = 6", depth=2)

    assert agreement("", steps("2 + 3 is 5", "2 + 3 is 6"), earlier) == [0.75, 0.5]
    assert agreement("", steps("alone at 1", depth=3), earlier) == [0.5]


def test_the_examples_scorer_counts_mistakes():
    score = runpy.run_path(ROOT / "examples" / "search" / "arithmetic.py")["score"]
    solutions = "6 * 8 = 48.\n", "6 * 8 = 46, 4+1=6 so", "1 + 2 + 3 = 6 ", "6 * 8 = 4"

    assert score("", solutions) == [1, 0.25, 1, 1]
