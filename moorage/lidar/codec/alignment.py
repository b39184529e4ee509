"""Aligns a scan with a reference: ICP from points to the planes of voxels, coarse to fine.

Only the encoder aligns. The result is stored, so nothing here needs to be exact.
"""

import math
from dataclasses import dataclass

import numpy as np

from moorage.lidar.codec.cells import group, totals
from moorage.lidar.codec.nearest import Grid
from moorage.lidar.codec.overhead import guesses
from moorage.lidar.codec.values import Floats

# Lengths are in voxels of the finest pass, which are this share of the scan's median radius:
# 0.7 m for a car's scan.
_VOXEL_SHARE = 0.08
_MOST_POINTS, _SAMPLES, _COARSE_SAMPLES = 40_000, 1500, 500
_COARSE, _REACH = 3.0, 150.0
_ROUNDS, _SETTLED = 20, 0.01
# A point within this distance of a plane lies on it.
_ON_PLANE = 0.15
# Shares of the scan that lie on the reference: enough to look no further, and to be of any use.
_SURE, _USEFUL = 0.45, 0.1
_PAIRS = np.triu_indices(3)


@dataclass(frozen=True)
class _Fit:
    share: float
    pose: Floats


class _Surface:
    """The mean of each voxel, and a metric that measures the distance from its plane or line."""

    def __init__(self, points: Floats, voxel: float) -> None:
        cells, ids = group(np.floor(points / voxel).astype(np.int64))
        counts = np.bincount(ids)[:, None]
        self.voxel, self.means = voxel, totals(ids, points, len(cells)) / counts
        apart = (points - self.means.take(ids, axis=0)) / voxel
        products = apart.take(_PAIRS[0], axis=1) * apart.take(_PAIRS[1], axis=1)
        xx, xy, xz, yy, yz, zz = (totals(ids, products, len(cells)) / counts).T
        # The adjugate of a flat covariance is its normal times itself. Few points have no shape.
        blur = 0.0002 + 0.02 / counts[:, 0] ** 2
        xx, yy, zz = xx + blur, yy + blur, zz + blur
        a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
        d, e, f = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
        self.metrics = (np.array([a, d, e, d, b, f, e, f, c]) / (a + b + c)).T.reshape(-1, 3, 3)
        self.grid = Grid(self.means, 2 * voxel)

    def refine(self, samples: Floats, pose: Floats) -> _Fit:
        share = 0.0
        for _ in range(_ROUNDS):
            moved = samples @ pose[:3, :3].T + pose[:3, 3]
            distances, found = self.grid.nearest(moved, 1)
            matched = distances < 1.5 * self.voxel
            moved, found = moved[matched], found[matched]
            metrics, apart = self.metrics[found], moved - self.means[found]
            pulls = np.einsum("nij,nj->ni", metrics, apart)
            squares = np.einsum("ni,ni->n", pulls, apart) / (_ON_PLANE * self.voxel) ** 2
            share = np.count_nonzero(squares < 1) / len(samples)
            slopes = np.zeros((len(moved), 3, 6))
            slopes[:, [0, 1, 2], [3, 4, 5]] = 1
            slopes[:, [1, 2, 0], [2, 0, 1]] = moved
            slopes[:, [2, 0, 1], [1, 2, 0]] = -moved
            weighted = (slopes / (1 + squares)[:, None, None]).reshape(-1, 6).T
            # Damped, since a plane or a corridor leaves some motions free.
            normal = weighted @ (metrics @ slopes).reshape(-1, 6) + 0.1 * np.eye(6)
            motion = -np.linalg.solve(normal, weighted @ pulls.ravel())
            pose = _pose_of(motion) @ pose
            if abs(motion * [20, 20, 20, 1, 1, 1]).max() < _SETTLED * self.voxel:
                break
        return _Fit(share, pose)


def align(scan: Floats, reference: Floats, guess: Floats | None) -> Floats | None:
    """The pose from the scan to the reference, or None if they do not overlap."""
    if not len(reference):
        return None
    scan = _some(scan, _MOST_POINTS // 2)
    middle = np.median(_some(scan, _SAMPLES), axis=0)
    radius_m = float(np.median(np.linalg.norm(_some(scan, _SAMPLES) - middle, axis=1)))
    voxel_m = max(_VOXEL_SHARE * radius_m, 1e-3)
    scan = _nearby(scan, middle, voxel_m)
    best: _Fit | None = None
    # Without a guess, or with a useless one, the scan is sought around the reference's middle.
    for given in ([] if guess is None else [guess]) + [None]:
        if given is None:
            there, turn = np.median(_some(reference, _SAMPLES), axis=0), np.eye(3)
        else:
            there, turn = given[:3, :3] @ middle + given[:3, 3], given[:3, :3]
        around = _nearby(_some(reference, _MOST_POINTS), there, voxel_m)
        if len(around) < min(len(reference), _MOST_POINTS) // 4:
            around = _some(_nearby(reference, there, voxel_m), _MOST_POINTS)
        if not len(around) or not len(scan):
            continue
        start = np.eye(4)
        start[:3, :3] = turn
        if given is None:
            start[:3, 3] = (middle - there) / voxel_m
        fit = _best_fit(scan, around, start)
        if best is None or fit.share > best.share:
            pose = fit.pose.copy()
            pose[:3, 3] = there + voxel_m * pose[:3, 3] - pose[:3, :3] @ middle
            best = _Fit(fit.share, pose)
        if best.share >= (_SURE + _USEFUL) / 2:
            break
    return best.pose if best and best.share >= _USEFUL else None


def _best_fit(scan: Floats, reference: Floats, start: Floats) -> _Fit:
    # One point of each voxel, so that the dense ground near the sensor does not outvote the rest.
    cells, ids = group(np.floor(scan).astype(np.int64))
    spread = np.empty((len(cells), 3))
    spread[ids] = scan
    samples, few = _some(spread, _SAMPLES), _some(spread, _COARSE_SAMPLES)
    fine = _Surface(reference, 1.0)
    coarse = _Surface(fine.means, _COARSE)
    best = fine.refine(samples, coarse.refine(few, start).pose)
    if best.share < _SURE:
        turned = spread @ start[:3, :3].T
        for guess in guesses(turned, fine.means):
            guess[:3, :3] = guess[:3, :3] @ start[:3, :3]
            fit = fine.refine(samples, coarse.refine(few, guess).pose)
            best = max(best, fit, key=lambda each: each.share)
            if best.share >= _SURE:
                break
    return best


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


def _pose_of(motion: Floats) -> Floats:
    angle = max(math.hypot(*motion[:3]), 1e-12)
    x, y, z = motion[:3] / angle
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    pose[:3, 3] = motion[3:]
    return pose
