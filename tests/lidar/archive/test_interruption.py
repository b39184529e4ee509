import json
import os
import subprocess
import sys

import pytest

from moorage.lidar.archive import manifest
from tests.lidar.scenes import BOUND, assert_holds, pass_by, refusal, report
from tests.support import ROOT, require


def adders(scenario, folder, *before):
    argv = [*before, sys.executable, "-m", "tests.lidar.archive.adders", scenario, folder]
    return json.loads(subprocess.check_output(argv, cwd=ROOT))


def assert_nothing_lost_or_redone(outcome, scans):
    assert outcome["status"]["a"] == "whole"
    assert outcome["status"].get("b") in (None, "incomplete", "whole")
    assert outcome["resumed"]["added_scans"] == scans - outcome["stored"]
    assert outcome["is_whole"] and outcome["is_unchanged"]


def test_add_that_is_killed_at_any_step_loses_nothing_and_resumes(tmp_path):
    pass_by(tmp_path / "a", 1)
    pass_by(tmp_path / "b", 3, seed=1, step_m=10)

    done = adders("killed", tmp_path)

    assert done["last"] == 0
    assert {outcome["stored"] for outcome in done["outcomes"]} == {0, 1, 2, 3}
    for outcome in done["outcomes"]:
        assert_nothing_lost_or_redone(outcome, 3)


@pytest.mark.thorough
def test_add_that_fills_the_disk_says_so_loses_nothing_and_resumes(tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    require(subprocess.run([*unshare, "true"]).returncode == 0, "a mount namespace")
    pass_by(tmp_path / "a", 1)
    pass_by(tmp_path / "b", 6, step_m=20, scene=1)

    outcomes = adders("full", tmp_path, *unshare)

    assert outcomes[0]["stored"] == 0 < outcomes[-1]["stored"]
    for outcome in outcomes:
        assert outcome["exit"] == 1 and "No space left on device; what was" in outcome["said"]
        assert_nothing_lost_or_redone(outcome, 6)


def test_adders_at_once_all_finish_and_one_gets_a_contested_name(tmp_path):
    for seed, name in enumerate("abc"):
        pass_by(tmp_path / name, 6 if name == "a" else 2, seed)

    *parts, b, c = adders("raced", tmp_path)

    assert parts == [0] * 4 and sorted([b, c]) == [0, 2]
    assert_holds(tmp_path / "archive", tmp_path / "a", tmp_path / "a-back")
    assert_holds(tmp_path / "archive", tmp_path / "bc"[c == 0], tmp_path / "back", "one")


def test_name_that_is_taken_at_the_last_moment_is_refused(tmp_path, monkeypatch):
    archive, create = tmp_path / "archive", manifest.create

    def come_second(folder, wanted):
        monkeypatch.undo()
        report("add", archive, pass_by(tmp_path / "rival", 1, seed=1), "--name=a", BOUND)
        create(folder, wanted)

    monkeypatch.setattr(manifest, "create", come_second)

    assert "other poses" in refusal("add", archive, pass_by(tmp_path / "a", 1), BOUND)
    assert os.listdir(archive) == ["a.drive"]
    assert_holds(archive, tmp_path / "rival", tmp_path / "back", "a")
