"""Lossless packing of a frame: its numbers' bytes shuffled into planes, then Zstandard."""

import itertools
import threading
import time

import numpy as np
import zstandard

from moorage.checkpoint.frames.blocks import parts_of, within
from moorage.checkpoint.providers.contract import Bytes
from moorage.history.frames import ALIGN_BYTES
from moorage.policies.history.batching import INCOMPRESSIBLE
from moorage.protocol.history import Extents

# The first leaves out entropy coding: twice as fast, and as good on much data.
QUICK, THOROUGH = -1, 1
# Every so many samples both are tried, and the second must save this much more of the raw size.
_TRIAL_EVERY, _WORTHWHILE = 16, 0.04
# A sample is so many windows, spread evenly.
_WINDOWS, _WINDOW_BYTES = 16, 768
# Data that packs well also packs quickly, so each band of ratios has its own rate.
BANDS = 6
# What a frame costs the packer beside its bytes: mostly Python, and two changes of thread.
CALL_S = 1e-4

Error = zstandard.ZstdError
_contexts = threading.local()


def _compress(planes: Bytes, level: int) -> bytes:
    compressors = vars(_contexts).setdefault("compressors", {})
    if level not in compressors:
        compressors[level] = zstandard.ZstdCompressor(level)
    packed: bytes = compressors[level].compress(planes.data)
    return packed


def _shuffled(views: list[memoryview], width: int) -> Bytes:
    planes = np.empty((width, sum(map(len, views)) // width), np.uint8)
    at = 0
    for view in views:
        last = len(view) // width - 1
        # Narrowing a number that starts at each byte is three times as fast as a transposed copy.
        numbers = np.ndarray((width, last), f"<u{width}", view, strides=(1, width))
        planes[:, at : at + last] = numbers
        planes[:, at + last] = view[last * width :]
        at += last + 1
    return planes.reshape(-1)


def pack(views: list[memoryview], width: int, level: int, sizes: list[int]) -> list[bytes]:
    """Each part by itself."""
    return [_compress(_shuffled(part, width), level) for part in parts_of(views, sizes)]


def unpack(views: list[memoryview], width: int, parts: list[tuple[int, int]]) -> Bytes:
    """Raises ValueError unless each part gives its raw size."""
    if not hasattr(_contexts, "decompressor"):
        _contexts.decompressor = zstandard.ZstdDecompressor()
    raw, at = np.empty((sum(size for size, _ in parts) // width, width), np.uint8), 0
    for (raw_bytes, _), part in zip(parts, parts_of(views, [n for _, n in parts]), strict=True):
        packed = part[0] if len(part) == 1 else b"".join(part)
        try:
            if zstandard.frame_content_size(packed) != raw_bytes:
                raise ValueError("it unpacks to another size")
            planes = np.frombuffer(_contexts.decompressor.decompress(packed), np.uint8)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        # Plane by plane: a transposed copy would loop over a few bytes at a time.
        for index, plane in enumerate(planes.reshape(width, -1)):
            raw[at : at + len(plane), index] = plane
        at += raw_bytes // width
    return raw.reshape(-1)


class Calibration:
    """What packing costs here, from samples at first and then from the frames themselves."""

    def __init__(self) -> None:
        self.s_per_byte: dict[int, float] = {}
        self._samples = itertools.count()
        self.level = QUICK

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
        planes = _shuffled([memoryview(sample)], width)
        ratio = len(_compress(planes, self.level)) / len(sample)
        if next(self._samples) % _TRIAL_EVERY == 0:
            other = QUICK + THOROUGH - self.level
            ratios = {self.level: ratio, other: len(_compress(planes, other)) / len(sample)}
            self.level = THOROUGH if ratios[QUICK] - ratios[THOROUGH] > _WORTHWHILE else QUICK
            ratio = ratios[self.level]
        if band_of(ratio) not in self.s_per_byte:
            # Again, now that the context is warm. A frame takes about half as long a byte.
            began = time.thread_time()
            _compress(planes, self.level)
            self.s_per_byte[band_of(ratio)] = (time.thread_time() - began) / len(sample) / 2
        return ratio

    def learn(self, ratio: float, size_bytes: int, took_s: float) -> None:
        was = self.s_per_byte[band_of(ratio)]
        found = min(max(took_s - CALL_S, took_s / 2) / size_bytes, 3 * was)
        self.s_per_byte[band_of(ratio)] += (found - was) * min(0.25, size_bytes / (4 << 20))


def band_of(ratio: float) -> int:
    """The last is for what does not pack at all."""
    return BANDS - 1 if ratio > INCOMPRESSIBLE else int(ratio * (BANDS - 1))
