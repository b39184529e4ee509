"""The base map. A part of it is a few key scans, laid together in one frame.

Those are stored anyway, so a part costs only their addresses and poses. A map with points of its
own helps a scan no more, and takes about a hundred scans to pay for.
"""

from collections.abc import Sequence

import numpy as np

from moorage.lidar import codec
from moorage.lidar.archive.segments import Address, Record, pose_bytes
from moorage.lidar.frames import moved, relative

# `get` decodes each of them.
MOST_KEYS = 6
# Only the alignment is wanted of these encodings, and a coarse one is quick.
_COARSE = codec.Tolerance("max", 2.0)

# A decoded record, and its pose.
Cloud = tuple[np.ndarray, np.ndarray]


def build(keys: dict[Address, Cloud]) -> Record:
    """From keys in their order along the route, in the frame of the first."""
    (first, frame), *others = keys.values()
    clouds, poses, correction = [first], [np.eye(4)], np.eye(4)
    for points, pose in others:
        given = relative(pose, frame)
        placed = relative(correction @ given)
        # Poses drift, which would smear the surfaces.
        before = codec.Reference(np.concatenate(clouds[-2:]), placed)
        if (fitted := codec.encode(points, _COARSE, [before]).poses[0]) is not None:
            placed, correction = fitted, fitted @ np.linalg.inv(given)
        clouds.append(moved(points, placed))
        poses.append(placed)
    return Record("", pose_bytes(frame), tuple(keys), pose_bytes(np.array(poses)))


def points_of(part: Record, keys: Sequence[np.ndarray]) -> np.ndarray:
    poses = np.frombuffer(part.data, "<f8").reshape(-1, 3, 4)
    return np.concatenate([moved(*each) for each in zip(keys, poses, strict=True)])
