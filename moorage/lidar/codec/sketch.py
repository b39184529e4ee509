"""Chooses the lattice and the sites that stand for a scan, within its tolerance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from moorage.lidar.codec import shifts
from moorage.lidar.codec.cover import cover
from moorage.lidar.codec.header import Placement
from moorage.lidar.codec.lattice import COVERING_RADIUS, Frame, Gathered, fine_of, gather
from moorage.lidar.codec.nearest import Grid
from moorage.lidar.codec.placement import place, placement
from moorage.lidar.codec.thinning import FARTHEST_STEPS, thin
from moorage.lidar.codec.values import Distances, Floats, Integers, Tolerance

# Steps, in tolerances: the first to try for an RMSE, and the largest.
_FIRST_STEP, _MOST_STEP = 3.25, 6.0
# The search aims a little under the RMSE, and ends within this share of it.
_AIM, _CLOSE = 0.992, 0.975
_TRIES, _FEW_TRIES = 6, 3
# The measure is quickest if nearly all distances are under half a cell. In tolerances.
_CELLS = {"max": 2.01, "rmse": 4.5}


@dataclass(frozen=True)
class Aligned:
    fingerprint: str
    points: Floats
    pose: Floats


@dataclass(frozen=True)
class Sketch:
    frame: Frame
    placements: tuple[Placement, ...]
    references: tuple[Gathered, ...]
    sites: Integers
    weights: tuple[int, ...]
    points: Floats  # one for each site
    error: Distances
    # The error followed the step, so a search without the references would end near this one.
    steady: bool = False


class Sketcher:
    def __init__(self, scan: Floats, tolerance: Tolerance) -> None:
        self._scan, self._tolerance = scan, tolerance
        self._grid = Grid(scan, _CELLS[tolerance.kind] * tolerance.metres)
        some = scan[:: len(scan) // 1000 + 1]
        middle = np.median(some, axis=0)
        # The model knows what a sensor sees at each distance, so keep an origin that may be one.
        in_sensor_frame = np.linalg.norm(middle) < np.linalg.norm(some - middle, axis=1).mean()
        self._middle = np.zeros(3) if in_sensor_frame else middle
        # Room for the rounding of float64, here and in whoever checks the bound.
        self._bound_m = tolerance.metres * (1 - 1e-6) - 8 * np.spacing(max(scan.max(), -scan.min()))

    def sketch(self, references: Sequence[Aligned]) -> Sketch:
        found = self._search(references) if self._tolerance.kind == "rmse" else None
        # What bounds every distance bounds their RMSE too.
        return found or self._at(self._bound_m / COVERING_RADIUS, references, thinned=False)

    def _search(self, references: Sequence[Aligned]) -> Sketch | None:
        step_m, best = _FIRST_STEP * self._bound_m, None
        least_m, most_m = self._bound_m / COVERING_RADIUS, _MOST_STEP * self._bound_m
        for attempt in range(_TRIES):
            tried = self._at(step_m, references, thinned=True)
            share = tried.error.rmse_m / self._bound_m
            if share <= 1:
                best, least_m = tried, step_m
                if share >= _CLOSE or step_m >= most_m:
                    return replace(tried, steady=attempt < _FEW_TRIES)
            else:
                most_m = step_m * _AIM
            # A regular scan beats against the lattice, and then only halving finds a step.
            step_m *= _AIM / max(share, 0.1)
            if attempt and not least_m < step_m < most_m:
                step_m = (least_m + most_m) / 2
            step_m = min(max(step_m, least_m), most_m)
        return best

    def _at(self, step_m: float, references: Sequence[Aligned], thinned: bool) -> Sketch:
        step_m = float(np.float32(step_m))
        frame = Frame(step_m, tuple(map(round, self._middle / step_m)))
        placements = tuple(placement(each.fingerprint, each.pose, frame) for each in references)
        placed = tuple(
            place(each.points, where, frame)
            for each, where in zip(references, placements, strict=True)
        )
        weights: tuple[int, ...] = ()
        if thinned:
            sites, counts, means = thin(gather(self._scan, frame))
            hints = shifts.hints(sites, placed)
            weights = shifts.fit(hints, counts, means)
            points = frame.metres(fine_of(sites) + shifts.shift(hints, weights))
        else:
            sites = cover(frame.steps(self._scan))
            points = frame.metres(fine_of(sites))
        error = self._grid.distances(points, (FARTHEST_STEPS + 2) * step_m)
        return Sketch(frame, placements, placed, sites, weights, points, error)
