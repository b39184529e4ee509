"""One real revisit: our size and time beside Draco's and LAZ's, at the same error."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import lidar_pair_peers as peers
import numpy as np
from scipy.spatial import KDTree

from moorage.lidar import bounds, codec

SCAN, REFERENCE, POSE = "001500.bin", "000720.bin", "001500_to_000720.pose.txt"
METRES, POINT_BYTES, ROUNDS = 0.15, 12, 15
PEERS = {
    "draco": (peers.draco_encode, peers.draco_decode),
    "laz": (peers.laz_encode, peers.laz_decode),
}


def read(path):
    return np.fromfile(path, "<f4").reshape(-1, 4)[:, :3].copy()


def errors(scan, decoded):
    """By SciPy's k-d tree, with none of the codec's code."""
    ways = scan.query(decoded)[0], KDTree(decoded).query(scan.data)[0]
    return {
        "max": float(max(way.max() for way in ways)),
        "rmse": float(np.mean([np.sqrt(np.mean(way**2)) for way in ways])),
    }


def coarsest_step(scan, tree, kind):
    """Both peers decode to the grid, so one search serves them. It is not monotonic: try many."""
    for step_m in METRES * np.geomspace(3.4 if kind == "rmse" else 1.2, 1.1, 160):
        cells, origin = peers.merged(scan, step_m)
        decoded = cells * step_m + origin
        # Half of the measure is enough to rule out most steps.
        if kind == "max" and tree.query(decoded)[0].max() > METRES:
            continue
        if errors(tree, decoded)[kind] <= METRES:
            return float(step_m)
    raise AssertionError("a step of 1.1 tolerances always holds")


def seconds(calls):
    """The median CPU time of each, taken in turn so that all meet the same load."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def at_tolerance(scan, reference, pose, kind):
    name, tree, found = f"{kind}_15cm", KDTree(scan), {}

    def note(suffix, data, decoded):
        error_m = errors(tree, decoded)[kind]
        if error_m > METRES:
            raise SystemExit(f"{name}{suffix}: the error is {error_m} m")
        found[f"ratio_{name}{suffix}"] = round(POINT_BYTES * len(scan) / len(data), 1)
        found[f"error_m_{name}{suffix}"] = round(error_m, 4)

    # As the command does, which keeps a little of the bound for rounding its output.
    encode = partial(codec.encode, scan, bounds.for_codec(codec.Tolerance(kind, METRES)))
    ours = {
        "": partial(encode, [codec.Reference(reference, pose)]),
        "_no_pose": partial(encode, [codec.Reference(reference)]),
        "_no_reference": encode,
    }
    for suffix, call in ours.items():
        data = call().data
        note(suffix, data, codec.decode(data, [reference]))
    step_m = coarsest_step(scan, tree, kind)
    for peer, (pack, unpack) in PEERS.items():
        data = pack(scan, step_m)
        note(f"_{peer}", data, unpack(data))

    data = ours[""]().data
    decoded = codec.decode(data, [reference])
    if kind == "rmse":
        found[f"farthest_m_{name}"] = round(errors(tree, decoded)["max"], 2)
    times = seconds(
        {
            "encode": ours[""],
            "encode_no_pose": ours["_no_pose"],
            "decode": partial(codec.decode, data, [reference]),
            "draco": partial(peers.draco_encode, scan, step_m),
            "draco_unmerged": partial(peers.draco_encode_unmerged, scan, step_m),
        }
    )
    found |= {f"{what}_ms_{name}": round(1000 * each, 1) for what, each in times.items()}
    found[f"encode_vs_draco_{name}"] = round(times["encode"] / times["draco"], 2)
    found[f"encode_no_pose_vs_draco_{name}"] = round(times["encode_no_pose"] / times["draco"], 2)
    return found


def commands(folder):
    """CPU seconds of a whole `pack`: the first on a machine compiles, and later ones do not."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("first_command_s", "later_command_s"):
            command = [Path(sys.executable).with_name("moorage"), "lidar", "pack", folder / SCAN]
            command += ["-o", Path(scratch) / name, f"--rmse={METRES}"]
            command += ["--reference", folder / REFERENCE, "--pose", folder / POSE]
            before = sum(os.times()[2:4])
            environment = os.environ | {"NUMBA_CACHE_DIR": scratch}
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            found[name] = round(sum(os.times()[2:4]) - before, 2)
    return found


def figures(folder):
    scan, reference, pose = read(folder / SCAN), read(folder / REFERENCE), np.loadtxt(folder / POSE)
    found = at_tolerance(scan, reference, pose, "rmse") | at_tolerance(scan, reference, pose, "max")
    worst = max(found["encode_vs_draco_rmse_15cm"], found["encode_vs_draco_max_15cm"])
    return found | {"encode_vs_draco": worst} | commands(folder)
