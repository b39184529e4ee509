"""Generated scans of one street, and a round trip that checks the bound by other means."""

import functools

import numpy as np

from moorage.lidar import codec
from tests.lidar.scenes import errors, generate

MAX, RMSE = codec.Tolerance("max", 0.15), codec.Tolerance("rmse", 0.15)
UTM = np.array([456_789.0, 5_432_100.0, 115.0])


@functools.cache
def revisit():
    """A scan, one from a drive the other way, and the true pose from the first to the second."""
    things = np.array(generate.street(3, 10) + generate.parked(np.random.default_rng(0), 10))
    sensor, rng = generate.Sensor(40, 600), np.random.default_rng(1)
    poses = [
        generate.matrix((x, y, generate.ground(x, y) + generate.HEIGHT_M), (0.01, 0, heading))
        for x, y, heading in ((4, -1, 0.1), (5.5, 1.5, 2.7))
    ]
    scan, reference = (generate.cast(things, pose, sensor, rng) for pose in poses)
    return scan, reference, np.linalg.inv(poses[1]) @ poses[0]


def moved(points, pose):
    return points @ pose[:3, :3].T + pose[:3, 3]


def round_trip(points, tolerance, references=()):
    packed = codec.encode(points, tolerance, references)
    decoded = codec.decode(packed.data, [references[index].points for index in packed.used])
    assert np.array_equal(decoded, packed.decoded)
    assert codec.describe(packed.data).points == len(decoded) <= len(points)
    if len(points):
        max_error_m, rmse_m = errors(points, decoded)
        assert (max_error_m if tolerance.kind == "max" else rmse_m) <= tolerance.metres
        assert np.allclose([packed.max_error_m, packed.rmse_m], [max_error_m, rmse_m], 1e-6, 1e-9)
    return packed
