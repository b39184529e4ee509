"""Lossless packing of a frame: its numbers' bytes shuffled into planes, then Zstandard."""

import threading
import time

import numpy as np
import zstandard

from moorage.checkpoint.frames.blocks import within
from moorage.checkpoint.providers.contract import Bytes
from moorage.history.frames import ALIGN_BYTES
from moorage.protocol.history import Extents

_LEVEL = 1
# A sample is so many windows, spread evenly.
_WINDOWS, _WINDOW_BYTES = 16, 768
# Data that packs well also packs quickly, so each band of ratios has its own rate.
_BANDS = 5
# What a frame costs the packer beside its bytes: mostly Python, and two changes of thread.
CALL_S = 1e-4

_contexts = threading.local()


def _compress(planes: Bytes) -> bytes:
    if not hasattr(_contexts, "compressor"):
        _contexts.compressor = zstandard.ZstdCompressor(_LEVEL)
    packed: bytes = _contexts.compressor.compress(planes.data)
    return packed


def _shuffled(views: list[memoryview], width: int) -> Bytes:
    planes = np.empty((width, sum(map(len, views)) // width), np.uint8)
    at = 0
    for view in views:
        numbers = np.frombuffer(view, np.uint8).reshape(-1, width)
        planes[:, at : (at := at + len(numbers))] = numbers.T
    return planes.reshape(-1)


def pack(views: list[memoryview], width: int) -> bytes:
    return _compress(_shuffled(views, width))


def unpack(views: list[memoryview], width: int, raw_bytes: int) -> Bytes:
    """Raises ValueError unless it gives that many bytes."""
    if not hasattr(_contexts, "decompressor"):
        _contexts.decompressor = zstandard.ZstdDecompressor()
    packed = b"".join(views) if views[1:] else views[0]
    try:
        if zstandard.frame_content_size(packed) != raw_bytes:
            raise ValueError("it unpacks to another size")
        planes = np.frombuffer(_contexts.decompressor.decompress(packed), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    raw = np.empty((raw_bytes // width, width), np.uint8)
    # Plane by plane: a transposed copy would loop over a few bytes at a time.
    for index, plane in enumerate(planes.reshape(width, -1)):
        raw[:, index] = plane
    return raw.reshape(-1)


class Calibration:
    """What packing costs here, from samples at first and then from the frames themselves."""

    def __init__(self) -> None:
        self._s_per_byte: dict[int, float] = {}

    def sample(self, memory: memoryview, extents: Extents, size_bytes: int, width: int) -> float:
        """The ratio to expect."""
        step = max(_WINDOW_BYTES, size_bytes // _WINDOWS // ALIGN_BYTES * ALIGN_BYTES)
        # At a different place in each stretch, or every window might fall on a grid's edge.
        slack = (step - _WINDOW_BYTES) // ALIGN_BYTES + 1
        starts = (
            start + index * 7919 % slack * ALIGN_BYTES
            for index, start in enumerate(range(0, size_bytes, step))
        )
        sample = b"".join(
            memory[at : at + count]
            for start in starts
            for at, count in within(extents, start, max(0, min(_WINDOW_BYTES, size_bytes - start)))
        )
        ratio = len(pack([memoryview(sample)], width)) / len(sample)
        if _band(ratio) not in self._s_per_byte:
            # Again, now that the context is warm.
            began = time.thread_time()
            pack([memoryview(sample)], width)
            self._s_per_byte[_band(ratio)] = (time.thread_time() - began) / len(sample) / 2
        return ratio

    def s_per_byte(self, ratio: float) -> float:
        return self._s_per_byte[_band(ratio)]

    def learn(self, ratio: float, size_bytes: int, took_s: float) -> None:
        was = self.s_per_byte(ratio)
        found = min(max(took_s - CALL_S, took_s / 2) / size_bytes, 3 * was)
        self._s_per_byte[_band(ratio)] += (found - was) * min(0.25, size_bytes / (4 << 20))


def _band(ratio: float) -> int:
    return min(_BANDS - 1, int(ratio * _BANDS))
