"""Finds the references that a packed scan names, and rebuilds its points."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from moorage.errors import BadInputError
from moorage.lidar.codec import header, octree, shifts
from moorage.lidar.codec.lattice import Frame, fine_of
from moorage.lidar.codec.placement import fingerprint, place
from moorage.lidar.codec.values import Floats, cloud


def decode(data: bytes, references: Sequence[ArrayLike]) -> Floats:
    head, stream = header.read(data)
    if not head.points:
        return np.zeros((0, 3))
    clouds = [cloud(each, "the reference") for each in references] if head.references else []
    given = {fingerprint(points): points for points in clouds}
    frame, placed = Frame(head.step_m, head.centre), []
    for where in head.references:
        if not given:
            raise BadInputError("the scan was packed against a reference, and none was given")
        if where.fingerprint not in given:
            raise BadInputError(
                f"the scan was packed against another reference: it needs {where.fingerprint}, "
                f"and was given {' and '.join(given)}"
            )
        placed.append(place(given[where.fingerprint], where, frame))
    sites = octree.decode(stream, head.depth, head.points, head.tolerance.kind == "rmse", placed)
    fine = fine_of(sites)
    if head.weights:
        fine += shifts.shift(shifts.hints(sites, placed), head.weights)
    return frame.metres(fine)
