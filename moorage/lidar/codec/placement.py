"""Names a reference, and puts it on the scan's lattice in the same way on every machine."""

import numpy as np

from moorage.lidar.codec.compiled import kernel
from moorage.lidar.codec.header import Placement
from moorage.lidar.codec.lattice import FINE, TURN_BITS, Frame, Gathered, gather_turned
from moorage.lidar.codec.values import Floats, Integers

ANCHORS_A_STEP = 32
_MINUS_ZERO = np.uint64(1 << 63)


def fingerprint(points: Floats) -> str:
    """The sum of a hash of each point, so that their order does not matter."""
    return f"{_hash_sum(points.view(np.uint64)):016x}"


def placement(name: str, pose: Floats, frame: Frame) -> Placement:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = pose[:3, :3]
    # Each row is a multiple of the quaternion; that with the largest diagonal is the most exact.
    rows = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    row = rows[rows.diagonal().argmax()]
    anchor = (pose[:3, :3] @ frame.centre + pose[:3, 3] / frame.step_m) * ANCHORS_A_STEP
    quaternion = row / abs(row).max() * 32767
    return Placement(name, tuple(map(round, quaternion)), tuple(map(round, anchor)))


def place(points: Floats, where: Placement, frame: Frame) -> Gathered:
    w, x, y, z = where.quaternion
    norm = w * w + x * x + y * y + z * z
    turn = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    whole = np.array([[(entry << TURN_BITS) // norm for entry in row] for row in turn])
    anchor = np.array([float(a * (FINE // ANCHORS_A_STEP)) for a in where.anchor])
    return gather_turned(points, frame.step_m, anchor, whole)


@kernel
def _hash_sum(bits: Integers) -> np.uint64:
    total = np.uint64(0)
    for row in range(len(bits)):
        mixed = np.uint64(0x9E3779B97F4A7C15)
        for axis in range(3):
            mixed ^= np.uint64(0) if bits[row, axis] == _MINUS_ZERO else bits[row, axis]
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            mixed ^= mixed >> np.uint64(31)
        total += mixed
    return total
