import pytest

from moorage.policies.stock import Placed, Span, best_fit, stock_victims

# As seen on a real Slurm: A=n[1-4], B=n5, C=n6 and D=n[7-8], started in that order.
JOBS = [
    Placed(name, started_at, [Span(nodes, first)])
    for started_at, (name, nodes, first) in enumerate(
        [("A", 4, 1), ("B", 1, 5), ("C", 1, 6), ("D", 2, 7)]
    )
]


@pytest.mark.parametrize(
    ("youngest_first", "seen"), [(False, ["B", "BC", "BD", "BCD"]), (True, ["D", "D", "CD", "BCD"])]
)
def test_victims_are_those_seen_on_slurm(youngest_first, seen):
    victims = [stock_victims(JOBS, [], need, youngest_first) for need in (1, 2, 3, 4)]

    assert ["".join(sorted(each)) for each in victims] == seen


def test_nobody_is_evicted_for_a_job_that_fits_or_never_will():
    assert stock_victims(JOBS, [Span(2, 9)], 2) == []
    assert stock_victims(JOBS, [Span(2, 9)], 11) is None


def test_job_gets_the_tightest_span_or_else_the_longest_ones_first():
    idle = [Span(1, 20), Span(3, 10), Span(4, 0), Span(4, 30)]

    assert best_fit(idle, 2) == [Span(2, 10)]
    assert best_fit(idle, 9) == [Span(4, 0), Span(4, 30), Span(1, 20)]
