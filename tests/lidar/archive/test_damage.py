import json
import shutil

import numpy as np
import pytest
import xxhash

from moorage.lidar.archive.drives import Drive
from moorage.lidar.archive.salvage import Salvager
from moorage.lidar.archive.segments import SLOT_BYTES, Kind, read_record
from tests.lidar.scenes import BOUND, assert_holds, lidar, pass_by, refusal, report


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Scan 1 of a is the key, which all the others refer to."""
    folder = tmp_path_factory.mktemp("built")
    for seed, name in enumerate("ab"):
        report("add", folder / "archive", pass_by(folder / name, 3, seed), BOUND)
    return folder


@pytest.fixture
def archive(built, tmp_path):
    return shutil.copytree(built / "archive", tmp_path / "archive")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def segment(archive, drive):
    (path,) = archive.glob(f"{drive}.drive/*.scans")
    return path


def record_of(archive, drive, number):
    return Drive(archive, drive).contents().scans[number][0].address


def hurt(archive):
    drives = report("verify", archive, status=1)["drives"]
    return {f"{d['name']}{int(scan)}" for d in drives for f in d["faults"] for scan in f["scans"]}


DAMAGE = {
    "difference": (lambda a: flip(segment(a, "b"), record_of(a, "b", 1).start + 200), "b1"),
    "pose": (lambda a: flip(segment(a, "b"), record_of(a, "b", 0).start + 30), "b0"),
    "key": (lambda a: flip(segment(a, "a"), record_of(a, "a", 1).start), "a0 a1 a2 b0 b1 b2"),
    "cut": (lambda a: segment(a, "b").write_bytes(segment(a, "b").read_bytes()[:-1]), "b2"),
    "emptied": (lambda a: segment(a, "b").write_bytes(b""), "b0 b1 b2"),
    "lost": (lambda a: segment(a, "a").unlink(), "a0 a1 a2 b0 b1 b2"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_spares_the_rest_and_is_mended_by_add(built, archive, tmp_path, kind):
    do, expected = DAMAGE[kind]
    do(archive)

    assert hurt(archive) == set(expected.split())
    for drive, number in ("a0", "a1", "b0", "b1", "b2"):
        out = tmp_path / f"{drive}{number}.npy"
        done = lidar("get", archive, drive, number, "-o", out)
        assert (done.status, out.exists()) == ((1, False) if out.stem in expected else (0, True))
        assert not done.status or f"scan 00000{number} of {drive}: " in done.err
    added = sum(report("add", archive, built / name, BOUND)["added_scans"] for name in "ab")
    assert added == len(expected.split())
    report("verify", archive)
    assert_holds(archive, built / "b", tmp_path / "back")


@pytest.mark.parametrize("fill", [b"\0", b"\xff"], ids=["zeros", "noise"])
def test_scans_outlive_their_slots_which_add_restores(built, archive, tmp_path, fill):
    with open(segment(archive, "a"), "r+b") as file:
        file.write(fill * 3 * SLOT_BYTES)

    assert hurt(archive) == {"a0", "a1", "a2"}
    assert report("get", archive, "a", 2, "-o", tmp_path / "one.npy")["scan"] == "000002"
    assert_holds(archive, built / "a", tmp_path / "back")
    assert report("add", archive, built / "a", BOUND)["added_scans"] == 3
    report("verify", archive)


@pytest.mark.parametrize("kind", ["key", "lost"])
def test_mended_key_scan_brings_back_other_drives_without_their_originals(
    built, archive, tmp_path, kind
):
    DAMAGE[kind][0](archive)

    report("add", archive, built / "a", BOUND)

    report("verify", archive)
    assert_holds(archive, built / "b", tmp_path / "back")


def test_key_scan_is_mended_as_a_key_scan_though_another_is_within_reach(tmp_path):
    archive, folder = tmp_path / "archive", pass_by(tmp_path / "a", 6, step_m=4)
    assert report("add", archive, folder, BOUND)["key_scans"] == 2
    flip(segment(archive, "a"), record_of(archive, "a", 1).start + 200)

    report("add", archive, folder, BOUND)

    first, again = Drive(archive, "a").contents().scans[1]
    assert first.kind == again.kind == Kind.KEY


def test_false_twin_gives_an_error_and_no_points(built, archive, tmp_path, monkeypatch):
    DAMAGE["key"][0](archive)
    report("add", archive, built / "a", BOUND, "--name=c", "--part=0/3")
    other = read_record(archive, record_of(archive, "c", 0))
    monkeypatch.setattr(Salvager, "_read_or_twin", lambda *_: other)

    assert "another reference" in refusal(
        "get", archive, "b", 0, "-o", tmp_path / "0.npy", status=1
    )


def test_no_changed_byte_goes_unnoticed(archive):
    for path in archive.glob("b.drive/*"):
        size = path.stat().st_size
        for at in [*range(0, size, size // 12), size - 1]:
            flip(path, at)
            assert report("verify", archive, "b", status=1)["drives"][0]["status"] == "damaged"
            flip(path, at)


def test_whole_drive_comes_back_less_what_is_hurt(built, archive, tmp_path):
    DAMAGE["difference"][0](archive)

    done = report("get", archive, "b", "-o", tmp_path / "back", "--format=laz", status=1)

    assert list(done["faults"]) == ["000001"]
    assert sorted(path.stem for path in tmp_path.glob("back/*.laz")) == ["000000", "000002"]
    poses = np.loadtxt(tmp_path / "back/poses.txt")
    assert np.array_equal(poses, np.loadtxt(built / "b/poses.txt")[::2])


def test_scans_outlive_their_manifest_which_only_the_same_drive_restores(built, archive, tmp_path):
    (archive / "a.drive" / "manifest").unlink()

    assert "a.drive/manifest" in lidar("list", archive).out
    assert_holds(archive, built / "a", tmp_path / "back")
    assert "differs" in refusal("add", archive, built / "b", "--name=a", BOUND)
    assert "without --part" in refusal("add", archive, built / "a", BOUND, "--part=0/2", status=1)
    assert report("add", archive, built / "a", BOUND)["added_scans"] == 0
    report("verify", archive)


def test_new_drive_does_not_refer_to_a_damaged_key(built, archive, tmp_path):
    DAMAGE["key"][0](archive)

    report("add", archive, built / "b", "--name=c", BOUND)

    assert_holds(archive, built / "b", tmp_path / "back", "c")


def test_newer_drive_is_refused_and_others_are_not(built, archive, tmp_path):
    text = json.dumps({"format": "moorage-lidar-drive", "version": 2}).encode()
    line = xxhash.xxh3_64_hexdigest(text).encode() + b" " + text
    (archive / "b.drive" / "manifest").write_bytes(line)

    assert "upgrade" in refusal("get", archive, "b", 0, "-o", tmp_path / "one.npy", status=1)
    assert "upgrade" in refusal("add", archive, built / "b", BOUND, status=1)
    assert [d["status"] for d in report("verify", archive, status=1)["drives"]] == [
        "whole",
        "newer",
    ]
    report("add", archive, built / "b", "--name=c", BOUND)
