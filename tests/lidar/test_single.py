"""`moorage lidar pack` and `unpack`."""

import importlib.util

import numpy as np
import pytest

from moorage.lidar.files.scans import read_scan, write_scan
from tests.lidar.scenes import BOUND, errors, lidar, pass_by, refusal, report, yard
from tests.support import public_data

UTM = np.array([456_789.0, 5_432_109.0, 120.0])


@pytest.fixture(autouse=True)
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(pass_by(tmp_path / "pair", 2))
    first, second = (np.vstack([p.reshape(3, 4), (0, 0, 0, 1)]) for p in np.loadtxt("poses.txt"))
    np.savetxt("pose.txt", np.linalg.inv(first) @ second)
    return tmp_path / "pair"


def pack_against_first():
    flags = "--reference=000000.bin", "--pose=pose.txt", BOUND
    done = report("pack", "000001.bin", "-o", "packed", *flags)
    assert done["used_reference"]
    return done


@pytest.mark.parametrize("suffix", [".bin", ".las", ".laz", ".ply", ".npy"])
@pytest.mark.parametrize(("flag", "metres"), [("--max-error", 0.001), ("--rmse", 0.15)])
def test_bound_holds_in_the_file_that_is_written(pair, suffix, flag, metres):
    points = yard()[::4] + (150 if suffix == ".bin" else UTM)
    np.save("far.npy", points)

    report("pack", "far.npy", "-o", "packed", flag, metres)
    report("unpack", "packed", "-o", f"back{suffix}")

    assert errors(points, read_scan(pair / f"back{suffix}"))[flag == "--rmse"] <= metres


def test_float32_that_would_break_the_bound_is_refused(pair):
    np.save("far.npy", yard() + UTM)
    report("pack", "far.npy", "-o", "packed", BOUND)

    assert "float32" in refusal("unpack", "packed", "-o", "back.bin")
    assert not list(pair.glob("back*")) + list(pair.glob(".*"))


def test_reference_makes_it_smaller_and_the_report_is_true(pair):
    alone = report("pack", "000001.bin", "-o", "alone", BOUND)
    done = pack_against_first()
    report("unpack", "packed", "-o", "back.npy", "--reference=000000.bin")

    assert done["size_bytes"] == (pair / "packed").stat().st_size < alone["size_bytes"]
    measured = errors(read_scan(pair / "000001.bin"), np.load("back.npy"))
    assert (done["max_error_m"], done["rmse_m"]) == pytest.approx(measured)


def test_wrong_or_missing_reference_is_named_and_nothing_is_written(pair):
    pack_against_first()

    assert "--reference" in refusal("unpack", "packed", "-o", "back.npy")
    assert "reference" in refusal("unpack", "packed", "-o", "back.npy", "--reference=000001.bin")
    assert not (pair / "back.npy").exists()


@pytest.mark.parametrize("suffix", [".ply", ".npy"])
def test_reference_that_was_converted_without_loss_still_works(pair, suffix):
    pack_against_first()
    write_scan(pair / f"converted{suffix}", read_scan(pair / "000000.bin")[::-1], 0)

    report("unpack", "packed", "-o", "a.npy", "--reference=000000.bin")
    report("unpack", "packed", "-o", "b.npy", f"--reference=converted{suffix}")

    assert np.array_equal(np.load("a.npy"), np.load("b.npy"))


def test_reference_of_another_place_is_not_needed():
    np.save("elsewhere.npy", yard(1) + 50)

    done = lidar("pack", "000001.bin", "-o", "packed", "--reference=elsewhere.npy", BOUND)

    assert "does not need it" in done.out
    assert report("unpack", "packed", "-o", "back.npy")["decoded_points"]


def test_damaged_file_is_an_error(pair):
    report("pack", "000001.bin", "-o", "packed", BOUND)
    (pair / "packed").write_bytes((pair / "packed").read_bytes()[:-9])

    assert "damaged" in refusal("unpack", "packed", "-o", "back.npy", status=1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("000001.bin -o out", "give one of --max-error and --rmse"),
        ("000001.bin -o out --rmse=1 --max-error=1", "give one of"),
        ("000001.bin -o out --rmse=nan", "--rmse=nan: give metres"),
        ("000001.bin -o out --max-error=-1", "--max-error=-1: give metres"),
        ("000001.bin -o out --rmse=1 --pose=pose.txt", "add --reference"),
        ("000001.bin -o out --rmse=1 --reference=000000.bin --pose=poses.txt", "it has 2 poses"),
        ("000001.bin -o ./000001.bin --rmse=1", "also an input"),
        ("000001.bin -o 000000.bin --rmse=1 --reference=000000.bin", "also an input"),
        ("000001.bin -o no/out --rmse=1", "no/out: No such file"),
        ("absent.bin -o out --rmse=1", "absent.bin: No such file"),
        ("nan.npy -o out --rmse=1", "1 of its 2 points are not finite"),
        ("000001.bin -o out --rmse=1 --reference=nan.npy", "nan.npy: 1 of its 2"),
    ],
)
def test_bad_input_is_named(pair, words, said):
    np.save("nan.npy", [[0, 0, 0], [1, np.inf, 0]])
    before = {path: path.read_bytes() for path in pair.iterdir()}

    assert said in refusal("pack", *words.split())
    assert {path: path.read_bytes() for path in pair.iterdir()} == before


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    assert "moorage[lidar]" in refusal("pack", "000001.bin", "-o", "out", BOUND, status=1)


@pytest.mark.thorough
def test_real_revisit_keeps_its_bound_through_laz(pair):
    folder = public_data("lidar/kitti08")
    scan, reference = folder / "001500.bin", f"--reference={folder / '000720.bin'}"
    pose = f"--pose={folder / '001500_to_000720.pose.txt'}"

    assert report("pack", scan, "-o", "packed", reference, pose, BOUND)["used_reference"]
    report("unpack", "packed", "-o", "back.laz", reference)

    assert errors(read_scan(scan), read_scan(pair / "back.laz"))[0] <= 0.15
