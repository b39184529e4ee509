"""The estimates, against a simulated program whose accesses come at random."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies import heat
from moorage.policies.heat import HYSTERESIS, Heat, Look

TRIALS = 32


class Watcher:
    def __init__(self, seed, count, window_s=0.001):
        self.draws, self.window_s = np.random.default_rng(seed), window_s
        self.heat, self.now = Heat.unknown(count), 0
        self.is_fast = np.zeros(count, bool)

    def scattered(self, hot, cold):
        count = len(self.heat.hits)
        return np.where(self.draws.permutation(count) < count / 5, hot, cold)

    def look(self, rates, count=256):
        blocks = heat.choose(self.heat, np.ones(len(rates), bool), self.is_fast, count, self.draws)
        hits = self.draws.binomial(TRIALS, -np.expm1(-rates[blocks] * self.window_s))
        scale = np.full(len(blocks), 1 / self.window_s, np.float32)
        return Look(blocks, hits.astype(np.float32), TRIALS, scale)

    def watch(self, rates, looks, count=256, adapts=True):
        """The share that had changed, in each look."""
        shares = []
        for _ in range(looks):
            look, self.now = self.look(rates, count), self.now + 2
            self.heat, changed = heat.learn(self.heat, look, np.ones(len(rates), bool), self.now)
            self.window_s = heat.next_window(self.window_s, look, 0.4) if adapts else self.window_s
            shares.append(changed)
        return shares

    def tells_apart(self, is_hot):
        bounds = heat.bounds(self.heat)
        warm = np.quantile(bounds.high[~is_hot], 0.9) * HYSTERESIS
        return np.mean(bounds.low[is_hot] > warm)


seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([30, 1e3, 1e5, 1e7]))
@settings(max_examples=30)
def test_hot_is_told_from_warm_however_saturated_or_faint_the_first_window_is(seed, rate):
    watcher = Watcher(seed, 1024)
    rates = watcher.scattered(rate, rate / 36)
    watcher.watch(rates, 20)
    assert watcher.tells_apart(rates == rate) > 0.99


@given(seeds)
@settings(max_examples=30)
def test_misplaced_blocks_are_looked_at_until_sure_and_the_rest_still_get_their_turn(seed):
    watcher = Watcher(seed, 2048)
    rates = watcher.scattered(150, 4)
    hot, cold = (watcher.draws.permutation(np.flatnonzero(rates == r)) for r in (150, 4))
    watcher.is_fast[hot[20:]] = watcher.is_fast[cold[:20]] = True
    watcher.watch(rates, 4, 512, adapts=False)
    assert watcher.heat.trials.all()
    swept_at = watcher.now

    watcher.watch(rates, 2, 512, adapts=False)
    assert np.mean(watcher.heat.trials[hot[:20]] > 2 * TRIALS) > 0.5
    assert np.mean(watcher.heat.trials[cold[:20]] > 2 * TRIALS) > 0.5
    watcher.watch(rates, 4, 512, adapts=False)
    assert (watcher.heat.seen_at > swept_at).all()


@given(seeds, st.sampled_from([3, 300, 3000]))
@settings(max_examples=30)
def test_evenly_used_blocks_seldom_seem_to_differ(seed, rate):
    watcher = Watcher(seed, 1024, 0.03)
    watcher.watch(np.full(1024, rate), 24)
    bounds = heat.bounds(watcher.heat)
    assert np.quantile(bounds.low, 0.99) < np.quantile(bounds.high, 0.01) * HYSTERESIS


@given(seeds, st.sampled_from([120, 1000]))
@settings(max_examples=30)
def test_a_new_hot_set_shows_in_one_look_and_a_change_of_speed_in_none(seed, rate):
    watcher = Watcher(seed, 1024)
    rates = watcher.scattered(rate, rate / 36)
    watcher.watch(rates, 12, adapts=False)
    assert max(watcher.watch(rates * 3, 2, adapts=False)) < 0.1
    assert max(watcher.watch(rates, 6, adapts=False)) < 0.1
    assert watcher.watch(watcher.scattered(rate, rate / 36), 1)[0] >= 0.1
    assert np.count_nonzero(watcher.heat.trials) == 256


def test_a_pause_is_no_news():
    watcher = Watcher(1, 256)
    rates = watcher.scattered(1000, 10)
    watcher.watch(rates, 2)
    assert heat.is_lull(watcher.heat, watcher.look(rates / 100))
    assert not heat.is_lull(watcher.heat, watcher.look(rates / 2))


def test_a_terabyte_with_long_hot_runs_is_mapped_from_a_twentieth_of_its_blocks():
    count = 1 << 19
    is_hot = np.arange(count) % 50_000 < 10_000
    watcher = Watcher(1, count)
    watcher.watch(np.where(is_hot, 1000, 20), 6, count=4096)
    bounds = heat.bounds(watcher.heat)
    assert np.count_nonzero(watcher.heat.trials) < count / 20
    assert np.mean(bounds.low[is_hot] > bounds.hot) > 0.98
    assert np.mean(bounds.low[~is_hot] > bounds.hot) < 0.002


def test_scattered_heat_is_not_guessed_from_neighbours():
    watcher = Watcher(1, 4096)
    watcher.watch(watcher.scattered(1000, 20), 2)
    assert not heat.bounds(watcher.heat).low[watcher.heat.trials == 0].any()
