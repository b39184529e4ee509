"""Aligns the references, sketches the scan, and keeps the smallest of the ways to code it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from moorage.errors import BadInputError, MoorageError
from moorage.lidar.codec import header, octree, range_coder
from moorage.lidar.codec.alignment import align
from moorage.lidar.codec.cells import group
from moorage.lidar.codec.placement import fingerprint
from moorage.lidar.codec.sketch import Aligned, Sketch, Sketcher
from moorage.lidar.codec.values import FARTHEST_M, Floats, Packed, Reference, Tolerance, cloud


def encode(points: ArrayLike, tolerance: Tolerance, references: Sequence[Reference]) -> Packed:
    _check(tolerance, references)
    # A float32 would round the margins away, and the kernels would be compiled for it.
    tolerance = Tolerance(tolerance.kind, float(tolerance.metres))
    scan = _within_reach(points, "the scan")
    clouds = [_within_reach(each.points, "the reference") for each in references]
    guesses = [None if each.pose is None else _rigid(each.pose) for each in references]
    if not len(scan):
        empty = header.Header(tolerance, 2 * tolerance.metres, (0, 0, 0), 2, 0)
        return Packed(header.write(empty, b""), scan, (), 0.0, 0.0, (None,) * len(references))
    found = [align(scan, *each) for each in zip(clouds, guesses, strict=True)]
    aligned = {
        index: Aligned(fingerprint(clouds[index]), clouds[index], each.pose)
        for index, each in enumerate(found)
        if each
    }
    sketcher = Sketcher(scan, tolerance)
    packed, settled = _smallest(sketcher, tolerance, aligned)
    if not settled:
        packed = min(_smallest(sketcher, tolerance, {})[0], packed, key=_size)
    error_m = packed.max_error_m if tolerance.kind == "max" else packed.rmse_m
    if not error_m <= tolerance.metres:
        raise MoorageError(f"the codec missed its bound, with {error_m:g} m; please report this")
    poses = [
        each.pose if each and (each.sure or index in packed.used) else None
        for index, each in enumerate(found)
    ]
    return replace(packed, poses=tuple(poses))


def _smallest(
    sketcher: Sketcher, tolerance: Tolerance, aligned: dict[int, Aligned]
) -> tuple[Packed, bool]:
    """And whether that settles it, or a sketch made without references may yet be smaller."""
    sketch = sketcher.sketch(list(aligned.values()))
    subsets = [
        subset
        for size in range(len(aligned) + 1)
        for subset in itertools.combinations(range(len(aligned)), size)
    ]
    thinned = tolerance.kind == "rmse"
    coders = [octree.Coder(thinned, subset, range_coder.encoder_state()) for subset in subsets]
    streams, ordered = octree.encode(sketch.sites, sketch.references, coders)
    order = group(sketch.sites)[0].around(ordered, np.zeros((2, 1, 3), np.int64))[:, 0]
    decoded, error, indices = sketch.points[order], sketch.error, list(aligned)
    ways = [
        Packed(
            header.write(_header(sketch, tolerance, subset), stream),
            decoded,
            tuple(indices[at] for at in subset),
            error.max_error_m,
            error.rmse_m,
            (),
        )
        for subset, stream in streams.items()
    ]
    best = min(ways, key=_size)
    # Only for an RMSE do the references bear on the step, and so on the sites.
    settled = not (thinned and aligned) or (sketch.steady and () not in streams)
    if best is ways[-1] or not sketch.weights:
        return best, settled
    # The shifts drew on every reference, so fewer references need a sketch of their own.
    if not best.used:
        return ways[-1], False
    fewer, clear = _smallest(sketcher, tolerance, {index: aligned[index] for index in best.used})
    return min(fewer, ways[-1], key=_size), settled or clear


def _size(packed: Packed) -> int:
    return len(packed.data)


def _header(sketch: Sketch, tolerance: Tolerance, subset: Sequence[int]) -> header.Header:
    return header.Header(
        tolerance,
        sketch.frame.step_m,
        sketch.frame.centre,
        octree.depth_of(sketch.sites),
        len(sketch.sites),
        tuple(sketch.placements[at] for at in subset),
        sketch.weights,
    )


def _check(tolerance: Tolerance, references: Sequence[Reference]) -> None:
    least_m, most_m = header.LEAST_TOLERANCE_M, header.MOST_TOLERANCE_M
    if tolerance.kind not in ("max", "rmse") or not least_m <= tolerance.metres <= most_m:
        raise BadInputError(
            f"a tolerance of {tolerance.kind} {tolerance.metres:g}: give max or rmse, and from "
            f"{least_m:g} to {most_m:g} m"
        )
    if len(references) > header.MOST_REFERENCES:
        raise BadInputError(f"{len(references)} references: give at most {header.MOST_REFERENCES}")


def _within_reach(points: ArrayLike, name: str) -> Floats:
    array = cloud(points, name)
    if (farthest_m := max(array.max(initial=0), -array.min(initial=0))) > FARTHEST_M:
        raise BadInputError(
            f"{name} has a coordinate of {farthest_m:g} m, and the limit is {FARTHEST_M:g}; "
            "remove what stands for a missing return"
        )
    return array


def _rigid(pose: ArrayLike) -> Floats:
    """The nearest rigid motion, since a pose from a text file is rounded."""
    matrix = np.array(pose, np.float64)
    if matrix.shape != (4, 4) or not (abs(matrix) <= 4 * FARTHEST_M).all():
        raise BadInputError("the pose is not a 4x4 matrix of finite numbers, in metres")
    left, scales, right = np.linalg.svd(matrix[:3, :3])
    if abs(scales - 1).max() > 0.05 or np.linalg.det(matrix[:3, :3]) < 0:
        raise BadInputError("the pose scales or mirrors; give a rotation and a translation")
    if abs(matrix[3] - [0, 0, 0, 1]).max() > 1e-6:
        raise BadInputError("the pose's last row is not 0 0 0 1; it may be transposed")
    matrix[:3, :3], matrix[3] = left @ right, [0, 0, 0, 1]
    return matrix
