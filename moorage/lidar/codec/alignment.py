"""Finds the pose from a scan to a reference: from a guess if that leads there, or by a search."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from moorage.lidar.codec.cells import group
from moorage.lidar.codec.icp import Fit, Surface
from moorage.lidar.codec.overhead import guesses
from moorage.lidar.codec.values import Floats

# Lengths are in voxels of the fine pass, which are this share of the scan's median radius:
# 0.7 m for a car's scan.
_VOXEL_SHARE = 0.08
_COARSE, _REACH = 3.0, 150.0
_MOST_POINTS, _SAMPLES, _COARSE_SAMPLES = 24_000, 1000, 400
# Scans of one place agree by about 0.6, and those of two streets by about 0.2.
_SURE = 0.33
_LEAST_OVERLAP = 0.03
# When neither is sure, another pose has to be this much better than the first.
_CLEARLY = 1.2


@dataclass(frozen=True)
class Alignment:
    pose: Floats
    sure: bool


def align(scan: Floats, reference: Floats, guess: Floats | None) -> Alignment | None:
    """None if they do not overlap."""
    if not len(reference):
        return None
    middle = np.median(_some(scan, _SAMPLES), axis=0)
    radius_m = float(np.median(np.linalg.norm(_some(scan, _SAMPLES) - middle, axis=1)))
    voxel_m = max(_VOXEL_SHARE * radius_m, 1e-3)
    spread = _spread(_nearby(_some(scan, _MOST_POINTS), middle, voxel_m))
    if not len(spread):
        return None
    best = None if guess is None else _near(spread, middle, voxel_m, reference, guess, None)
    if best is None or best.agreement < _SURE:
        there = np.median(_some(reference, _SAMPLES), axis=0)
        best = _better(best, _near(spread, middle, voxel_m, reference, np.eye(4), there))
    if best is None or best.overlap < _LEAST_OVERLAP:
        return None
    return Alignment(best.pose, best.agreement >= _SURE)


def _near(
    spread: Floats,
    middle: Floats,
    voxel_m: float,
    reference: Floats,
    guess: Floats,
    there: Floats | None,
) -> Fit | None:
    """The best fit around `there` in the reference, or around where the guess puts the scan."""
    guessed = guess[:3, :3] @ middle + guess[:3, 3]
    likely, there = there is None, guessed if there is None else there
    around = _nearby(_some(reference, _MOST_POINTS), there, voxel_m)
    # Of a wide map, thin only the part that matters.
    if len(around) < min(len(reference), _MOST_POINTS) // 2:
        around = _some(_nearby(reference, there, voxel_m), _MOST_POINTS)
    if not len(around):
        return None
    start = guess.copy()
    start[:3, 3] = (guessed - there) / voxel_m
    fit = _best_fit(spread, around, start, likely)
    pose = fit.pose.copy()
    pose[:3, 3] = there + voxel_m * pose[:3, 3] - pose[:3, :3] @ middle
    return replace(fit, pose=pose)


def _best_fit(spread: Floats, reference: Floats, start: Floats, likely: bool) -> Fit:
    samples, few = _some(spread, _SAMPLES), _some(spread, _COARSE_SAMPLES)
    fine = Surface(reference, 1.0)
    coarse = Surface(fine.means, _COARSE)
    turn = np.eye(4)
    turn[:3, :3] = start[:3, :3]
    searched = (guess @ turn for guess in guesses(spread @ turn[:3, :3].T, fine.means))
    poses = itertools.chain(itertools.islice(searched, 0 if likely else 1), [start], searched)
    fits = (fine.refine(samples, coarse.refine(few, pose).pose) for pose in poses)
    best = next(fits)
    while best.agreement < _SURE and (fit := next(fits, None)):
        best = _better(best, fit) or best
    return best


def _better(held: Fit | None, other: Fit | None) -> Fit | None:
    if held is None or other is None:
        return held or other
    # Overlap decides where there are no planes, as in a wood.
    clearly = other.agreement + other.overlap > _CLEARLY * (held.agreement + held.overlap)
    return other if other.agreement >= _SURE or clearly else held


def _spread(points: Floats) -> Floats:
    """One point of each voxel, so that the dense ground near a sensor does not outvote the rest."""
    cells, ids = group(np.floor(points).astype(np.int64))
    rows = np.empty(len(cells), np.int64)
    rows[ids] = np.arange(len(points))
    return points.take(rows, axis=0)


def _some(points: Floats, count: int) -> Floats:
    """Evenly spread, with no period that could match the sensor's."""
    if len(points) <= count:
        return points
    rows = (np.arange(count) + np.arange(count) * 0.6180339887 % 1) * (len(points) / count)
    return points.take(rows.astype(np.int64), axis=0, mode="clip")


def _nearby(points: Floats, middle: Floats, voxel_m: float) -> Floats:
    apart = points - middle
    near: Floats = apart.compress(np.einsum("ij,ij->i", apart, apart) < (_REACH * voxel_m) ** 2, 0)
    return near / voxel_m
