"""A checkpoint folder: the names in it, and file work relative to its descriptor."""

import contextlib
import os
import re
import shutil
from typing import NamedTuple, Self

from moorage.errors import CheckpointError

# All that is not a committed checkpoint lives under here.
WORK = ".moorage"
MANIFEST = "manifest.json"
RECORDS = "records"
SHARD_FILE = re.compile(r"rank-\d{5,}\.(?:safetensors|side)", re.ASCII)

_CHECKPOINT = re.compile(r"checkpoint-(\d{6,})-(\d{6,})", re.ASCII)
_ATTEMPT = re.compile(r"attempt-(\d{6,})", re.ASCII)


def folder_path(directory: str | os.PathLike[str]) -> str:
    path = os.path.abspath(os.path.expanduser(directory))
    # It would pass for an empty folder, and the run would start over.
    if os.path.exists(os.path.join(path, shard_file(0, "safetensors"))):
        is_named = _CHECKPOINT.fullmatch(os.path.basename(os.path.realpath(path)))
        rename = "" if is_named else f"rename it to {CheckpointId(1, 1).name}, and "
        raise CheckpointError(f"{path} is one checkpoint; {rename}name the folder that holds it")
    return path


def attempt_path(attempt: int) -> str:
    return f"{WORK}/attempt-{attempt:06d}"


def shard_file(rank: int, suffix: str) -> str:
    return f"rank-{rank:05d}.{suffix}"


class CheckpointId(NamedTuple):
    """Sorts oldest first. The step is no part of it: a run may be rolled back."""

    attempt: int
    sequence: int

    @classmethod
    def named(cls, name: str) -> Self | None:
        match = _CHECKPOINT.fullmatch(name)
        which = cls(int(match[1]), int(match[2])) if match else None
        return which if which and which.name == name else None

    @property
    def name(self) -> str:
        return f"checkpoint-{self.attempt:06d}-{self.sequence:06d}"

    @property
    def draft(self) -> str:
        """Where it is written, until it is committed."""
        return f"{attempt_path(self.attempt)}/{self.sequence:06d}"


class Folder:
    """Owns the descriptor. Paths are looked up afresh from it each time, which fencing needs."""

    def __init__(self, fd: int, umask: int = 0) -> None:
        self.fd = fd
        self._umask = umask

    @classmethod
    def at(cls, path: str) -> Self:
        return cls(os.open(path, os.O_RDONLY | os.O_DIRECTORY))

    def close(self) -> None:
        # A thread that outlives the close must fail, not reach whatever reuses the number.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def checkpoints(self) -> list[CheckpointId]:
        """The committed ones, newest first."""
        return sorted(filter(None, map(CheckpointId.named, self.names("."))), reverse=True)

    def attempts(self) -> list[int]:
        return sorted(int(m[1]) for m in map(_ATTEMPT.fullmatch, self.names(WORK)) if m)

    def names(self, path: str) -> list[str]:
        """What is in a directory; nothing if it is gone."""
        try:
            fd = self.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            return []
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        return os.open(path, flags, 0o666 & ~self._umask, dir_fd=self.fd)

    def create(self, path: str) -> int:
        return self.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW)

    def stat(self, path: str) -> os.stat_result:
        # Opening makes NFS ask the server; a bare stat may be answered from a cache.
        fd = self.open(path)
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def exists(self, path: str) -> bool:
        try:
            self.stat(path)
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str) -> bytes:
        with open(self.open(path), "rb") as file:
            return file.read()

    def write(self, path: str, data: bytes, *, sync: bool = False) -> None:
        with open(self.create(path), "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def make_directory(self, path: str) -> None:
        """Never makes parents: a fenced attempt's directory must stay gone."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o777 & ~self._umask, dir_fd=self.fd)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def sync(self, path: str = ".") -> None:
        fd = self.open(path)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def remove(self, path: str) -> None:
        """Remove a file or a tree as far as possible; a later sweep gets the rest."""
        try:
            os.unlink(path, dir_fd=self.fd)
        except OSError:
            shutil.rmtree(path, ignore_errors=True, dir_fd=self.fd)


def make_durably(directory: str) -> None:
    if os.path.lexists(directory):
        return
    parent = os.path.dirname(directory)
    make_durably(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(directory)
    # A parent may let us write to it but not read it.
    with contextlib.suppress(PermissionError), contextlib.closing(Folder.at(parent)) as above:
        above.sync()
