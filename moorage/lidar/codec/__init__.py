"""One scan to bytes and back, within a tolerance, helped by clouds that both sides hold."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xxhash
import zstandard
from scipy.spatial import KDTree

from moorage.errors import BadInputError, MoorageError


@dataclass(frozen=True)
class Tolerance:
    kind: Literal["max", "rmse"]
    metres: float


@dataclass(frozen=True)
class Reference:
    points: np.ndarray
    pose: np.ndarray | None = None


@dataclass(frozen=True)
class Distances:
    max_error_m: float
    rmse_m: float


@dataclass(frozen=True)
class Packed:
    data: bytes
    decoded: np.ndarray
    used: tuple[int, ...]  # indices into the references given
    max_error_m: float
    rmse_m: float
    poses: tuple[np.ndarray | None, ...]  # one for each reference given; None if it does not fit


@dataclass(frozen=True)
class Description:
    version: int
    tolerance: Tolerance
    references: tuple[str, ...]  # fingerprints
    points: int


def fingerprint(points):
    rows = np.unique(np.asarray(points, np.float64) + 0.0, axis=0)
    return xxhash.xxh3_64_hexdigest(rows.tobytes())


def distances(a, b):
    if not len(a) or not len(b):
        return Distances(0.0, 0.0)
    ways = KDTree(b).query(a)[0], KDTree(a).query(b)[0]
    return Distances(
        float(max(d.max() for d in ways)), float(sum(np.sqrt(np.mean(d**2)) for d in ways) / 2)
    )


def _cells(points, step):
    return set(map(tuple, np.round(points / step).astype(np.int64).tolist()))


def _seen(points, pose, step):
    return _cells((np.asarray(points) - pose[:3, 3]) @ pose[:3, :3], step)


def encode(points, tolerance, references: Sequence[Reference] = ()) -> Packed:
    points = np.asarray(points, np.float64)
    if not np.isfinite(points).all():
        raise BadInputError("the scan has points that are not finite")
    step = tolerance.metres * 1.15
    cells, used, needs = _cells(points, step), [], []
    for index, reference in enumerate(references):
        pose = np.eye(4) if reference.pose is None else reference.pose
        seen = _seen(reference.points, pose, step)
        if len(cells ^ seen) < len(cells):
            cells ^= seen
            used.append(index)
            needs.append((fingerprint(reference.points), pose.tolist()))
    body = zstandard.compress(
        json.dumps([[tolerance.kind, tolerance.metres], step, needs, sorted(cells)]).encode()
    )
    data = xxhash.xxh3_64_digest(body) + body
    decoded = decode(data, [r.points for r in references])
    error = distances(points, decoded)
    poses = tuple(r.pose for r in references)
    return Packed(data, decoded, tuple(used), error.max_error_m, error.rmse_m, poses)


def _open(data):
    if xxhash.xxh3_64_digest(data[8:]) != data[:8]:
        raise MoorageError("the packed scan is damaged")
    return json.loads(zstandard.decompress(data[8:]))


def describe(data) -> Description:
    tolerance, _, needs, cells = _open(data)
    return Description(1, Tolerance(*tolerance), tuple(name for name, _ in needs), len(cells))


def decode(data, references=()):
    _, step, needs, cells = _open(data)
    cells, given = set(map(tuple, cells)), {fingerprint(points): points for points in references}
    for name, pose in needs:
        if name not in given:
            raise BadInputError("the scan was packed against another reference")
        cells ^= _seen(given[name], np.array(pose), step)
    return np.array(sorted(cells), np.float64).reshape(-1, 3) * step
