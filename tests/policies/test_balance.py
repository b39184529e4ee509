from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from benchmarks.history_plans import SHAPES, case, optimum
from moorage.policies.history.balance import Ranks, Transfer, blocking_s, flow, greedy

both_plans = pytest.mark.parametrize("plan", [greedy, flow])


def ranks_of(overflow, spare, disk=1.0, peer=100.0, port=np.inf):
    n = len(overflow)
    return Ranks(
        np.array(overflow),
        np.array(spare),
        np.full(n, disk),
        np.full((n, n), peer),
        np.full(n, port),
    )


def cases(shape):
    for seed, (n, size_bytes) in enumerate(product([4, 7, 12, 24], [1e6, 1e8, 5e11])):
        yield case(shape, n, seed, size_bytes)


def assert_feasible(ranks, transfers):
    moved = np.zeros(len(ranks.overflow_bytes), dtype=np.int64)
    net = ranks.overflow_bytes - ranks.spare_bytes
    for borrower, lender, size_bytes in transfers:
        assert {type(borrower), type(lender), type(size_bytes)} == {int}
        assert size_bytes > 0 and net[borrower] > 0 > net[lender]
        moved[[borrower, lender]] += size_bytes
    assert (moved <= abs(net)).all()
    assert blocking_s(ranks, transfers) <= blocking_s(ranks, ())


@pytest.mark.parametrize("shape", SHAPES)
def test_flow_matches_a_linear_program_in_time_and_then_in_cost(shape):
    for ranks in cases(shape):
        transfers = flow(ranks)
        assert_feasible(ranks, transfers)
        taken_s = blocking_s(ranks, transfers)
        assert 1 - 1e-6 <= taken_s / optimum(ranks) <= 1.01
        cost_s = sum(size / ranks.peer_bytes_per_s[i, j] for i, j, size in transfers)
        assert cost_s == pytest.approx(optimum(ranks, taken_s), rel=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_greedy_is_feasible_and_never_worse_than_not_borrowing(shape):
    for ranks in cases(shape):
        assert_feasible(ranks, greedy(ranks))


def test_flow_is_the_best_plan_in_whole_bytes_when_single_bytes_matter():
    rng = np.random.default_rng(0)
    for _ in range(15):
        sizes = rng.integers(1, 4, 4)
        ranks = ranks_of(
            sizes * [2, 2, 0, 0],
            sizes * [0, 0, 1, 1],
            disk=rng.uniform(0.5, 2, 4),
            peer=rng.uniform(0.2, 5, (4, 4)),
            port=rng.uniform(0.5, 8, 4),
        )
        best_s = min(
            blocking_s(ranks, map(Transfer, [0, 0, 1, 1], [2, 3, 2, 3], [a, b, c, d]))
            for a, b, c, d in product(range(4), repeat=4)
            if a + c <= sizes[2] and b + d <= sizes[3]
        )
        assert_feasible(ranks, flow(ranks))
        assert_feasible(ranks, greedy(ranks))
        assert blocking_s(ranks, flow(ranks)) <= 1.01 * best_s


@both_plans
def test_scarce_space_is_shared_where_the_least_sum_would_give_it_all_to_one(plan):
    ranks = ranks_of([11_000, 10_000, 0], [0, 0, 11_000], disk=[1.0, 1.01, 1.0])
    # A byte saves the most seconds on the slower disk, so the least sum relieves only that one.
    least_sum = [Transfer(0, 2, 11_000)]
    assert blocking_s(ranks, least_sum) > 1.95 * blocking_s(ranks, plan(ranks))


def test_flow_leaves_a_lender_to_the_borrower_that_has_no_other():
    peer = [[0, 0, 100, 50], [0, 0, 100, 0], [0] * 4, [0] * 4]
    ranks = ranks_of([10**6, 10**6 - 1, 0, 0], [0, 0, 10**6, 10**6], peer=peer)
    assert blocking_s(ranks, flow(ranks)) == pytest.approx(10**6 / (2 + 50), rel=0.01)


@both_plans
def test_borrower_whose_disk_is_in_time_sends_nothing(plan):
    ranks = ranks_of([10**6, 100, 0], [0, 0, 10**9])
    assert [transfer.borrower for transfer in plan(ranks)] == [0]


@both_plans
def test_quicker_link_is_used_first(plan):
    ranks = ranks_of([10**6, 0, 0], [0, 10**6, 10**6], peer=[0, 20, 100], port=10)
    assert [transfer.lender for transfer in plan(ranks)] == [2]


@both_plans
def test_few_bytes_beside_hundreds_of_gigabytes_are_not_rounded_away(plan):
    ranks = ranks_of([8 * 10**11, 7, 0], [0, 0, 10**12], disk=[1e9, 1e-3, 1], peer=1e10)
    assert Transfer(1, 2, 7) in plan(ranks)
    assert blocking_s(ranks, plan(ranks)) == pytest.approx(8e11 / 1.1e10, rel=0.01)


@both_plans
def test_own_spare_space_counts_against_overflow(plan):
    assert plan(ranks_of([9000, 2000], [1000, 5000])) == plan(ranks_of([8000, 0], [0, 3000])) != ()


@both_plans
@pytest.mark.parametrize(
    "ranks",
    [
        ranks_of([], []),
        ranks_of([9], [4]),
        ranks_of([0, 0], [5, 5]),
        ranks_of([5, 5], [0, 0]),
        ranks_of([500, 0], [0, 500], peer=0),
        ranks_of([500, 0], [0, 500], port=[0, 9]),
        ranks_of([500, 0], [0, 500], port=[9, 0]),
        ranks_of([1, 0], [0, 500], peer=0.5),
    ],
)
def test_nothing_is_sent_where_nothing_can_be_gained(plan, ranks):
    assert plan(ranks) == ()


@both_plans
def test_same_numbers_give_the_same_plan_and_are_left_unchanged(plan):
    ranks, twin = case("racks", 32, 0), case("racks", 32, 0)
    assert plan(ranks) == plan(twin)
    np.testing.assert_equal(vars(ranks), vars(case("racks", 32, 0)))


@pytest.mark.parametrize(
    ("change", "expected_s"),
    [
        ({}, 40),
        ({"peer": 0.5}, 60),
        ({"peer": 0}, np.inf),
        ({"port": [0.5, 9, 9]}, 120),
        ({"port": [9, 9, 0.1]}, 300),
    ],
)
def test_blocking_time_is_that_of_the_slowest_disk_link_or_port(change, expected_s):
    ranks = ranks_of([100, 0, 0], [0, 50, 50], **change)
    assert blocking_s(ranks, [Transfer(0, 1, 30), Transfer(0, 2, 30)]) == expected_s


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("disk_bytes_per_s", [1, 0]),
        ("spare_bytes", [0, -1]),
        ("port_bytes_per_s", [1, np.nan]),
        ("peer_bytes_per_s", [1, 1]),
    ],
)
def test_impossible_numbers_are_refused_by_name(name, values):
    with pytest.raises(ValueError, match=name):
        replace(ranks_of([5, 0], [0, 5]), **{name: np.array(values)})
