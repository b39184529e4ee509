"""Makes drives along one generated street: python examples/lidar/generate.py FOLDER

A spinning LiDAR like KITTI's is ray-cast against ground, houses, walls, poles, foliage and cars.
The street is the same for each drive. The lane, the direction, the speed, the traffic and most of
the parked cars are not. Ranges are noisy, some returns are lost, and the poses are off, as a
navigation system's are. The same seed gives the same files.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

HEIGHT_M, RANGE_M, RANGE_NOISE_M, LOST_SHARE = 1.73, 80.0, 0.02, 0.04
ELEVATIONS_DEG = -24.8, 2.0
# A ray goes this far into foliage, on average, before a leaf returns it.
FOLIAGE_DEPTH_M = 0.45
# Standard deviations of the poses' errors: for a whole drive, and from scan to scan.
OFFSET_M, OFFSET_DEG, JITTER_M, JITTER_DEG = 0.25, 0.2, 0.02, 0.05


@dataclass(frozen=True)
class Sensor:
    beams: int = 64
    columns: int = 2000


def centre_line(along_m):
    return 9 * np.sin(along_m / 70)


def heading(along_m):
    return np.arctan(9 / 70 * np.cos(along_m / 70))


def ground(x, y):
    return (
        0.35 * np.sin(x / 23) + 0.12 * np.sin(y / 7 + x / 31) + 0.02 * np.sin(x) * np.cos(1.3 * y)
    )


def thing(along_m, across_m, lift_m, size_m, leafy=False, turn=0.0):
    """A box, or an ellipsoid of foliage: its centre, half sizes, heading and kind."""
    y = centre_line(along_m) + across_m
    z = ground(along_m, y) + lift_m + size_m[2] / 2
    return [along_m, y, z, *np.divide(size_m, 2), heading(along_m) + turn, leafy]


def car(along_m, across_m, rng):
    length, turn = rng.uniform(3.8, 4.9), rng.normal(0, 0.03)
    return [
        thing(along_m, across_m, 0.2, (length, 1.8, 0.75), turn=turn),
        thing(along_m, across_m, 0.95, (length / 2, 1.6, rng.uniform(0.45, 0.8)), turn=turn),
    ]


def spots(rng, length_m, least_gap_m, most_gap_m):
    along_m = -RANGE_M
    while (along_m := along_m + rng.uniform(least_gap_m, most_gap_m)) < length_m + RANGE_M:
        yield along_m


def street(seed, length_m):
    things = []
    for side in (-1, 1):
        # A stream for each kind, so that a longer street begins as a shorter one does.
        rngs = iter(np.random.default_rng([seed, 0, side + 1]).spawn(6))
        for setback_m in (17, 38):
            for at in spots(rng := next(rngs), length_m, 14, 30):
                size, across = rng.uniform((8, 8, 4), (15, 12, 11)), setback_m + rng.uniform(0, 7)
                turn = rng.normal(0, 0.12)
                things.append(thing(at, side * across, -0.5, size, turn=turn))
                porch = rng.uniform((2, 2, 2), (5, 4, 4))
                across -= size[1] / 2
                things.append(thing(at + rng.uniform(-3, 3), side * across, 0, porch, turn=turn))
        for at in spots(rng := next(rngs), length_m, 7, 20):
            size = rng.uniform((3, 0.2, 0.5), (7, 0.4, 1.5))
            things.append(thing(at, side * rng.uniform(8.8, 9.4), -0.1, size))
        for at in spots(rng := next(rngs), length_m, 12, 30):
            things.append(thing(at, side * 7.2, 0, (0.15, 0.15, 6)))
        for at in spots(rng := next(rngs), length_m, 3, 10):
            across, crown = side * rng.uniform(8, 34), rng.uniform(3, 7)
            things.append(thing(at, across, 0, (0.35, 0.35, 3)))
            things.append(thing(at, across, rng.uniform(1.2, 2.5), (crown, crown, 5), leafy=True))
        for at in spots(rng := next(rngs), length_m, 1, 5):
            size = rng.uniform((1, 1, 1), (5, 2.5, 3))
            things.append(thing(at, side * rng.uniform(9, 22), -0.3, size, leafy=True))
    return things


def parked(rng, length_m):
    return [
        part
        for side in (-1, 1)
        for at in spots(rng, length_m, 6, 40)
        for part in car(at, side * 5.3, rng)
    ]


def cast(things, pose, sensor, rng):
    """The returns of one turn, in the sensor's frame."""
    azimuths = (np.arange(sensor.columns) + rng.random()) * 2 * np.pi / sensor.columns
    elevations = np.radians(np.linspace(*ELEVATIONS_DEG, sensor.beams))
    flat = np.stack([np.cos(azimuths), np.sin(azimuths), 0 * azimuths], axis=1)
    rays = flat[:, None] * np.cos(elevations)[:, None] + np.outer(np.sin(elevations), (0, 0, 1))
    origin, aims = pose[:3, 3], rays @ pose[:3, :3].T
    ranges = to_ground(origin, aims)

    # Only the columns that pass through a thing's bounding circle are tried against it.
    towards, radii = things[:, :2] - origin[:2], np.hypot(things[:, 3], things[:, 4]) + 0.3
    ahead = (flat @ pose[:3, :3].T)[:, :2] @ towards.T
    aside = (towards**2).sum(axis=1) - ahead**2
    column, which = np.nonzero((aside < radii**2) & (ahead > -radii) & (ahead < RANGE_M + radii))
    np.minimum.at(ranges, column, to_things(things[which], origin, aims[column], rng))

    kept = (ranges < RANGE_M) & (rng.random(ranges.shape) > LOST_SHARE)
    return rays[kept] * rng.normal(ranges[kept], RANGE_NOISE_M)[:, None]


def to_ground(origin, aims):
    # Sines are several times quicker in single precision.
    origin, aims = origin.astype(np.float32), aims.astype(np.float32)
    falls = np.maximum(-aims[..., 2], 1e-3)
    ranges = np.minimum(HEIGHT_M / falls, 2 * RANGE_M)
    # Damped, since a grazing ray overshoots.
    for _ in range(6):
        x, y = origin[0] + ranges * aims[..., 0], origin[1] + ranges * aims[..., 1]
        above_m = origin[2] + ranges * aims[..., 2] - ground(x, y)
        ranges = np.clip(ranges + above_m / (falls + 0.02), 1, 2 * RANGE_M)
    return np.where(abs(above_m) < 0.05, ranges, np.inf)


def to_things(things, origin, aims, rng):
    """In each thing's own frame, where it is the unit cube or the unit ball."""
    turns = Rotation.from_rotvec(np.outer(things[:, 6], (0, 0, 1))).as_matrix()
    turns = turns / things[:, None, 3:6]
    start, aims = (origin - things[:, None, :3]) @ turns, aims @ turns
    with np.errstate(divide="ignore", invalid="ignore"):
        faces = (-np.sign(aims) - start) / aims
        enters, leaves = faces.max(axis=2), (faces + 2 / abs(aims)).min(axis=2)
        leafy = things[:, 7] > 0
        start, aims = start[leafy], aims[leafy]
        squares = (aims**2).sum(axis=2)
        middle = -(start * aims).sum(axis=2) / squares
        half = np.sqrt(middle**2 - ((start**2).sum(axis=2) - 1) / squares)
        enters[leafy] = middle - half + rng.exponential(FOLIAGE_DEPTH_M, half.shape)
        leaves[leafy] = middle + half
    return np.where((enters > 0) & (enters < leaves), enters, np.inf)


def matrix(position, angles):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("xyz", angles).as_matrix(), position
    return pose


def drive(
    seed: int, number: int, scans: int, sensor: Sensor, step_m: float = 1.0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each scan, with the pose that is reported for it. Odd drives come the other way."""
    length_m, rng = scans * step_m, np.random.default_rng([seed, 1, number])
    # Half of the parked cars are there on every drive.
    still = street(seed, length_m) + parked(np.random.default_rng([seed, 2]), length_m)
    still += parked(rng, length_m)
    way = -1 if number % 2 else 1
    lane_m = -way * rng.uniform(1.3, 2.3)
    oncoming = [(at, rng.uniform(0.7, 1.3)) for at in spots(rng, length_m, 25, 90)]
    speeds = 1 + 0.25 * np.sin(np.arange(scans) / 15 + rng.uniform(0, 6))
    route_m = (np.cumsum(speeds) / speeds.sum() * length_m - rng.uniform(0, step_m))[::way]
    offset_m, offset = rng.normal(0, OFFSET_M, 3), rng.normal(0, np.radians(OFFSET_DEG), 3)
    for index, along_m in enumerate(route_m):
        traffic = [
            part
            for shape, (at, speed) in enumerate(oncoming)
            for part in car(at - way * speed * index, way * 1.8, np.random.default_rng(shape))
        ]
        y = centre_line(along_m) + lane_m + 0.2 * np.sin(along_m / 11 + number)
        position = np.array([along_m, y, ground(along_m, y) + HEIGHT_M])
        angles = rng.normal((0, 0, heading(along_m) + (way < 0) * np.pi), np.radians(0.25))
        points = cast(np.array(still + traffic), matrix(position, angles), sensor, rng)
        position = rng.normal(position + offset_m, JITTER_M)
        yield points, matrix(position, rng.normal(angles + offset, np.radians(JITTER_DEG)))


def write_drive(folder: Path, scans: Iterator[tuple[np.ndarray, np.ndarray]]) -> Path:
    """As KITTI has them: 000000.bin and so on, and poses.txt."""
    folder.mkdir(parents=True)
    poses = []
    for index, (points, pose) in enumerate(scans):
        np.pad(points, ((0, 0), (0, 1))).astype("<f4").tofile(folder / f"{index:06}.bin")
        poses.append(pose[:3].ravel())
    np.savetxt(folder / "poses.txt", poses, fmt="%.9e")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--drives", type=int, default=3)
    parser.add_argument("--scans", type=int, default=60, help="in each drive, a metre apart")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--beams", type=int, default=Sensor.beams)
    parser.add_argument("--columns", type=int, default=Sensor.columns, help="in one turn")
    options = parser.parse_args()
    if min(options.drives, options.scans, options.beams, options.columns, options.seed + 1) < 1:
        parser.error("counts start at 1, and seeds at 0")
    sensor = Sensor(options.beams, options.columns)
    for number in range(options.drives):
        folder = options.folder / f"drive-{number}"
        if folder.exists():
            parser.error(f"{folder} exists")
        print(write_drive(folder, drive(options.seed, number, options.scans, sensor)))


if __name__ == "__main__":
    main()
