import numpy as np
import pytest

from moorage.errors import BadInputError
from moorage.lidar.files.poses import read_pose, read_poses
from moorage.lidar.files.recording import find_recording

POSE = np.array([[0, -1, 0, 1.5], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]])
KITTI = "0 -1 0 1.5 1 0 0 2 0 0 1 3\n"
FORMS = {
    "4x4": "0 -1 0 1.5\n1 0 0 2\n0 0 1 3\n0 0 0 1\n",
    "3x4": "0,-1,0,1.5\r\n1,0,0,2\r\n0,0,1,3\r\n",
    "kitti": KITTI,
    "sixteen": KITTI.strip() + " 0 0 0 1\n",
    "tum": "# t x y z qx qy qz qw\n17.5 1.5 2 3 0 0 0.70710678119 0.70710678119\n",
    "printed": f"{POSE}\n",
    "json": f"{POSE.tolist()}\n",
    "decimal-comma": "0;-1;0;1,5;1;0;0;2;0;0;1;3\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 3, 4])
def test_each_form_gives_the_same_poses(tmp_path, form, count):
    (tmp_path / "poses").write_text(FORMS[form] * count)

    assert read_poses(tmp_path / "poses") == pytest.approx(np.array([POSE] * count))


@pytest.mark.parametrize(
    "array", [POSE, POSE[:3], POSE[None], POSE[:3].ravel()], ids=lambda a: str(a.shape)
)
def test_npy_gives_the_same_pose(tmp_path, array):
    np.save(tmp_path / "pose.npy", array)

    assert np.array_equal(read_pose(tmp_path / "pose.npy"), POSE)


BAD = {
    "no pose": "",
    "line 2 has 11 numbers": KITTI + KITTI[2:],
    "line 2: x is not a number": KITTI + KITTI.replace("3", "x"),
    "not finite": KITTI.replace("3", "nan"),
    "pose 2 is not rigid: it scales": KITTI + KITTI.replace("-1", "-2"),
    "mirrors": KITTI.replace("-1", "1"),
    "transposed": str(POSE.T),
    "unit quaternion": "0 1 2 3 0 0 0 0",
    "1 by 6 numbers": "1 2 3 0 0 0",
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_poses_are_named_with_their_fault(tmp_path, fault):
    (tmp_path / "poses").write_text(BAD[fault])

    with pytest.raises(BadInputError, match=f"poses: .*{fault}"):
        read_poses(tmp_path / "poses")


@pytest.mark.parametrize("named", ["sequences/08", "sequences/08/velodyne"])
def test_kitti_sequence_is_found_with_its_poses_in_the_sensors_frame(tmp_path, named):
    (tmp_path / "sequences/08/velodyne").mkdir(parents=True)
    (tmp_path / "sequences/08/velodyne/000000.bin").touch()
    (tmp_path / "sequences/08/calib.txt").write_text("P0: 7\nTr: 0 -1 0 0 0 0 -1 .1 1 0 0 .3\n")
    (tmp_path / "poses").mkdir()
    # The camera goes 5 m along its z, which is the sensor's x.
    (tmp_path / "poses/08.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 5\n")

    recording = find_recording(tmp_path / named, None, None)
    as_given = find_recording(tmp_path / named, None, None, finds_calib=False)

    assert recording.name == "08"
    assert recording.poses[0, :3] == pytest.approx(np.c_[np.eye(3), (5, 0, 0)])
    assert as_given.poses[0, :3, 3].tolist() == [0, 0, 5]
    (tmp_path / "sequences/08/calib.txt").write_text("P0: 7\n")
    with pytest.raises(BadInputError, match="give --calib, or --no-calib"):
        find_recording(tmp_path / named, None, None)


@pytest.mark.parametrize("stems", [["s9", "s10", "s100"], ["9.9", "12.25", "12.5"]], ids=str)
def test_scans_are_in_the_order_of_their_numbers(tmp_path, stems):
    for stem in [*stems, "._litter"]:
        (tmp_path / f"{stem}.npy").touch()
    np.save(tmp_path / "poses.npy", [POSE] * 3)
    (tmp_path / "calib.txt").write_text("of another kind")

    assert [path.stem for path in find_recording(tmp_path, None, None).files] == stems
