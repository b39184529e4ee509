"""How looks are spent, with sources that the test supplies."""

from types import SimpleNamespace

import numpy as np

from moorage.daemons.node.tiers import sampler
from moorage.daemons.node.tiers.pages import BLOCK_BYTES
from moorage.daemons.node.tiers.sources.source import TRIALS, Reading, UnusableError, of_live_trials
from moorage.policies.heat import Heat


class Source:
    """Every fifth block is hot, and it can try only 256 at once."""

    windows_s, spent_s, is_closed = (0.0001, 0.001), 0, False

    def capacity(self, window_s):
        return 256

    def read(self, probes, window_s):
        assert sum(len(probe.starts) for probe in probes) <= 256
        hits = [(p.starts // BLOCK_BYTES % 5 == 0) * np.float32(0.75 * TRIALS) for p in probes]
        return [Reading(each, np.full_like(each, 1 / window_s)) for each in hits]

    def close(self):
        self.is_closed = True


class Space(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, count):
        self.starts = np.arange(count) * BLOCK_BYTES
        self.ends, self.heat = self.starts + BLOCK_BYTES, Heat.unknown(count)
        self.present = self.is_huge = self.is_private = np.ones(count, bool)
        self.pid, self.growing, self.is_fast = 0, False, np.arange(count) < 0.4 * count


def test_scattered_heat_of_a_large_node_is_found_in_few_rounds(monkeypatch):
    monkeypatch.setattr(sampler, "SOURCES", {"damon": lambda _: Source()})
    spaces, looker = [Space(100_000), Space(300), Space(30_000)], sampler.Sampler()
    for _ in range(25):
        looker.learn(looker.prepare(spaces, 0.4, "auto", 1)())
    for space in spaces:
        assert np.mean((space.heat.hits > 0) == (np.arange(len(space.starts)) % 5 == 0)) > 0.995


def test_a_source_is_kept_until_a_better_one_comes_free(monkeypatch):
    free, worse = [], Source()

    def better(mark):
        if not free:
            raise UnusableError("it is in use")
        return Source()

    monkeypatch.setattr(sampler, "SOURCES", {"damon": better, "writes": lambda _: worse})
    monkeypatch.setattr(sampler, "_RETRY_S", -1)
    looker = sampler.Sampler()
    for _ in range(2):
        looker.prepare([], 0.4, "auto", 1)
        assert (looker.source_name, worse.is_closed, looker.fault) == ("writes", False, "")
    free.append(True)
    looker.prepare([], 0.4, "auto", 1)
    assert (looker.source_name, worse.is_closed) == ("damon", True)


def test_windows_that_a_job_slept_through_hide_no_saturation():
    draws, scale = np.random.default_rng(0), np.ones(256, np.float32)
    chances = np.where(np.arange(256) % 5 == 0, 1, 0.5)
    slept = of_live_trials(draws.binomial(20, chances).astype(np.float32), scale)
    assert set(slept.hits[::5]) == {TRIALS}
    assert set(slept.scale) == {20 / TRIALS}
    for chance in (0.02, 0.2, 0.6, 0.8):
        hits = draws.binomial(TRIALS, chances * chance).astype(np.float32)
        assert np.array_equal(of_live_trials(hits, scale).hits, hits)
