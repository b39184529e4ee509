"""How fast one kind of job runs beside another: what was measured, and estimates of the rest.

An estimate is the mean, plus how sensitive the job is, plus how disturbing its neighbour is, plus
what kinds that behave like the two did together (a Gaussian process). Kinds are opaque.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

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
_SWEEPS = 8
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


def learn(pairs: Pairs, kind: str, beside: str, speed: float) -> Pairs:
    """Takes in one measurement. Beyond MOST_PAIRS, forgets the pair measured longest ago."""
    if not math.isfinite(speed) or speed < 0:
        return pairs
    learned = dict(pairs)
    before = learned.pop((kind, beside), Measured(0, 0))
    count = before.count + 1
    change = (min(max(speed, _LEAST_SPEED), 1) - before.speed) / min(count, _MEMORY)
    learned[kind, beside] = Measured(before.speed + change, count)
    for oldest in list(islice(learned, max(0, len(learned) - MOST_PAIRS))):
        del learned[oldest]
    return learned


class Estimates:
    """Answers for any two kinds, and best for the first of those `in_play`."""

    def __init__(self, pairs: Pairs, in_play: Iterable[str]) -> None:
        self._pairs = pairs
        names = list(chain.from_iterable(pairs))
        self._number = {kind: at for at, kind in enumerate(dict.fromkeys(names))}
        numbers = np.fromiter(map(self._number.__getitem__, names), np.intp, len(names))
        jobs, neighbours = numbers[::2], numbers[1::2]
        speeds = np.array([each.speed for each in pairs.values()])
        # The last place stands for every kind that was never measured.
        size = len(self._number) + 1
        self._mean = float(speeds.sum() + _FIRST_SPEED) / (len(speeds) + 1)
        spread = _variance(speeds - self._mean)

        # One imagined measurement at the mean keeps a rare kind's effects modest.
        as_job = np.bincount(jobs, minlength=size) + 1
        as_neighbour = np.bincount(neighbours, minlength=size) + 1
        left, caused = speeds - self._mean, np.zeros(size)
        for _ in range(_SWEEPS):
            felt = np.bincount(jobs, left - caused[neighbours], size) / as_job
            caused = np.bincount(neighbours, left - felt[jobs], size) / as_neighbour
        left = left - felt[jobs] - caused[neighbours]
        self._felt, self._caused = felt.tolist(), caused.tolist()
        self._felt_variance = (spread / 2 / as_job).tolist()
        self._caused_variance = (spread / 2 / as_neighbour).tolist()
        self._left_variance = _variance(left)

        compared = self._to_compare(in_play, jobs, neighbours)
        self._place = {number: at for at, number in enumerate(compared)}
        place = np.full(size, -1)
        place[compared] = range(len(compared))
        among = (place[jobs] >= 0) & (place[neighbours] >= 0)
        cells = place[jobs[among]], place[neighbours[among]]
        seen, residuals = np.zeros((2, len(compared), len(compared)))
        seen[cells], residuals[cells] = 1, left[among]
        effects = felt[compared, None] + caused[None, compared]
        joint, unknown = _from_similar(effects, residuals, seen)
        self._joint, self._unknown = joint.tolist(), unknown.tolist()

    def knows(self, kind: str) -> bool:
        return kind in self._number

    def of(self, kind: str, beside: str) -> Estimate:
        if (known := self._pairs.get((kind, beside))) is not None:
            error = _NOISE / math.sqrt(min(known.count, _MEMORY))
            return Estimate(max(known.speed, _LEAST_SPEED), error, True)
        job, neighbour = self._number.get(kind, -1), self._number.get(beside, -1)
        speed, unknown = self._mean + self._felt[job] + self._caused[neighbour], 1.0
        if job in self._place and neighbour in self._place:
            row, column = self._place[job], self._place[neighbour]
            speed, unknown = speed + self._joint[row][column], self._unknown[row][column]
        variance = self._felt_variance[job] + self._caused_variance[neighbour]
        error = math.sqrt(variance + unknown * self._left_variance)
        return Estimate(min(max(speed, _LEAST_SPEED), 1), error, False)

    def _to_compare(
        self, in_play: Iterable[str], jobs: NDArray[np.intp], neighbours: NDArray[np.intp]
    ) -> list[int]:
        """The kinds in play, then those most often measured with them."""
        numbers = dict.fromkeys(self._number[kind] for kind in in_play if kind in self._number)
        playing = np.zeros(len(self._number))
        playing[list(islice(numbers, _MOST_COMPARED))] = 1
        ties = np.bincount(jobs, playing[neighbours], len(playing))
        ties += np.bincount(neighbours, playing[jobs], len(playing))
        closest = np.argsort(-ties, kind="stable")[: min(_MOST_COMPARED, np.count_nonzero(ties))]
        return list(numbers | dict.fromkeys(closest.tolist()))[:_MOST_COMPARED]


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
