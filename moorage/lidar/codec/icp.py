"""ICP from points to the planes of a reference's voxels. Only the encoder needs it."""

import math
from dataclasses import dataclass

import numpy as np

from moorage.lidar.codec.cells import group, totals
from moorage.lidar.codec.nearest import Grid
from moorage.lidar.codec.values import Floats

# The rounds end when no point moves by more than _SETTLED. Both lengths are in voxels.
_ROUNDS, _SETTLED, _ON_PLANE = 20, 0.01, 0.15
# The sum of a metric's squares is 1 for a plane, 1/2 for a line and 1/3 for a blob.
_FLAT = 0.7
# This share of the samples counts as misses, so that a few lucky points prove nothing.
_DOUBT = 0.003
_PAIRS = np.triu_indices(3)


@dataclass(frozen=True)
class Fit:
    pose: Floats
    overlap: float  # the share of the samples that lie on the surface
    agreement: float  # see _agreement


class Surface:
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

    def refine(self, samples: Floats, pose: Floats) -> Fit:
        for _ in range(_ROUNDS):
            moved = samples @ pose[:3, :3].T + pose[:3, 3]
            distances, found = self.grid.nearest(moved, 1)
            matched = distances < 1.5 * self.voxel
            moved, found = moved[matched], found[matched]
            metrics, apart = self.metrics[found], moved - self.means[found]
            pulls = np.einsum("nij,nj->ni", metrics, apart)
            squares = np.einsum("ni,ni->n", pulls, apart) / (_ON_PLANE * self.voxel) ** 2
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
        return Fit(
            pose,
            np.count_nonzero(squares < 1) / len(samples),
            _agreement(metrics, squares, len(samples)),
        )


def _agreement(metrics: Floats, squares: Floats, samples: int) -> float:
    """The share of points on their planes, in the direction in which it is least.

    Any two streets agree on the ground, so a plain share says little.
    """
    # Foliage agrees by chance, and a sensor's rings agree wherever it stands: count planes alone.
    flat = np.einsum("nij,nij->n", metrics, metrics) > _FLAT
    metrics, squares = metrics[flat], squares[flat]
    doubt = _DOUBT * samples * np.eye(3)
    close, matched = metrics[squares < 1].sum(axis=0), metrics.sum(axis=0) + doubt
    return float(np.linalg.eigvals(np.linalg.solve(matched, close)).real.min())


def _pose_of(motion: Floats) -> Floats:
    angle = max(math.hypot(*motion[:3]), 1e-12)
    x, y, z = motion[:3] / angle
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    pose = np.eye(4)
    pose[:3, :3] += math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    pose[:3, 3] = motion[3:]
    return pose
