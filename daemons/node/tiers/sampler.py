"""Spends the looks: quickly while a job's heat is unknown or changing, and a few a second after."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage.daemons.node.tiers.sources import SOURCES
from moorage.daemons.node.tiers.sources.source import (
    TRIALS,
    Probe,
    Reading,
    Source,
    UnusableError,
    read_in_parts,
)
from moorage.daemons.node.tiers.space import Space
from moorage.policies import heat
from moorage.policies.heat import Indices, Look, Mask

log = logging.getLogger(__name__)

# By whether pages are huge. One of those is used 512 times as often as a small one.
_FIRST_WINDOW_S = {True: 0.001, False: 0.064}
_CALM_GAP_S = 0.5
_CALM_BLOCKS = 64
# A calm process is gone over once in this many looks, as far as the budget allows.
_CALM_LOOKS = 100
# Shares of a process's blocks that have been seen only once, and of a look's that have changed.
_UNSETTLED, _DRIFTING = 0.02, 0.03
# Where hits are rare, two looks do not settle a block. This is the weight of three.
_FAINT_ENOUGH = 2.2
# A pause is first taken for a hiccup, then waited out, and at last believed.
_HICCUP_S, _LULL_S = 2, 15
_RETRY_S = 60
# To a sweep of all that is due, unless one would be smaller or last longer than this.
_LEAST_LOOKS, _MOST_LOOKS, _SMALL_LOOK, _LOOK_S = 4, 8, 256, 2
# The least that flushes the whole TLB: see sources/tlb.py.
_HUGE_DECOY = 35


@dataclass
class _Lane:
    """The blocks of one process that have one page size."""

    space: Space
    is_huge: bool
    window_s: float
    looked_at: float = 0
    looks: int = 0
    drifts: bool = False
    is_faint: bool = False
    lull_since: float | None = None

    @property
    def blocks(self) -> Mask:
        return np.asarray(self.space.present & (self.space.is_huge == self.is_huge))

    @property
    def is_blind(self) -> bool:
        blocks = self.blocks
        return bool(
            np.count_nonzero(self.space.heat.trials[blocks] == 0) > _UNSETTLED * len(blocks)
        )

    def is_eager(self, blocks: Mask) -> bool:
        enough = TRIALS * (_FAINT_ENOUGH if self.is_faint else 1)
        few = np.count_nonzero(self.space.heat.trials[blocks] <= enough)
        waits = self.lull_since and time.monotonic() > self.lull_since + _HICCUP_S
        return bool(few > _UNSETTLED * len(blocks) or self.drifts) and not waits


@dataclass(frozen=True)
class Sighting:
    aims: list[tuple[_Lane, Probe]]
    readings: list[Reading | None]
    fits: float
    fault: str = ""


class Sampler:
    def __init__(self) -> None:
        self._lanes: dict[tuple[Space, bool], _Lane] = {}
        self._draws = np.random.default_rng()
        self._source: Source | None = None
        self._wanted, self._retry_at, self._closed_s = "", 0.0, 0.0
        self._failed: dict[str, str] = {}
        self.source_name, self.fault = "none", ""

    @property
    def spent_s(self) -> float:
        return self._closed_s + (self._source.spent_s if self._source else 0)

    @property
    def is_blind(self) -> bool:
        """Whether some process has arrived or changed, and much of it has not been seen since."""
        return any(lane.is_blind for lane in self._lanes.values())

    def prepare(
        self, spaces: Sequence[Space], fits: float, wanted: str, mark: int
    ) -> Callable[[], Sighting] | None:
        """The next look, which any thread may take.

        `fits` is the share of these processes' memory that the fast tier can hold.
        """
        if not (source := self._open(wanted, mark)) or not (lanes := self._due(spaces)):
            return None
        least_s, most_s = source.windows_s
        for lane, _, _ in lanes:
            lane.window_s = min(max(lane.window_s, least_s), most_s)
        window_s = lanes[0][0].window_s
        # Planning costs by the size of all memory, so a look must cover a fair part of that.
        capacity, due = source.capacity(window_s), sum(count for _, _, count in lanes)
        # It must not cover most, since pages move while the rest is looked at.
        capacity = min(capacity, max(_SMALL_LOOK, 2 ** round(math.log2(due / _LEAST_LOOKS))))
        parts = max(1, min(due // _MOST_LOOKS // capacity, int(_LOOK_S / TRIALS / window_s)))
        left, aims = capacity * parts, []
        for lane, among, count in lanes:
            if lane.window_s == window_s and left >= min(count, _CALM_BLOCKS):
                aims.append((lane, self._aim(lane, among, min(count, left))))
                left -= len(aims[-1][1].starts)

        def look() -> Sighting:
            try:
                probes = [probe for _, probe in aims]
                return Sighting(aims, read_in_parts(source, probes, window_s, parts), fits)
            except UnusableError as error:
                return Sighting([], [], fits, str(error))

        return look

    def learn(self, sighting: Sighting) -> bool:
        """Whether it has found something new, or there is more to find at once."""
        if sighting.fault:
            self._failed[self.source_name] = sighting.fault
            self.close()
        is_news = False
        for (lane, probe), reading in zip(sighting.aims, sighting.readings, strict=True):
            lane.looked_at = time.monotonic()
            if reading:
                is_news |= _learn(lane, probe, reading, sighting.fits)
        return is_news

    def close(self) -> None:
        """Gives the source back, as when there is nothing to measure."""
        if self._source:
            self._closed_s += self._source.spent_s
            self._source.close()
        self._source, self._lanes = None, {}

    def _aim(self, lane: _Lane, among: Mask, count: int) -> Probe:
        space = lane.space
        lane.looks += 1
        others, decoy = among.copy(), None
        # Reading a file's page could wait for a file system.
        if (private := among & space.is_private).any():
            first, last = _decoy(space, private, lane.is_huge, at_end=lane.looks % 2 == 0)
            others[first : last + 1] = False
            decoy = (int(space.starts[first]), int(space.ends[last]))
        if 2 * others.sum() < among.sum():
            others = among
        blocks = heat.choose(space.heat, others, space.is_fast, count, self._draws)
        return Probe(space.pid, space.starts[blocks], space.ends[blocks], lane.is_huge, decoy)

    def _due(self, spaces: Sequence[Space]) -> list[tuple[_Lane, Mask, int]]:
        """Each with its blocks, and how many of them to try. The longest unseen comes first."""
        lanes, due, now = {}, [], time.monotonic()
        for space in spaces:
            present = space.present
            for is_huge in (True, False):
                key, among = (space, is_huge), present & (space.is_huge == is_huge)
                lane = lanes[key] = self._lanes.get(key) or _Lane(*key, _FIRST_WINDOW_S[is_huge])
                if space.growing or not (count := int(among.sum())):
                    continue
                if lane.is_eager(among):
                    due.append((lane, among, count))
                # A few stray blocks are looked at less often than the bulk.
                elif now > lane.looked_at + _CALM_GAP_S * min(20, len(present) / count):
                    due.append((lane, among, min(count, max(_CALM_BLOCKS, count // _CALM_LOOKS))))
        self._lanes = lanes
        return sorted(due, key=lambda each: each[0].looked_at)

    def _open(self, wanted: str, mark: int) -> Source | None:
        now = time.monotonic()
        if wanted != self._wanted:
            self.close()
        # A better source may have come free.
        if wanted != self._wanted or now > self._retry_at:
            self._wanted, self._failed, self._retry_at = wanted, {}, now + _RETRY_S
        before = self.source_name
        for name, make in SOURCES.items():
            if self._source and name == self.source_name:
                break
            if wanted in ("auto", name) and name not in self._failed:
                try:
                    source = make(mark)
                except UnusableError as error:
                    self._failed[name] = str(error)
                    continue
                self.close()
                self._source, self.source_name = source, name
                break
        else:
            self.source_name = "none"
        why = "; ".join(self._failed.values())
        self.fault = f"no source of heat: {why}" if why and not self._source else ""
        if self.source_name != before:
            log.info("heat from %s%s", self.source_name, f" ({why})" if why else "")
        return self._source


def _decoy(space: Space, among: Mask, is_huge: bool, at_end: bool) -> tuple[int, int]:
    """Its first and last block. Two take turns, so that each is measured, and few are disturbed."""
    blocks = np.flatnonzero(among)
    if is_huge:
        decoy = _longest_run(space, blocks)[:_HUGE_DECOY]
        if at_end and len(rest := np.setdiff1d(blocks, decoy, assume_unique=True)):
            decoy = _longest_run(space, rest)[-_HUGE_DECOY:]
        return int(decoy[0]), int(decoy[-1])
    half = np.array_split(blocks, min(2, len(blocks)))[-at_end]
    hottest = int(half[np.argmax(space.heat.hits[half] / (space.heat.trials[half] + 1))])
    return hottest, hottest


def _longest_run(space: Space, blocks: Indices) -> Indices:
    """A decoy must lie within one mapping."""
    runs = np.cumsum(np.r_[0, space.starts[1:] != space.ends[:-1]])[blocks]
    return np.compress(runs == np.bincount(runs).argmax(), blocks)


def _learn(lane: _Lane, probe: Probe, reading: Reading, fits: float) -> bool:
    space, now, among = lane.space, time.monotonic(), lane.blocks
    # The process's mappings may have changed during the look.
    _, blocks, seen = np.intersect1d(space.starts, probe.starts, True, return_indices=True)
    if not len(blocks):
        return False
    look, was_eager = (
        Look(blocks, reading.hits[seen], TRIALS, reading.scale[seen]),
        lane.is_eager(among),
    )
    if heat.is_lull(heat.forget(space.heat, ~among), look):
        lane.lull_since = lane.lull_since or now
        if now < lane.lull_since + _LULL_S:
            return was_eager
    lane.lull_since = None
    space.heat, changed = heat.learn(space.heat, look, among, now)
    lane.drifts, lane.is_faint = changed > _DRIFTING, heat.is_faint(look)
    # After the first, a faint look may only have found the job held up.
    most_s = math.inf if lane.looks == 1 else 2 * lane.window_s
    lane.window_s = min(heat.next_window(lane.window_s, look, fits), most_s)
    if not look.hits.any():
        # Short windows cannot show that a process which has stopped is colder than others.
        lane.window_s = max(lane.window_s, min(_FIRST_WINDOW_S[lane.is_huge], most_s))
    return was_eager or lane.is_eager(among)
