"""How fast one kind of job runs beside another: what was measured, and estimates of the rest.

An estimate is the mean, plus how sensitive the job is, plus how disturbing its neighbour is, plus
what kinds that behave like the two did together (a Gaussian process). Kinds are opaque.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Numbers = NDArray[np.intp]
# For each measured pair, the number of the job's kind and of its neighbour's.
Cells = tuple[Numbers, Numbers]

MOST_PAIRS = 20_000
# Comparing kinds takes cubic time. Any further ones are estimated from their own two effects.
_MOST_COMPARED = 96
# A mean is over about this many measurements, so that it follows a job whose code changes.
_MEMORY = 8
# What one measurement of a speed errs by.
_NOISE = 0.04
# With nothing known, sharing is taken to gain a little, and speeds to spread widely.
_FIRST_SPEED = 0.6
_FIRST_SPREAD = 0.2
# Delays are reciprocals of speeds.
_LEAST_SPEED = 0.01
# The share of what the two effects leave unexplained that is a pair's own, and that no similar
# pair reveals. Running out of memory is of that sort.
_OWN_SHARE = 0.2
# How far one measurement is moved towards its estimate.
_CORRECTION = 0.5
# In errors.
_OPTIMISM = 1.0
_SWEEPS = 6
_SOLVER_STEPS = 12


@dataclass(frozen=True)
class Measured:
    # As a share of the speed alone.
    speed: float
    count: int


# For one GPU model, by (kind, the kind beside it), with the latest measured last.
Pairs = Mapping[tuple[str, str], Measured]


class Estimate(NamedTuple):
    speed: float
    # One standard deviation.
    error: float
    measured: bool


@dataclass(frozen=True, eq=False)
class Estimates:
    """Tables by job and neighbour. Their last place stands for every kind that is not in play."""

    places: Mapping[str, int]
    speeds: Floats
    errors: Floats
    measured: NDArray[np.bool_]
    ever_measured: NDArray[np.bool_]

    def cell(self, kind: str, beside: str) -> tuple[int, int]:
        return self.places.get(kind, -1), self.places.get(beside, -1)

    def of(self, kind: str, beside: str) -> Estimate:
        cell = self.cell(kind, beside)
        return Estimate(self.speeds.item(cell), self.errors.item(cell), self.measured.item(cell))

    @cached_property
    def hopes(self) -> Floats:
        """Higher where little is known, so that such pairs are tried.

        A kind that was never measured may never be, so there is nothing to gain from trying it.
        """
        learnable = np.outer(self.ever_measured, self.ever_measured)
        return np.minimum(1, self.speeds + _OPTIMISM * self.errors * learnable)


def learn(pairs: Pairs, kind: str, beside: str, speed: float) -> Pairs:
    """Takes in one measurement. Beyond MOST_PAIRS, forgets the pair measured longest ago."""
    if not math.isfinite(speed) or speed < 0:
        return pairs
    learned = dict(pairs)
    before = learned.pop((kind, beside), Measured(0, 0))
    count = before.count + 1
    change = (_bounded(speed) - before.speed) / min(count, _MEMORY)
    learned[kind, beside] = Measured(before.speed + change, count)
    for oldest in list(islice(learned, max(0, len(learned) - MOST_PAIRS))):
        del learned[oldest]
    return learned


def correct(pairs: Pairs, kind: str, beside: str, was: float, speed: float) -> Pairs:
    """Puts `speed` in the place of a recent measurement, unless it is within that one's error."""
    before = pairs.get((kind, beside))
    if before is None or not math.isfinite(speed) or speed < 0 or abs(speed - was) <= _NOISE:
        return pairs
    mean = before.speed + (_bounded(speed) - _bounded(was)) / min(before.count, _MEMORY)
    return {**pairs, (kind, beside): Measured(_bounded(mean), before.count)}


def _bounded(speed: float) -> float:
    return min(max(speed, _LEAST_SPEED), 1)


def with_turns(pairs: Pairs) -> Pairs:
    """What pairs yield, given that a harmful one takes turns. How harmful it is does not matter
    then, and would only distort the estimates of the others."""
    return {
        (kind, beside): Measured(0.5, each.count)
        if (back := pairs.get((beside, kind))) and each.speed + back.speed < 1
        else each
        for (kind, beside), each in pairs.items()
    }


def estimate(pairs: Pairs, in_play: Iterable[str]) -> Estimates:
    kinds = {kind: at for at, kind in enumerate(dict.fromkeys(in_play))}
    names = list(chain.from_iterable(pairs))
    # The kinds in play come first, then one that stands for any other, then the rest.
    playing = len(kinds) + 1
    others = (kind for kind in dict.fromkeys(names) if kind not in kinds)
    number = kinds | {kind: at for at, kind in enumerate(others, playing)}
    numbers = np.fromiter(map(number.__getitem__, names), np.intp, len(names))
    cells, size = (numbers[::2], numbers[1::2]), len(number) + 1
    speeds = np.maximum([each.speed for each in pairs.values()], _LEAST_SPEED)
    counts = np.minimum([each.count for each in pairs.values()], _MEMORY)

    mean = (speeds.sum() + _FIRST_SPEED) / (len(speeds) + 1)
    # One imagined measurement at the mean keeps a rare kind's effects modest.
    as_job, as_neighbour = (np.bincount(side, minlength=size) + 1 for side in cells)
    caused = np.zeros(size)
    for _ in range(_SWEEPS):
        felt = np.bincount(cells[0], speeds - mean - caused[cells[1]], size) / as_job
        caused = np.bincount(cells[1], speeds - mean - felt[cells[0]], size) / as_neighbour
    residuals = speeds - mean - felt[cells[0]] - caused[cells[1]]

    ever = as_job + as_neighbour > 2
    compared = _to_compare(cells, ever, playing)
    joint, unknown = _from_similar(
        felt[compared, None] + caused[compared],
        _spread_out(residuals, cells, compared, size),
        _spread_out(np.ones_like(speeds), cells, compared, size),
    )
    expected = mean + felt[:playing, None] + caused[:playing]
    left_unknown = np.ones_like(expected)
    first = compared[compared < playing]
    expected[np.ix_(first, first)] += joint[: len(first), : len(first)]
    left_unknown[np.ix_(first, first)] = unknown[: len(first), : len(first)]
    rarity = 1 / as_job[:playing, None] + 1 / as_neighbour[:playing]
    variances = _variance(speeds - mean) * rarity / 2 + _variance(residuals) * left_unknown

    own, times = (_spread_out(each, cells, np.arange(playing), size) for each in (speeds, counts))
    measured, noise = times > 0, _NOISE / np.sqrt(np.maximum(times, 1))
    # Similar pairs may correct a measurement, but only within its error.
    corrected = own + np.clip(_CORRECTION * (expected - own), -noise, noise) / np.maximum(times, 1)
    return Estimates(
        kinds,
        speeds=np.clip(np.where(measured, corrected, expected), _LEAST_SPEED, 1),
        errors=np.where(measured, noise, np.sqrt(variances)),
        measured=measured,
        ever_measured=ever[:playing],
    )


def _spread_out(values: Floats, cells: Cells, kinds: Numbers, size: int) -> Floats:
    """A value for each measured pair, as a table over some of the kinds."""
    place = np.full(size, -1)
    place[kinds] = np.arange(len(kinds))
    table = np.zeros((len(kinds) + 1, len(kinds) + 1))
    table[place[cells[0]], place[cells[1]]] = values
    return table[:-1, :-1]


def _to_compare(cells: Cells, ever: NDArray[np.bool_], playing: int) -> Numbers:
    """The kinds in play, then those most often measured with them."""
    ties = np.bincount(cells[0][cells[1] < playing], minlength=len(ever))
    ties += np.bincount(cells[1][cells[0] < playing], minlength=len(ever))
    closest = playing + np.argsort(-ties[playing:], kind="stable")
    chosen = np.concatenate([np.flatnonzero(ever[:playing]), closest[ties[closest] > 0]])
    return chosen[:_MOST_COMPARED]


def _variance(deviations: Floats) -> float:
    """Starts wide, since a few measurements that agree prove little."""
    return float(deviations @ deviations + 2 * _FIRST_SPREAD**2) / (len(deviations) + 2)


def _from_similar(effects: Floats, residuals: Floats, seen: Floats) -> tuple[Floats, Floats]:
    """For every pair, its residual as similar pairs suggest it, and the share still unknown."""
    if not seen.any():
        return residuals, np.ones_like(seen)
    joint = np.zeros_like(seen)
    # Who is like whom depends on the estimates, so the first ones are used to ask again.
    for _ in range(2):
        alike = _likeness(effects + np.where(seen, residuals, joint))
        joint = alike @ _weights(alike, residuals, seen) @ alike
    # The exact variance would need a solution for each pair. This counts the evidence near it.
    evidence = alike**2 @ seen @ alike**2
    return joint, _OWN_SHARE + (1 - _OWN_SHARE) / (1 + evidence)


def _likeness(speeds: Floats) -> Floats:
    """Two kinds are alike if they fare alike beside others, and others beside them."""
    products = speeds @ speeds.T + speeds.T @ speeds
    lengths = products.diagonal()
    distances = np.maximum(lengths[:, None] + lengths[None, :] - 2 * products, 0)
    alike: Floats = np.exp(-distances / (distances.mean() + 1e-9))
    return alike


def _weights(alike: Floats, residuals: Floats, seen: Floats) -> Floats:
    """Conjugate gradients, in which the kernel over pairs is two products of small matrices."""
    weights, left, direction = np.zeros_like(seen), residuals, residuals
    size = np.vdot(left, left)
    for _ in range(_SOLVER_STEPS):
        if size < 1e-12:
            break
        image = seen * (alike @ direction @ alike) + _OWN_SHARE / (1 - _OWN_SHARE) * direction
        step = size / np.vdot(direction, image)
        weights, left = weights + step * direction, left - step * image
        size, before = np.vdot(left, left), size
        direction = left + size / before * direction
    return weights
