import math

import numpy as np
import pytest

from moorage.policies.interval import interval_s


def time_per_work(work_s, cost_s, mtbf_s):
    """The exact expectation under exponential failures."""
    return mtbf_s * np.expm1((work_s + cost_s) / mtbf_s) / work_s


@pytest.mark.parametrize("mtbf_s", [600, 86400, 3e6])
@pytest.mark.parametrize("cost_s", [0.1, 5, 300, 1000])
def test_interval_wastes_no_more_than_the_best_found_by_search(cost_s, mtbf_s):
    best = time_per_work(np.geomspace(1, mtbf_s, 10_000), cost_s, mtbf_s).min()
    assert time_per_work(interval_s(cost_s, mtbf_s), cost_s, mtbf_s) - 1 <= 1.01 * (best - 1)


def test_extremes_give_a_usable_interval():
    assert interval_s(0, 86400) > 60
    assert interval_s(5000, 600) == 600
    assert interval_s(1, math.inf) == math.inf
