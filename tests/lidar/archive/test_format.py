"""format-1 was written by the first release. It must never be made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

from tests.lidar.scenes import BOUND, assert_holds, pass_by, report

SAMPLE = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(
    ("drive", "checksum"), [("first", "0f1dc601bf57fad2"), ("second", "54e167980483ec35")]
)
def test_sample_gives_the_points_that_it_always_has(tmp_path, drive, checksum):
    report("get", SAMPLE, drive, "-o", tmp_path, "--format=npy")

    points = np.concatenate([np.load(path) for path in sorted(tmp_path.glob("*.npy"))])
    assert xxhash.xxh3_64_hexdigest(points.tobytes()) == checksum


def test_sample_has_a_map_in_use_and_takes_a_further_drive(tmp_path):
    archive = shutil.copytree(SAMPLE, tmp_path / "archive")

    scan = report("get", archive, "second", 1, "-o", tmp_path / "one.npy")
    added = report("add", archive, pass_by(tmp_path / "third", 2), BOUND)

    assert (scan["references"], scan["pose"][0][3]) == ([{"drive": "first", "scan": None}], 13)
    assert added["key_scans"] == 0
    assert_holds(archive, tmp_path / "third", tmp_path / "back")
