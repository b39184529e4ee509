"""Small generated drives, and `moorage lidar` run inside the test's own process."""

import contextlib
import functools
import io
import json
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from scipy.spatial import KDTree

from moorage.cli.main import main
from moorage.lidar.files.scans import read_scan
from tests.support import ROOT

generate = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "lidar" / "generate.py")))
BOUND = "--max-error=0.15"


def lidar(*words):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["moorage", "lidar", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            return SimpleNamespace(status=end.code, out=out.getvalue(), err=err.getvalue())


def report(*words, status=0):
    done = lidar(*words, "--json")
    assert done.status == status, done.err
    return json.loads(done.out)


def refusal(*words, status=2):
    done = lidar(*words)
    assert done.status == status, done.out + done.err
    return done.err


@functools.cache
def yard(seed=0):
    """A floor and crates. Every scan sees the same points of them, so references help a lot."""
    rng = np.random.default_rng(seed)
    clouds = [rng.uniform((-3, -3, -1), (3, 3, -1), (400, 3))]
    for _ in range(8):
        faces = rng.uniform(-1, 1, (70, 3))
        faces /= np.abs(faces).max(axis=1, keepdims=True)
        clouds.append(faces * rng.uniform(0.2, 0.7, 3) + rng.uniform((-3, -3, -0.5), (3, 3, 1.5)))
    return 5 * np.concatenate(clouds)


def pass_by(folder, count, seed=0, step_m=1.0, scene=0):
    """A drive that sees the same yard from each of its poses."""
    rng, scans = np.random.default_rng([seed, 7]), []
    for index in range(count):
        pose = generate.matrix((step_m * index, rng.normal(0, 0.2), 0), (0, 0, rng.normal(0, 0.3)))
        seen = (yard(scene) - pose[:3, 3]) @ pose[:3, :3]
        scans.append((rng.normal(seen, 0.005), pose))
    return generate.write_drive(folder, scans)


def errors(a, b):
    """The greatest distance, and DejaView's RMSE, without the product's code for them."""
    ways = KDTree(a).query(b)[0], KDTree(b).query(a)[0]
    return max(way.max() for way in ways), sum(np.sqrt(np.mean(way**2)) for way in ways) / 2


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds(archive, folder, out, name=None):
    """Every scan of the drive comes back within the bound, with its pose."""
    scans = sorted(folder.glob("*.bin"))
    assert report("get", archive, name or folder.name, "-o", out)["scans"] == len(scans)
    for scan in scans:
        assert errors(read_scan(scan), read_scan(out / scan.name))[0] <= 0.15
    assert np.array_equal(np.loadtxt(out / "poses.txt"), np.loadtxt(folder / "poses.txt"))
