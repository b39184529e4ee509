import random

import pytest

from moorage.policies.history.touching import Costs, Supply, untouched_bytes


def time_of(size, untouched, supply, costs):
    """Byte by byte: the untouched part, and then each touched byte once it is there."""
    now = untouched * costs.untouched
    for byte in range(size - untouched):
        if byte >= supply.ready_bytes:
            steps = (byte - supply.ready_bytes) // supply.step_bytes
            now = max(now, supply.next_in_s + steps * supply.step_bytes * costs.touching)
        now += costs.touched
    return now


@pytest.mark.parametrize("seed", range(4))
def test_the_split_is_the_best_of_all_splits(seed):
    draw = random.Random(seed)
    for _ in range(60):
        size = draw.randint(1, 90)
        costs = Costs(1, draw.uniform(1, 8), draw.uniform(0.3, 8))
        supply = Supply(draw.randint(0, 40), draw.uniform(0, 120), draw.randint(1, 30))
        best = min(time_of(size, part, supply, costs) for part in range(size + 1))
        chosen = untouched_bytes(size, supply, costs)
        # The policy rounds to a whole byte.
        assert time_of(size, chosen, supply, costs) <= best + costs.untouched


def test_a_write_waits_for_a_quick_toucher_and_not_for_a_slow_one():
    costs = Costs(touched=1, untouched=5, touching=1)
    assert untouched_bytes(100, Supply(0, 0, 100), costs) == 0
    assert untouched_bytes(100, Supply(30, 1000, 100), costs) == 70
