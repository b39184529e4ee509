import contextlib
import io
import os
import struct

import laspy
import numpy as np
import pytest

from moorage.errors import BadInputError
from moorage.lidar.files.scans import FORMATS, read_scan, write_scan

POINTS = np.array([[1.5, -2.25, 3.0], [40.0, 5.5, -0.125]])
XYZ = "property float x\nproperty float y\nproperty float z\n"


def ply(form, elements, body):
    return f"ply\nformat {form} 1.0\ncomment x\n{elements}end_header\n".encode() + body


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def las(version, point_format, compress):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.125), np.array([8.0, -8.0, 0.0])
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = POINTS.T
    cloud.write(out := io.BytesIO(), do_compress=compress)
    return out.getvalue()


def with_endless_chunks(data):
    (table,) = struct.unpack_from("<q", data, *struct.unpack_from("<I", data, 96))
    return data[: table + 4] + b"\xff" * 4 + data[table + 8 :]


def sweep(width):
    angles = np.linspace(0, 6, 1000)
    columns = [9 * np.cos(angles), 9 * np.sin(angles), *[np.full(1000, -1.7)] * (width - 2)]
    return np.stack(columns, axis=1).astype("<f4")


TEXT = ply("ascii", f"element vertex 2\n{XYZ}", b"1.5 -2.25 3\n4e1 5.5 -.125\n")
FILES = {
    "kitti.BIN": np.c_[POINTS, (0.3, np.nan)].astype("<f4").tobytes(),
    "text.ply": TEXT,
    "windows.ply": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"),
    "mesh.ply": ply(
        "ascii",
        f"element vertex 2\nproperty uchar red\n{XYZ}element face 1\nproperty list uchar int i\n",
        b"9 1.5 -2.25 3\n9 40 5.5 -0.125\n3 0 1 0\n",
    ),
    "little.ply": ply(
        "binary_little_endian", f"element vertex 2\n{XYZ}", POINTS.astype("<f4").tobytes()
    ),
    "spaced.ply": ply(
        "binary_little_endian",
        f"element vertex 2\n{XYZ}property float scalar_Scan Angle\n"
        "element camera 1\nproperty int w\nelement face 0\nproperty list uchar int i\n",
        np.c_[POINTS, (1, 2)].astype("<f4").tobytes() + b"1234\n",
    ),
    "big.ply": ply(
        "binary_big_endian",
        "element face 1\nproperty list uchar short i\nelement vertex 2\n"
        "property double z\nproperty double y\nproperty double x\n",
        struct.pack(">B2h", 2, 0, 1) + POINTS[:, ::-1].astype(">f8").tobytes(),
    ),
    "old.las": las("1.2", 3, False),
    "new.laz": las("1.4", 6, True),
    "columns.npy": npy(np.asfortranarray(np.c_[POINTS, POINTS].astype(">f4"))),
    "fields.npy": npy(np.rec.fromarrays([*POINTS.T[::-1]], names="Z,Y,X")),
    "image.npy": npy(POINTS[None]),
}
BAD = {
    "empty.bin": (b"", "is empty"),
    "cut.bin": (FILES["kitti.BIN"][:-4], "no whole number"),
    "sweep.pcd.bin": (bytes(80), "nuScenes"),
    "three.bin": (sweep(3).tobytes(), "3 numbers each"),
    "five.bin": (sweep(5).tobytes(), "5 numbers each"),
    "noise.bin": (b"\x7f" * 32, "is it a scan?"),
    "cloud.pcd": (b"x", "must end in one of"),
    "cut.ply": (FILES["little.ply"][:-1], "cut short"),
    "count.ply": (TEXT + b"1 2 3\n", "header counts 2 lines"),
    "spare.ply": (FILES["little.ply"].replace(b"vertex 2", b"vertex 1"), "unexplained"),
    "none.ply": (ply("ascii", f"element vertex 0\n{XYZ}", b""), "no points"),
    "flat.ply": (TEXT.replace(b"float z", b"float w"), "x, y and z"),
    "nan.ply": (TEXT.replace(b"5.5", b"nan"), "not finite"),
    "cut.las": (FILES["old.las"][:-1], "cut short"),
    "cut.laz": (FILES["new.laz"][:-40], "cut short"),
    "chunks.laz": (with_endless_chunks(FILES["new.laz"]), "more chunks"),
    "other.laz": (TEXT, "no LAS"),
    "pickle.npy": (npy(np.array([{}])), "never unpickled"),
    "times.npy": (npy(np.zeros(2, [("x", "f4"), ("y", "f4"), ("z", "M8[s]")])), "not numbers"),
    "wide.npy": (npy(np.zeros((3, 100))), "a row for each point"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_points(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])

    assert np.array_equal(read_scan(tmp_path / name), POINTS)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_bin_with_reflectance_in_decibels_is_read(tmp_path, is_shuffled):
    rows = np.tile(sweep(4), (21, 1))
    rows = np.random.default_rng(0).permutation(rows) if is_shuffled else rows
    rows.tofile(tmp_path / "scan.bin")

    assert np.array_equal(read_scan(tmp_path / "scan.bin"), rows[:, :3])


@pytest.mark.parametrize("name", BAD)
def test_bad_file_is_named_with_its_fault(tmp_path, name):
    data, fault = BAD[name]
    (tmp_path / name).write_bytes(data)

    with pytest.raises(BadInputError, match=f"{name}: .*{fault}"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_cut_file_gives_an_error_or_its_true_points(tmp_path, name):
    for size in range(0, len(FILES[name]), 7):
        (tmp_path / name).write_bytes(FILES[name][:size])
        with contextlib.suppress(BadInputError):
            assert np.array_equal(read_scan(tmp_path / name)[0], POINTS[0])


@pytest.mark.parametrize("suffix", FORMATS)
def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch, suffix):
    def fail(fd):
        raise OSError(28, "No space left on device")

    (path := tmp_path / f"scan{suffix}").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)

    with pytest.raises(BadInputError, match="No space"):
        write_scan(path, POINTS, 1e-3)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_las_that_cannot_span_the_cloud_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="cannot span"):
        write_scan(tmp_path / "wide.las", POINTS * 1e4, 2e-5)
