import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies.offload import split, striping

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
PATHS = st.lists(
    st.tuples(st.floats(1, 1e4), st.one_of(st.just(math.inf), st.integers(0, 50))),
    min_size=1,
    max_size=4,
)


@seeded
@given(PATHS, st.integers(0, 200))
def test_the_room_that_is_allotted_lets_the_pages_finish_as_soon_as_one_by_one(paths, pages):
    rates, limits = zip(*paths, strict=True)
    given = [0] * len(paths)
    for _ in range(pages):
        if allowed := [at for at, limit in enumerate(limits) if given[at] < limit]:
            given[striping.next_path(given, rates, allowed)] += 1
    allotted = striping.allot(pages, rates, limits)

    def finish_s(counts):
        return max(count / rate for count, rate in zip(counts, rates, strict=True))

    assert sum(allotted) == min(pages, sum(limits))
    assert all(count <= limit for count, limit in zip(allotted, limits, strict=True))
    assert finish_s(allotted) == pytest.approx(finish_s(given))


def test_shares_are_in_proportion_and_a_crawling_path_gets_nothing():
    assert striping.allot(100, [300, 100, 1], [math.inf] * 3) == [75, 25, 0]


def test_a_changed_rate_is_followed_at_once_and_noise_is_averaged():
    assert [striping.revised(100, rate) for rate in (30, 110, 300)] == [30, 105, 300]


@seeded
@given(st.floats(1, 100), st.floats(1, 100), st.floats(1, 100))
def test_with_a_quick_device_the_split_is_that_of_the_published_formula(link, update, downcast):
    costs = split.Costs(1 / update + 1 / downcast, 0, 3 / link, 1 / (2 * link))
    denominator = 1 / update + 1 / downcast - 1 / (2 * link)
    wanted = 1 / (1 + 3 / link / denominator) if denominator > 0 else 0
    assert split.best_count(costs, 2000, 3) / 2000 == pytest.approx(wanted, abs=0.003)


def test_less_room_on_the_device_gives_it_less_work():
    counts = [split.best_count(split.Costs(6, 2, 3, 0.5), 100, room) for room in range(4)]
    assert counts == sorted(set(counts))
    assert counts[0] == 0


@seeded
@given(st.integers(1, 200), st.floats(0, 1))
def test_the_devices_subgroups_are_spread_evenly(subgroups, share):
    turns = split.interleave(subgroups, count := round(share * subgroups))
    assert sum(turns) == count
    assert all(abs(sum(turns[:at]) - at * count / subgroups) < 1 for at in range(subgroups))
