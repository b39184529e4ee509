"""The nearest copy: chunks that still lie in the pool, where an earlier save left them."""

import errno
import os

import numpy as np

from moorage.checkpoint.capture.link import FlusherLink
from moorage.checkpoint.copies import MEMORY
from moorage.checkpoint.manifest import File, Manifest


class MemoryCopy:
    level = MEMORY

    def __init__(self, link: FlusherLink, found: Manifest) -> None:
        self._pool = np.frombuffer(link.slots.memory, np.uint8)
        files = (file for shard in found.shards for file in shard.files)
        self._offsets = link.locate([checksum for file in files for checksum in file.xxh3])

    def read(self, file: File, start: int, room: memoryview) -> None:
        offset = self._offsets.get(file.xxh3[start // file.chunk_bytes])
        if offset is None or not 0 <= offset <= self._pool.size - len(room):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        # NumPy lets the other readers run meanwhile.
        np.frombuffer(room, np.uint8)[:] = self._pool[offset : offset + len(room)]

    def close(self) -> None:
        self._offsets = {}
