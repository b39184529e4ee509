"""How looks are spent, with sources that the test supplies."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.daemons.node.tiers import sampler
from moorage.daemons.node.tiers.pages import BLOCK_BYTES
from moorage.daemons.node.tiers.sources.source import TRIALS, Reading, UnusableError, of_live_trials
from moorage.policies.heat import Heat, bounds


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

    def __init__(self, count, mappings=1):
        gaps = np.arange(count) * mappings // max(count, 1) * 5
        self.starts = (np.arange(count) + gaps) * BLOCK_BYTES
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


def look_at(space, source, looks, monkeypatch, looker=None):
    monkeypatch.setattr(sampler, "SOURCES", {"damon": lambda _: source})
    monkeypatch.setattr(sampler, "_CALM_GAP_S", -1)
    looker = looker or sampler.Sampler()
    for _ in range(looks):
        looker.learn(looker.prepare([space], 0.4, "auto", 1)())
    return looker


@pytest.mark.parametrize(("count", "mappings"), [(600, 20), (1000, 20), (90, 3), (50, 1), (1, 1)])
def test_arrays_of_any_size_are_measured_whole(count, mappings, monkeypatch):
    looker = look_at(space := Space(count, mappings), Source(), 12, monkeypatch)
    assert space.heat.trials.all()
    assert not looker.is_blind


def test_a_restless_heap_of_small_pages_erases_nothing_of_the_huge_ones(monkeypatch):
    class Restless(Source):
        turn = 0

        def read(self, probes, window_s):
            readings = super().read(probes, window_s)
            for probe, reading in zip(probes, readings, strict=True):
                if not probe.is_huge:
                    self.turn += 1
                    reading.hits[:] = (probe.starts // BLOCK_BYTES + self.turn) % 2 * 24
            return readings

    space, source = Space(2000), Restless()
    space.is_huge = np.arange(2000) >= 12
    looker = look_at(space, source, 30, monkeypatch)
    for _ in range(10):
        look_at(space, source, 1, monkeypatch, looker)
        assert space.heat.trials[12:].all()
    assert source.turn > 10


def test_a_busy_process_that_stops_is_soon_known_to_be_cold(monkeypatch):
    class Stopping(Source):
        hits = TRIALS

        def read(self, probes, window_s):
            readings = super().read(probes, window_s)
            for reading in readings:
                reading.hits[:] = self.hits
            return readings

    monkeypatch.setattr(sampler, "_LULL_S", -1)
    looker = look_at(space := Space(100), source := Stopping(), 5, monkeypatch)
    source.hits = 0
    look_at(space, source, 30, monkeypatch, looker)
    assert bounds(space.heat).high.max() < 100


@given(st.integers(0, 10**6), st.lists(st.sampled_from([0, 1, 2, 3, 9, 40, 700]), min_size=1))
@settings(max_examples=40)
@pytest.mark.filterwarnings("error")
def test_any_layout_and_any_readings_give_ordered_bounds(seed, counts):
    draws = np.random.default_rng(seed)

    def some(count):
        return draws.random(count) < draws.choice([0, 0.1, 0.9, 1, 1])

    class Erratic(Source):
        def read(self, probes, window_s):
            return [self.reading(len(probe.starts), window_s) for probe in probes]

        def reading(self, count, window_s):
            hits = draws.binomial(TRIALS, some(count) * draws.choice([0.02, 0.5, 1]))
            scale = np.full(count, 1 / window_s, np.float32)
            return of_live_trials(hits.astype(np.float32), scale) if draws.random() < 0.9 else None

    def lay_out(space):
        space.__init__(count := int(draws.choice(counts)), int(draws.integers(1, 4)))
        space.present, space.is_huge, space.is_private = some(count), some(count), some(count)

    spaces, looker = [Space(count) for count in counts[:3]], sampler.Sampler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "SOURCES", {"damon": lambda _: Erratic()})
        patch.setattr(sampler, "_CALM_GAP_S", -1)
        patch.setattr(sampler, "_LULL_S", draws.choice([-1, 15]))
        for _ in range(20):
            look = looker.prepare(spaces, 0.4, "auto", 1)
            for space in spaces:
                if draws.random() < 0.15:
                    lay_out(space)
            if look:
                looker.learn(look())
            for found in (bounds(space.heat) for space in spaces):
                assert ((found.low >= 0) & (found.low <= found.high)).all()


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
