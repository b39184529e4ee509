"""LAS and LAZ, through laspy and lazrs."""

import io
import math
import struct

import numpy as np

from moorage.errors import BadInputError
from moorage.units import printable

# Read in pieces, so that a damaged count asks for no memory.
_CHUNK_POINTS = 1 << 20
_VLR_COUNT = struct.Struct("<100xI")
_VLR_HEADER_BYTES = 54


def read(data: bytes) -> np.ndarray:
    import laspy
    import lazrs  # noqa: F401 (laspy would only say that it has no backend)

    if not data.startswith(b"LASF"):
        raise BadInputError("it is no LAS or LAZ file")
    try:
        # laspy would loop over billions of records that are not there.
        if _VLR_COUNT.unpack_from(data)[0] * _VLR_HEADER_BYTES > len(data):
            raise ValueError("its header counts more records than fit")
        backend = laspy.LazBackend.Lazrs
        with laspy.open(io.BytesIO(data), laz_backend=backend, read_evlrs=False) as file:
            header = file.header
            end = header.offset_to_point_data + header.point_count * header.point_format.size
            if not header.are_points_compressed and end > len(data):
                raise ValueError(f"{header.point_count:,} points need {end:,} bytes")
            if header.are_points_compressed and header.point_count:
                _check_chunk_table(data, header.offset_to_point_data)
            pieces = [np.stack([p.x, p.y, p.z], 1) for p in file.chunk_iterator(_CHUNK_POINTS)]
    except KeyboardInterrupt:
        raise
    # Neither library keeps to exceptions of its own, and a panic in lazrs is no Exception.
    except BaseException as error:
        raise BadInputError(f"it is cut short or damaged ({printable(str(error))})") from None
    return np.concatenate([np.empty((0, 3)), *pieces])


def _check_chunk_table(data: bytes, points_start: int) -> None:
    """lazrs would abort the process, for want of memory for billions of chunks."""
    (start,) = struct.unpack_from("<q", data, points_start)
    # A writer that could not seek has put the table's place last.
    if start <= points_start:
        (start,) = struct.unpack("<q", data[-8:])
    if int.from_bytes(data[start + 4 : start + 8], "little") > len(data):
        raise ValueError("its table counts more chunks than fit")


def write(points: np.ndarray, slack_m: float, compress: bool = False) -> bytes:
    import laspy
    import lazrs  # noqa: F401

    # Rounding moves a point by up to half of a cell's diagonal.
    scale_m = 10.0 ** math.floor(math.log10(2 * slack_m / math.sqrt(3)))
    offsets_m = np.round((points.min(axis=0) + points.max(axis=0)) / 2)
    cells = np.round((points - offsets_m) / scale_m)
    if np.abs(cells).max() >= 2**31:
        raise BadInputError(
            f"LAS cannot span {np.ptp(points, axis=0).max():,.0f} m in the steps of {scale_m:g} m "
            "that the error bound needs; write .ply or .npy"
        )
    header = laspy.LasHeader(point_format=0, version="1.2")
    header.scales, header.offsets = np.full(3, scale_m), offsets_m
    cloud = laspy.LasData(header)
    cloud.X, cloud.Y, cloud.Z = cells.astype(np.int32).T
    # LAS counts returns from 1, and some tools drop a point with none.
    cloud.return_number = cloud.number_of_returns = np.ones(len(points), np.uint8)
    out = io.BytesIO()
    cloud.write(out, do_compress=compress, laz_backend=laspy.LazBackend.Lazrs)
    return out.getvalue()


def write_compressed(points: np.ndarray, slack_m: float) -> bytes:
    return write(points, slack_m, compress=True)
