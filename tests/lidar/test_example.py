"""examples/lidar: its generated drives, and its job array on a real Slurm."""

import sys

import numpy as np
import pytest

from moorage.lidar.archive.drives import Drive
from tests.cluster import Job
from tests.lidar.scenes import assert_holds, errors, files_of, generate, pass_by, report
from tests.support import ROOT


def test_generated_drives_are_seeded_and_show_one_street_from_their_poses():
    def seen(seed, number):
        scans = list(generate.drive(seed, number, 2, generate.Sensor(32, 300)))
        points = np.concatenate([cloud @ pose[:3, :3].T + pose[:3, 3] for cloud, pose in scans])
        return points[points[:, 2] > 1]

    first = seen(0, 0)

    assert np.array_equal(first, seen(0, 0))
    assert 0.1 < errors(first, seen(0, 1))[1] < errors(first, seen(1, 0))[1] / 1.5


@pytest.mark.one_release
def test_preempted_array_resumes_without_redoing_a_scan(start_cluster, tmp_path):
    cluster = start_cluster(2)
    folder, archive = pass_by(cluster.work / "a", 8), cluster.work / "archive"
    (stand_in := tmp_path / "moorage").write_text(
        f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/lidar/stalling.py "$@"\n'
    )
    stand_in.chmod(0o755)
    argv = ["sbatch", "--parsable", "--exclusive", ROOT / "examples/lidar/add.sh", archive, folder]
    array = cluster.out(*argv, env={"PATH": f"{tmp_path}:{cluster.env['PATH']}"})
    elements = [Job(cluster, f"{array}_{index}", cluster.work) for index in range(2)]
    for element in elements:
        element.wait_log("stalled", timeout_s=240).wait_askable()
    before = files_of(archive)

    cluster.urgent("--nodes=2", "--exclusive").wait("COMPLETED")

    for element in elements:
        element.wait("COMPLETED", timeout_s=240)
        assert element.restarts == 1
        assert "lost no work" in element.log
        assert "a: added 2 scans" in element.log and "found 2 there already" in element.log
    assert before.items() <= files_of(archive).items()
    assert [len(copies) for copies in Drive(archive, "a").contents().scans.values()] == [1] * 8
    report("verify", archive)
    assert_holds(archive, folder, tmp_path / "back")
