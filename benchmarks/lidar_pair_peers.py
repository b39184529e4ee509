"""Draco and LAZ at their best: points snapped to a grid, duplicates merged, the grid searched."""

import io

import DracoPy
import laspy
import numpy as np


def merged(points, step_m):
    """Each occupied cell once, sorted, and the place of cell zero."""
    cells = np.rint(points.T / np.float32(step_m), order="C").astype(np.int64)
    low = cells.min(axis=1)
    cells -= low[:, None]
    shape = cells.max(axis=1) + 1
    # Far quicker than np.unique, on rows or on keys.
    keys = np.sort(np.ravel_multi_index(cells, shape))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return np.column_stack(np.unravel_index(keys, shape)), low * step_m


def draco_encode(points, step_m):
    cells, origin = merged(points, step_m)
    bits = int(cells.max()).bit_length()
    return DracoPy.encode(
        (cells * step_m + origin).astype(np.float32),
        quantization_bits=bits,
        quantization_range=step_m * (2**bits - 1),
        quantization_origin=origin.tolist(),
        compression_level=7,
    )


def draco_encode_unmerged(points, step_m):
    """Draco as most people call it, on the scan as it is."""
    bits = int(np.ptp(points, axis=0).max() / step_m).bit_length()
    return DracoPy.encode(points, quantization_bits=bits, compression_level=7)


def draco_decode(data):
    return np.asarray(DracoPy.decode(data).points)


def laz_encode(points, step_m):
    """LAZ predicts a point from the one before, so it gets the best of several orders."""
    cells, origin = merged(points, step_m)
    header = laspy.LasHeader(point_format=0, version="1.2")
    header.scales, header.offsets = np.full(3, step_m), origin
    files = []
    for axes in ((0, 1, 2), (1, 0, 2), (2, 0, 1), (2, 1, 0)):
        las, file = laspy.LasData(header), io.BytesIO()
        las.points = laspy.ScaleAwarePointRecord.zeros(len(cells), header=header)
        las.X, las.Y, las.Z = cells[np.lexsort(cells.T[list(axes)])].T
        las.write(file, do_compress=True)
        files.append(file.getvalue())
    return min(files, key=len)


def laz_decode(data):
    return laspy.read(io.BytesIO(data)).xyz
