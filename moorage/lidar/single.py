"""`pack` and `unpack`: one scan, as the codec's own bytes."""

from pathlib import Path

import msgspec

from moorage.errors import BadInputError
from moorage.lidar import bounds, codec
from moorage.lidar.files.access import about, check_not_input, write_whole
from moorage.lidar.files.poses import read_pose
from moorage.lidar.files.scans import check_name, read_scan, write_scan
from moorage.lidar.frames import relative

# Ratios are against three float32 a point, as in the literature.
POINT_BYTES = 12


class PackReport(msgspec.Struct):
    points: int
    decoded_points: int
    size_bytes: int
    ratio: float
    max_error_m: float
    rmse_m: float
    used_reference: bool


class UnpackReport(msgspec.Struct):
    decoded_points: int
    used_reference: bool


def pack(
    scan: Path, out: Path, tolerance: codec.Tolerance, reference: Path | None, pose: Path | None
) -> PackReport:
    if pose and not reference:
        raise BadInputError("--pose places the scan on a reference; add --reference")
    check_not_input(out, scan, reference, pose)
    points = read_scan(scan)
    guess = relative(read_pose(pose)) if pose else None
    references = [codec.Reference(read_scan(reference), guess)] if reference else []
    with about(scan):
        packed = codec.encode(points, bounds.for_codec(tolerance), references)
    write_whole(out, packed.data)
    size_bytes = len(packed.data)
    return PackReport(
        len(points),
        len(packed.decoded),
        size_bytes,
        POINT_BYTES * len(points) / size_bytes,
        packed.max_error_m,
        packed.rmse_m,
        bool(packed.used),
    )


def unpack(packed: Path, scan: Path, reference: Path | None) -> UnpackReport:
    check_name(scan)
    check_not_input(scan, packed, reference)
    with about(packed):
        data = packed.read_bytes()
        description = codec.describe(data)
        if description.references and not reference:
            raise BadInputError("it was packed against a reference; give that with --reference")
    references = [read_scan(reference)] if reference and description.references else []
    with about(packed):
        points = codec.decode(data, references)
    write_scan(scan, points, bounds.slack_m(description.tolerance))
    return UnpackReport(len(points), bool(references))
