"""A user's image as the daemon sees it: bytes from a child that has only that user's rights."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from moorage.errors import MoorageError

# Where a daemon that itself runs in an image finds the host's files.
HOST_ROOT_VARIABLE = "MOORAGE_HOST_ROOT"
_BLOCK_BYTES = 1 << 20
_STALL_S = 30
# A copy holds room in the cache, so it may not trickle for ever.
_LEAST_BYTES_PER_S = 1 << 20


class StagingError(MoorageError):
    """The image is not staged, and runs where it lies."""


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]


class Source:
    def __init__(self, user: User, path: bytes) -> None:
        if os.geteuid() not in (0, user.uid):
            raise StagingError("a daemon that is not root serves only its own user")
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_STALL_S)
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("as_user.py"))]
        ids = map(str, (user.uid, user.gid, *user.groups))
        with theirs:
            self._child = subprocess.Popen(
                [*program, os.fsdecode(path), os.environ.get(HOST_ROOT_VARIABLE, ""), *ids],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        try:
            # What changes whenever the file does.
            self.identity = self._line.recv(256).decode(errors="replace").strip()
            if not self.identity[:1].isdigit():
                raise StagingError(self.identity[1:] or "its reader died")
        except BaseException:
            self.__exit__()
            raise
        self.size_bytes, self.modified_ns = map(int, self.identity.split()[:2])
        return self

    def __exit__(self, *_: object) -> None:
        self._line.close()
        self._child.kill()
        self._child.wait()

    def digest(self, consume: Callable[[memoryview], object]) -> str:
        """Hashed here, so that nobody can pass one image off as another."""
        give_up = time.monotonic() + _STALL_S + self.size_bytes / _LEAST_BYTES_PER_S
        block, left, sha256 = memoryview(bytearray(_BLOCK_BYTES)), self.size_bytes, hashlib.sha256()
        self._line.send(b"\n")
        while left and (count := self._line.recv_into(block[: min(left, _BLOCK_BYTES)])):
            if time.monotonic() > give_up:
                raise StagingError("it reads too slowly")
            sha256.update(block[:count])
            consume(block[:count])
            left -= count
        if left or self._line.recv(1) != b"=":
            raise StagingError("it changed or failed while it was read")
        return sha256.hexdigest()
