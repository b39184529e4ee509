import math
import random
import statistics

import numpy as np
import pytest
from scipy.optimize import linprog

from moorage.policies.gpus import pairs
from moorage.policies.gpus.pairs import Measured, estimate, learn
from moorage.policies.gpus.prices import prices


def learned(*speeds):
    known = {}
    for speed in speeds:
        known = learn(known, "a", "b", speed)
    return known


def test_measurements_are_averaged_for_one_direction_alone():
    assert learned(0.5, 0.7) == {("a", "b"): Measured(pytest.approx(0.6), 2)}


def test_learning_leaves_its_input_alone():
    before = learned(0.5)
    learn(before, "a", "b", 0.9)
    assert before == learned(0.5)


def test_a_pair_that_changes_is_followed():
    assert learned(*[0.9] * 200, *[0.4] * 25)["a", "b"].speed < 0.45


@pytest.mark.parametrize("speed", [math.nan, math.inf, -1])
def test_an_impossible_speed_is_ignored(speed):
    assert learned(0.5, speed) == learned(0.5)


def test_speeds_stay_above_zero_and_at_most_one():
    assert learned(0)["a", "b"].speed > 0
    assert learned(7)["a", "b"].speed == 1


def test_the_pair_measured_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(pairs, "MOST_PAIRS", 2)
    known = {}
    for kind in "abac":
        known = learn(known, kind, "x", 0.5)
    assert set(known) == {("a", "x"), ("c", "x")}


def test_with_nothing_known_sharing_gains_a_little_and_is_uncertain():
    speed, error, measured = estimate({}, "ab").of("a", "b")
    assert 0.5 < speed < 0.7 and error > 0.2 and not measured


def test_a_measurement_outweighs_what_similar_pairs_suggest():
    known = {(a, b): Measured(0.9, 1) for a in "abcde" for b in "abcde"}
    speed, error, measured = estimate(known | {("a", "b"): Measured(0.4, 1)}, "ab").of("a", "b")
    assert speed < 0.45 and error < 0.05 and measured


def test_unseen_pairs_are_estimated_far_better_than_by_the_mean_and_within_their_errors():
    chance = random.Random(0)
    load = {f"kind{at}": chance.uniform(0.1, 1) for at in range(30)}
    truth = {(a, b): min(1, 1 / (load[a] + load[b])) for a in load for b in load}
    seen = chance.sample(sorted(truth), 250)
    known = {pair: Measured(truth[pair] * chance.gauss(1, 0.03), 1) for pair in seen}
    estimates, mean = estimate(known, load), statistics.fmean(truth[pair] for pair in seen)
    unseen = [(estimates.of(*pair), truth[pair]) for pair in truth if pair not in known]
    ours = statistics.fmean(abs(each.speed - true) for each, true in unseen)
    assert ours < 0.35 * statistics.fmean(abs(mean - true) for _, true in unseen)
    assert statistics.fmean(abs(each.speed - true) < 2 * each.error for each, true in unseen) > 0.9


def test_kinds_that_clash_only_with_their_own_like_are_told_apart():
    kinds = [f"{bound}{at}" for bound in "cm" for at in range(6)]
    known = {(a, b): Measured(0.45 if a[0] == b[0] else 0.9, 1) for a in kinds for b in kinds}
    del known["c0", "c1"], known["c0", "m1"]
    # The other kinds are not in play, and still serve as evidence.
    estimates = estimate(known, ["c0", "c1", "m1"])
    assert estimates.of("c0", "c1").speed < 0.55
    assert estimates.of("c0", "m1").speed > 0.8


def test_only_kinds_that_can_be_measured_are_worth_trying():
    estimates = estimate({("a", "b"): Measured(0.6, 1), ("c", "b"): Measured(0.6, 1)}, "abcz")
    bonus = estimates.hopes - estimates.speeds
    assert bonus[estimates.cell("a", "c")] > bonus[estimates.cell("a", "b")]
    assert bonus[estimates.cell("a", "z")] == bonus[estimates.cell("z", "a")] == 0


def test_a_full_store_is_estimated_only_for_the_kinds_in_play():
    chance = random.Random(0)
    names = [(str(chance.randrange(3000)), str(chance.randrange(3000))) for _ in range(20_000)]
    estimates = estimate({pair: Measured(chance.random(), 1) for pair in names}, "123")
    assert estimates.speeds.shape == (4, 4)
    assert np.isfinite(estimates.errors).all()


@pytest.mark.parametrize("seed", range(5))
def test_prices_add_up_to_about_the_least_gpu_time(seed):
    chance, kinds = np.random.default_rng(seed), 8
    speeds, work = chance.uniform(0.3, 1, (kinds, kinds)), chance.uniform(1, 5, kinds)
    alone = np.eye(kinds)
    ways = [alone[a] * speeds[a, b] + alone[b] * speeds[b, a] for a, b in np.ndindex(kinds, kinds)]
    done = np.vstack([alone, ways]).T
    least = linprog(np.ones(done.shape[1]), -done, -work).fun
    assert prices(speeds, work) @ work == pytest.approx(least, rel=0.08)
