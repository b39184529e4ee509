import pytest

from moorage.llm.search import answers as module
from moorage.llm.search.answers import Answers


def test_equal_answers_vote_together():
    answers = Answers()
    solutions = r"\boxed{\frac{1}{2}}", "It is 3 + 4 = 7.", r"so \boxed{0.5}", "No idea.", "7"

    assert list(map(answers.number, solutions)) == [0, 1, 0, None, 1]


@pytest.mark.parametrize("forms", [(r"25\%", "25", "0.25"), ("1,2", "(1,2)", "(2,1)")])
def test_answer_that_equals_two_others_does_not_join_them(forms):
    answers = Answers()

    assert [answers.number(rf"\boxed{{{form}}}") for form in forms] == [0, 0, 1]


def test_answer_that_cannot_be_worked_out_is_tried_once(monkeypatch):
    import math_verify

    tower, verify, tried = r"\boxed{9^{9^{9^9}}}", math_verify.verify, []

    def spy(one, other, **options):
        tried.extend(each for each in (one, other) if "^" in each[-1])
        return verify(one, other, **options)

    monkeypatch.setattr(math_verify, "verify", spy)
    monkeypatch.setattr(module, "_TIMEOUT_S", 1)

    assert list(map(Answers().number, ["2", tower, "3", tower])) == [0, 1, 2, 1]
    assert len(tried) == 1


@pytest.mark.parametrize(
    ("solution", "expected", "right"),
    [
        ("The answer is $1450000.", "1,450,000", True),
        (r"First 18, so \boxed{17}", "18", False),
        (r"\boxed{18}", "18.", True),
        (r"\boxed{-3}", "3", False),
        (r"\boxed{100000}", "1e5", True),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", True),
        (r"\boxed{\sqrt{12}}", r"$2\sqrt{3}$", True),
        (r"\boxed{\text{Evelyn}}", "Evelyn", True),
        (r"\boxed{3}", r"From 5 we get $\boxed{3}$.", True),
    ],
)
def test_grading(solution, expected, right):
    assert Answers().is_right(solution, expected) == right
