"""Verified chunks, each from the nearest copy that has it right."""

import errno
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import xxhash

from moorage.checkpoint.copies import MEMORY, Copy, WrongSizeError
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import DamagedError, File
from moorage.checkpoint.providers.contract import Bytes
from moorage.errors import CheckpointError

# A file's name, and a chunk's number in it.
Chunk = tuple[str, int]

# These say nothing about the checkpoint, so they are no reason to fall back from it.
_OWN_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def chunks_of(files: Iterable[File]) -> list[Chunk]:
    return [(file.name, index) for file in files for index in range(len(file.xxh3))]


class Chunks:
    """The last of `copies` has the last word: its fault is the checkpoint's."""

    def __init__(self, files: Mapping[str, File], copies: Sequence[Copy], name: str) -> None:
        self.files = files
        self.largest_bytes = max((self.size_bytes((file, 0)) for file in files), default=0)
        self.bytes_by_level: Counter[str] = Counter()
        self._copies, self._name = copies, name
        self._lock = threading.Lock()
        self._mentioned: set[int] = set()

    def size_bytes(self, chunk: Chunk) -> int:
        file = self.files[chunk[0]]
        return min(file.chunk_bytes, file.size_bytes - chunk[1] * file.chunk_bytes)

    def read(self, chunk: Chunk, room: Bytes) -> Bytes:
        """The part of `room` that now holds the chunk. For any thread."""
        file, index = self.files[chunk[0]], chunk[1]
        start, room = index * file.chunk_bytes, room[: self.size_bytes(chunk)]
        for copy in self._copies:
            try:
                copy.read(file, start, room.data)
            except DamagedError as error:
                fault, is_damaged = str(error), isinstance(error, WrongSizeError)
            except OSError as error:
                fault = f"{file.name}: {error.strerror or error}"
                is_damaged = error.errno == errno.EIO
                if error.errno in _OWN_FAULTS and copy is self._copies[-1]:
                    raise CheckpointError(f"cannot read {self._name}/{fault}") from error
            else:
                running = xxhash.xxh3_64()
                running.update(room.data)  # Unlike the one-shot call, it lets other threads run.
                if running.hexdigest() == file.xxh3[index]:
                    with self._lock:
                        self.bytes_by_level[copy.level] += room.size
                    return room
                fault = f"{file.name} fails its checksum in bytes {start} to {start + room.size}"
                is_damaged = True
            # A slot of the pool may simply have been used again.
            if is_damaged and copy is not self._copies[-1] and copy.level != MEMORY:
                self._mention(copy, fault)
        raise DamagedError(fault)

    def _mention(self, copy: Copy, fault: str) -> None:
        with self._lock:
            if id(copy) not in self._mentioned:
                self._mentioned.add(id(copy))
                say(f"the {copy.level} copy of {self._name} is damaged: {fault}; trying the next")
