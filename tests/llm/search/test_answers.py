import pytest

from moorage.llm.search.answers import Answers


def test_equal_answers_vote_together():
    answers = Answers()
    solutions = r"\boxed{\frac{1}{2}}", "It is 3 + 4 = 7.", r"so \boxed{0.5}", "No idea.", "7"

    assert list(map(answers.number, solutions)) == [0, 1, 0, None, 1]


@pytest.mark.parametrize(
    ("solution", "expected", "right"),
    [
        ("The answer is $1450000.", "1,450,000", True),
        (r"First 18, so \boxed{17}", "18", False),
        (r"\boxed{-3}", "3", False),
        (r"\boxed{100000}", "1e5", True),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", True),
        (r"\boxed{\sqrt{12}}", r"$2\sqrt{3}$", True),
        (r"\boxed{\text{Evelyn}}", "Evelyn", True),
        (r"\boxed{3}", r"From 5 we get $\boxed{3}$.", True),
    ],
)
def test_grading(solution, expected, right):
    answers = Answers()

    assert answers.is_right(answers.number(solution), expected) == right
