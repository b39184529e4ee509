import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.lidar import codec
from moorage.lidar.archive import adding, segments, spacing
from moorage.lidar.files.scans import read_scan
from tests.lidar.scenes import (
    BOUND,
    assert_holds,
    errors,
    files_of,
    generate,
    pass_by,
    refusal,
    report,
    yard,
)


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


def origins(archive, drive, scan):
    return report("get", archive, drive, scan, "-o", archive.parent / "one.npy")["references"]


def test_second_drive_refers_to_the_nearest_key_scan_of_the_first(archive, tmp_path):
    first = report("add", archive, pass_by(tmp_path / "a", 3, step_m=30), BOUND)
    second = report("add", archive, pass_by(tmp_path / "b", 3, seed=1, step_m=29), BOUND)

    assert (first["key_scans"], second["key_scans"]) == (3, 0)
    assert second["size_bytes"] < first["size_bytes"]
    assert origins(archive, "b", 2) == [{"drive": "a", "scan": "000002"}]
    assert_holds(archive, tmp_path / "b", tmp_path / "back")


def test_drive_in_a_frame_of_its_own_gets_its_own_keys(archive, tmp_path):
    report("add", archive, pass_by(tmp_path / "a", 3), BOUND)
    scans = [(yard(1) + 40, np.eye(4))] * 3

    report("add", archive, generate.write_drive(tmp_path / "b", scans), BOUND)

    assert origins(archive, "b", 2) == [{"drive": "b", "scan": "000001"}]


@pytest.mark.parametrize("origin", [(4e5, 5e6, 0), (0, 0, 0)], ids=["utm", "local"])
def test_scans_in_map_coordinates_are_placed_by_their_points(archive, tmp_path, origin):
    for name, offsets_m in (("a", (0, 100)), ("b", (100,))):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "poses.npy", [np.eye(4)] * len(offsets_m))
        for index, offset_m in enumerate(offsets_m):
            np.save(tmp_path / name / f"{index}.npy", yard() + origin + (offset_m, 0, 0))
        report("add", archive, tmp_path / name, BOUND)

    assert origins(archive, "b", 0) == [{"drive": "a", "scan": "1"}]
    assert errors(np.load(tmp_path / "b/0.npy"), np.load(tmp_path / "one.npy"))[0] <= 0.15


def test_coarse_drive_does_not_stand_in_for_a_fine_ones_key_scans(archive, tmp_path):
    report("add", archive, pass_by(tmp_path / "a", 3), "--max-error=0.6")

    report("add", archive, pass_by(tmp_path / "b", 3, seed=1), "--max-error=0.002")

    assert origins(archive, "b", 2) == [{"drive": "b", "scan": "000001"}]


def test_add_looks_closely_only_at_slots_that_are_near(archive, tmp_path, monkeypatch):
    report("add", archive, pass_by(tmp_path / "a", 6, step_m=200), BOUND)
    drives, parse = [], segments.Segment.parse
    monkeypatch.setattr(
        segments.Segment, "parse", lambda *args: drives.append(args[0].drive) or parse(*args)
    )

    assert report("add", archive, pass_by(tmp_path / "b", 1, seed=1), BOUND)["key_scans"] == 0
    assert drives.count("a") == 1


def glimpses(folder, count, seed, share=0.7):
    """Each scan sees a share of the yard, so a map knows more than any one of them."""
    rng, scans = np.random.default_rng(seed), []
    for along_m in np.linspace(0, 45, count):
        seen = yard()[rng.random(len(yard())) < share] - (along_m, 0, 0)
        scans.append((seen, generate.matrix((along_m, 0, 0), (0, 0, 0))))
    return generate.write_drive(folder, scans)


def test_map_that_pays_is_stored_once_and_only_key_scans_are_needed(archive, tmp_path, monkeypatch):
    first = report("add", archive, glimpses(tmp_path / "a", 24, 0), BOUND)
    second = report("add", archive, glimpses(tmp_path / "b", 9, 1), BOUND)
    monkeypatch.setattr(adding.Stretch, "_new_map_part", lambda *_: None)
    without = report("add", tmp_path / "plain", tmp_path / "a", BOUND)

    assert (first["map_parts"], second["map_parts"]) == (1, 0)
    assert first["size_bytes"] < without["size_bytes"]
    assert_holds(archive, tmp_path / "b", tmp_path / "back")
    reads, read, decoded, decode = [], segments._read, [], codec.decode
    monkeypatch.setattr(segments, "_read", lambda *args: reads.append(args[1]) or read(*args))
    monkeypatch.setattr(codec, "decode", lambda *args: decoded.append(args[0]) or decode(*args))
    assert {"drive": "a", "scan": None} in origins(archive, "b", 4)
    # Its slot, itself, the map part, and key scans.
    assert reads[0].size_bytes == segments.SLOT_BYTES and len(reads) <= 3 + 7
    assert 2 < len(decoded) <= 1 + 7
    assert not any(codec.describe(data).references for data in decoded[:-1])


def test_map_that_does_not_pay_is_not_stored(archive, tmp_path):
    done = report("add", archive, glimpses(tmp_path / "a", 15, 0, share=1), BOUND)

    assert done["map_parts"] == 0 and 2 <= done["key_scans"] <= 15 - segments.SCANS_A_MAP_SLOT


def test_same_drive_again_changes_nothing_even_in_another_format(archive, tmp_path):
    report("add", archive, folder := pass_by(tmp_path / "a", 3), BOUND)
    before = files_of(archive)
    np.save(folder / "000001.npy", read_scan(folder / "000001.bin"))
    (folder / "000001.bin").unlink()

    done = report("add", archive, folder, BOUND)

    assert (done["added_scans"], done["present_scans"]) == (0, 3)
    assert files_of(archive) == before


def test_other_data_under_the_same_name_is_refused(archive, tmp_path):
    report("add", archive, folder := pass_by(tmp_path / "a", 3), BOUND)
    before = files_of(archive)

    def refused(other, bound=BOUND):
        return refusal("add", archive, other, "--name=a", bound)

    assert "with --max-error=0.15" in refused(folder, "--rmse=0.15")
    assert "with other scans" in refused(pass_by(tmp_path / "longer", 4))
    assert "with other poses" in refused(pass_by(tmp_path / "other", 3, seed=1))
    shutil.copy(folder / "000001.bin", folder / "000002.bin")
    assert "scan 000002 differs" in refused(folder)
    assert files_of(archive) == before


def test_bad_input_is_found_before_anything_is_written(archive, tmp_path):
    folder = pass_by(tmp_path / "a", 3)

    assert "no LiDAR archive" in refusal("add", folder, folder, BOUND)
    assert "cannot name a drive" in refusal("add", archive, folder, BOUND, "--name=../up")
    assert "--part=2/2" in refusal("add", archive, folder, BOUND, "--part=2/2")
    assert "not both" in refusal("add", archive, folder, BOUND, "--calib=x", "--no-calib")
    assert "it has no scans" in refusal("add", archive, tmp_path, BOUND)
    np.full(8, np.nan, "<f4").tofile(folder / "000002.bin")
    assert "000002.bin: 2 of its 2 points are not finite" in refusal("add", archive, folder, BOUND)
    (folder / "000002.bin").unlink()
    assert "has 3 poses" in refusal("add", archive, folder, BOUND)
    (folder / "poses.txt").unlink()
    assert "--poses" in refusal("add", archive, folder, BOUND)
    assert not archive.exists()


def test_parts_make_a_whole_in_a_file_each(archive, tmp_path):
    folder = pass_by(tmp_path / "a", 5)

    report("add", archive, folder, BOUND, "--part=1/2")
    (half,) = report("verify", archive, status=1)["drives"]
    assert "missing" in refusal("get", archive, "a", 0, "-o", tmp_path / "one.bin", status=1)
    assert report("add", archive, folder, BOUND, "--part=0/9")["scans"] == 0
    report("add", archive, folder, BOUND, "--part=0/2")

    assert (half["status"], half["faults"][0]["scans"]) == ("incomplete", ["000000", "000001"])
    assert len(files_of(archive)) == 3
    (drive,) = report("list", archive)["drives"]
    assert drive["size_bytes"] == sum(map(len, files_of(archive).values()))
    assert_holds(archive, folder, tmp_path / "back")


def test_long_drive_goes_on_in_further_segments(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(adding, "_MOST_SEGMENT_SCANS", 2)

    report("add", archive, folder := pass_by(tmp_path / "a", 5), BOUND)

    assert len(list(archive.glob("*/*.scans"))) == 3
    assert_holds(archive, folder, tmp_path / "back")


def test_get_names_what_there_is_and_spares_other_files(archive, tmp_path):
    report("add", archive, folder := pass_by(tmp_path / "a", 2), BOUND)
    out = tmp_path / "one.ply"

    assert report("get", archive, "a", "000001.bin", "-o", out)["scan"] == "000001"
    assert "no drive b; it has a" in refusal("get", archive, "b", 0, "-o", out)
    assert "it has 2 scans: 000000, 000001" in refusal("get", archive, "a", 2, "-o", out)
    assert "inside" in refusal("get", archive, "a", 0, "-o", archive / "one.ply")
    assert "not empty" in refusal("get", archive, "a", "-o", folder)
    assert "name the scan" in refusal("get", archive, "a", "-o", out)
    assert "No such file" in refusal("list", tmp_path / "absent")


@settings(max_examples=40)
@given(st.lists(st.floats(-12, 12), min_size=1, max_size=80), st.lists(st.floats(-50, 50)))
def test_every_scan_is_in_one_stretch_and_within_reach_of_a_key(steps_m, old_m):
    places, old = np.outer(np.cumsum(steps_m), (1, 0, 0)), np.outer(old_m, (1, 0, 0))

    keys = np.vstack([old, places[spacing.new_keys(places, old)]])

    assert [n for span in spacing.stretches(places) for n in span] == list(range(len(places)))
    assert np.abs(places[:, :1] - keys[:, 0]).min(axis=1).max() <= spacing.KEY_REACH_M + 1e-9
