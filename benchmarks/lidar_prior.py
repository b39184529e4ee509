"""Trains the codec's first weights on generated streets: python benchmarks/lidar_prior.py OUT

The weights are part of the format. Other weights need another version of it.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from moorage.lidar.codec import Tolerance, features, model, octree, range_coder
from moorage.lidar.codec.sketch import Aligned, Sketcher

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "lidar"))
import generate

# Far from the seeds of the benchmarks and the tests.
FIRST_SEED = 1000


def street(seed):
    """Scans of two drives, with their true poses."""
    generate.OFFSET_M = generate.OFFSET_DEG = generate.JITTER_M = generate.JITTER_DEG = 0
    rng = np.random.default_rng(seed)
    generate.FOLIAGE_DEPTH_M = rng.uniform(0.15, 0.6)
    sensor = generate.Sensor(rng.choice([32, 64, 64, 64]), rng.choice([1200, 2000]))
    return [
        scan
        for number in range(2)
        for scan in generate.drive(seed, number, 3, sensor, rng.uniform(0.7, 3))
    ]


def lesson(scans, rng):
    """A scan at some heading and tolerance, with references that are a little off."""
    (points, pose), *others = (scans[at] for at in rng.permutation(len(scans)))
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", rng.normal(0, (0.015, 0.015, 3))).as_matrix()
    points, pose = points @ turn[:3, :3], pose @ turn
    kind = rng.choice(["max", "rmse"])
    metres = rng.choice([0.02, 0.05, 0.1, 0.15, 0.3], p=[0.03, 0.1, 0.27, 0.4, 0.2])
    references = []
    for parts in [others[:1], others[1:]] if rng.random() < 0.7 else [others[1:], others[:1]]:
        world = np.vstack([each @ at[:3, :3].T + at[:3, 3] for each, at in parts])
        # An archive's references are decoded scans, and a map is thinned.
        if len(parts) > 1 or rng.random() < 0.5:
            world = world[:: len(parts) // 2 + 1].copy()
            world = Sketcher(world, Tolerance(kind, metres)).sketch([]).points
        error = generate.matrix(rng.normal(0, 0.015, 3), rng.normal(0, 0.0007, 3))
        references.append(Aligned("", world, pose @ error))
    references = references[: rng.choice(3, p=[0.25, 0.45, 0.3])]
    sketch = Sketcher(points, Tolerance(kind, metres)).sketch(references)
    return kind == "rmse", sketch.sites, sketch.references


def train(lessons, passes, rng):
    shape = model.NETWORKS, features.ROWS, model.WIDTH
    weights = rng.normal(0, 0.05, shape)
    weights[:, :8] = rng.normal(0, 0.25, model.WIDTH)
    weights = (weights * (1 << model.WEIGHT_BITS)).astype(np.int32)
    limit = 127 << (model.WEIGHT_BITS - model.STORED_BITS)
    for rate in np.geomspace(32, 4, passes).round().astype(int):
        size_bytes = 0
        for at in rng.permutation(len(lessons)):
            thinned, sites, references = lessons[at]
            coder = octree.Coder(thinned, range(len(references)), range_coder.encoder_state())
            coder.weights, coder.rate = weights, int(rate)
            size_bytes += len(octree.encode(sites, references, [coder])[0][coder.uses])
            np.clip(weights, -limit, limit, out=weights)
        print(f"rate {rate}: {size_bytes} bytes", file=sys.stderr)
    return np.rint(weights / (1 << (model.WEIGHT_BITS - model.STORED_BITS))).astype(np.int8)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--streets", type=int, default=12)
    parser.add_argument("--passes", type=int, default=3)
    options = parser.parse_args()
    rng = np.random.default_rng(FIRST_SEED)
    streets = map(street, range(FIRST_SEED, FIRST_SEED + options.streets))
    lessons = [lesson(scans, rng) for scans in streets for _ in range(8)]
    options.out.write_bytes(train(lessons, options.passes, rng).tobytes())


if __name__ == "__main__":
    main()
