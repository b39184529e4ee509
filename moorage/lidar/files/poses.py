"""Reads and writes poses: matrices, KITTI's lists and calibration, TUM's lines and .npy."""

import re
from pathlib import Path

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files import npy
from moorage.lidar.files.access import about, write_whole
from moorage.tables.source import MAX_BYTES, open_text
from moorage.units import printable

# A rotation that is written to three decimals passes; a scale of 1.003 does not.
_RIGID_WITHIN = 5e-3
_LAST_ROW = (0.0, 0.0, 0.0, 1.0)
_TUM_COLUMNS = 8
_FORMS = "write a 4x4 or 3x4 matrix, or a pose a line: 12 or 16 numbers, or TUM's 8"
_TR = re.compile(r"^\s*Tr(?:_velo_to_cam|_velo_cam)?\b\s*:?(.*)", re.MULTILINE)


def read_poses(path: Path) -> np.ndarray:
    """(n, 4, 4), each rigid."""
    with about(path):
        if path.suffix.lower() != ".npy":
            return _rigid(_matrices(_table(_text(path))))
        array = npy.load(path.read_bytes())
        if array.dtype.kind not in "fiu":
            raise BadInputError(f"it holds {printable(str(array.dtype))}, not numbers")
        return _rigid(_matrices(array.astype(np.float64)))


def read_pose(path: Path) -> np.ndarray:
    poses = read_poses(path)
    with about(path):
        if len(poses) != 1:
            raise BadInputError(f"it has {len(poses):,} poses; give one, from scan to reference")
    return np.array(poses[0])


def is_kitti_calib(path: Path) -> bool:
    with about(path):
        return path.is_file() and bool(_TR.search(_text(path)))


def of_sensor(camera_poses: np.ndarray, calib: Path) -> np.ndarray:
    """KITTI's poses are a camera's, and `Tr` takes the LiDAR's frame to that camera's."""
    with about(calib):
        if not (line := _TR.search(_text(calib))):
            raise BadInputError("it has no line that begins `Tr:`")
        to_camera = _rigid(_matrices(_table(line[1])))[0]
    back = np.eye(4)
    back[:3, :3] = to_camera[:3, :3].T
    back[:3, 3] = -(back[:3, :3] * to_camera[:3, 3]).sum(axis=1)
    return _product(_product(back, camera_poses), to_camera)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """BLAS rounds by the CPU's kind, and adders on different nodes must agree on every bit."""
    return np.asarray((left[..., :, :, None] * right[..., None, :, :]).sum(axis=-2))


def write_poses(path: Path, poses: np.ndarray) -> None:
    """As KITTI lists them, with every digit."""
    rows = poses[:, :3].reshape(-1, 12).tolist()
    write_whole(path, "".join(" ".join(map(repr, row)) + "\n" for row in rows).encode())


def _text(path: Path) -> str:
    # A Path spells `./-` as `-`, which would be standard input.
    with open_text(str(path.absolute()), MAX_BYTES) as (text, _):
        return text.read()


def _table(text: str) -> np.ndarray:
    rows: list[list[float]] = []
    # NumPy, JSON and MATLAB end a row with a bracket or a line.
    for number, line in enumerate(text.splitlines(), 1):
        for part in re.split("[#%]", line)[0].split("]"):
            words = _words(part)
            values = [value for value in map(_number, words) if value is not None]
            is_heading = not rows and len(values) <= len(words) / 2
            if not words or is_heading:
                continue
            if len(values) < len(words):
                word = next(word for word in words if _number(word) is None)
                raise BadInputError(f"line {number}: {printable(word, 40)} is not a number")
            if rows and len(values) != len(rows[0]):
                raise BadInputError(
                    f"line {number} has {len(values)} numbers, and those before it {len(rows[0])}"
                )
            rows.append(values)
    if not rows:
        raise BadInputError(f"it has no pose; {_FORMS}")
    return np.array(rows)


def _words(line: str) -> list[str]:
    line = line.replace("\u2212", "-").replace('"', "")
    # Where something else parts the numbers, a comma between digits is a decimal mark.
    if "." not in line and re.search(r"\d[;\s]+[-+\d]", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.findall(r"[^\s,;|\[]+", line)


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _matrices(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise BadInputError(f"row {row + 1} has a number that is not finite")
    array = np.atleast_2d(array)
    if array.ndim == 2 and array.shape[1] == _TUM_COLUMNS:
        array = _from_tum(array)
    elif array.ndim == 2 and array.shape[1] in (12, 16):
        array = array.reshape(len(array), array.shape[1] // 4, 4)
    elif array.ndim == 2 and array.shape[1] == 4:
        # Matrices one below the other. Twelve rows could be either kind.
        is_square = len(array) % 4 == 0 and (len(array) % 3 or not array[3:4, :3].any())
        height = 4 if is_square else 3
        array = array if len(array) % height else array.reshape(-1, height, 4)
    if array.ndim != 3 or array.shape[1:] not in ((3, 4), (4, 4)) or not len(array):
        raise BadInputError(f"it has {' by '.join(map(str, shape or [1]))} numbers; {_FORMS}")
    poses = np.tile(np.eye(4), (len(array), 1, 1))
    poses[:, : array.shape[1]] = array
    return poses


def _from_tum(rows: np.ndarray) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    lengths = np.hypot.reduce(rows[:, 4:], axis=1)
    _require(abs(lengths - 1) <= _RIGID_WITHIN, "has no unit quaternion in `t x y z qx qy qz qw`")
    return np.concatenate([Rotation.from_quat(rows[:, 4:]).as_matrix(), rows[:, 1:4, None]], axis=2)


def _rigid(poses: np.ndarray) -> np.ndarray:
    turns = poses[:, :3, :3]
    _require(
        np.abs(poses[:, 3] - _LAST_ROW).max(axis=1) < 1e-6,
        "does not end in the row 0 0 0 1; is it transposed?",
    )
    with np.errstate(over="ignore", invalid="ignore"):
        skew = np.abs(turns @ turns.transpose(0, 2, 1) - np.eye(3)).max(axis=(1, 2))
    _require(skew <= _RIGID_WITHIN, "is not rigid: it scales or shears")
    _require(np.linalg.det(turns) > 0, "is not rigid: it mirrors")
    _require(np.abs(poses[:, :3, 3]).max(axis=1) < 1e9, "is over a million kilometres away")
    poses[:, 3] = _LAST_ROW
    return poses


def _require(holds: np.ndarray, fault: str) -> None:
    if not holds.all():
        which = "the pose" if len(holds) == 1 else f"pose {np.argmin(holds) + 1:,}"
        raise BadInputError(f"{which} {fault}")
