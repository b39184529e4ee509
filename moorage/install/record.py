"""What earlier runs put on the host, and the lock that lets one run at a time change it."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from moorage.errors import MoorageError
from moorage.install import layout
from moorage.install.tree import Tree

_VERSION = 1
_LOCK = layout.RECORD.with_name("lock")


class Choices(msgspec.Struct, frozen=True):
    """What the admin asked for, which a later run repeats."""

    roles: tuple[layout.Role, ...] = ()
    prefix: str = str(layout.PREFIX)
    slurm_conf: str | None = None
    image: str | None = None
    # As found on the admin's PATH.
    scontrol: str | None = None
    runtime: str | None = None


class Line(msgspec.Struct, frozen=True):
    """One that was added to a file of the site's."""

    text: str
    # Whether the line before had to be given its newline.
    ended_previous: bool = False


class Record(msgspec.Struct):
    version: int = _VERSION
    choices: Choices = Choices()
    # In the order of writing, each with the SHA-256 of what it may hold and still be ours. That is
    # two contents while it is being replaced.
    files: dict[str, list[str]] = {}
    lines: dict[str, list[Line]] = {}
    folders: list[str] = []


class _Header(msgspec.Struct):
    version: int


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def load(tree: Tree) -> Record:
    content, where = tree.read(layout.RECORD), tree.real(layout.RECORD)
    if content is None:
        return Record()
    try:
        version = msgspec.json.decode(content, type=_Header).version
        if version != _VERSION:
            raise MoorageError(f"{where} has format {version}; use the newer Moorage that wrote it")
        return msgspec.json.decode(content, type=Record)
    except msgspec.DecodeError as error:
        raise MoorageError(
            f"{where} is damaged ({error}); restore it, or delete it together with the files "
            "that `moorage install` wrote, and install again"
        ) from None


def save(tree: Tree, record: Record) -> None:
    content = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    tree.remove_draft(layout.RECORD)
    if content != tree.read(layout.RECORD):
        tree.write(layout.RECORD, content)


def erase(tree: Tree, record: Record) -> None:
    """The last act under the lock."""
    tree.remove_draft(layout.RECORD)
    tree.remove(layout.RECORD)
    tree.real(_LOCK).unlink()
    for folder in (layout.RECORD.parent, *map(Path, sorted(record.folders, reverse=True))):
        tree.remove_if_empty(folder)


def has_lock(tree: Tree) -> bool:
    return tree.real(_LOCK).exists()


@contextlib.contextmanager
def locked(tree: Tree) -> Iterator[list[Path]]:
    """Waits for any other run. Gives the folders that had to be made for the lock."""
    made = []
    while True:
        made += tree.make_folders(_LOCK.parent)
        # An uninstall may take the folder away, or the file that this run is waiting on.
        try:
            # Users cannot open it, so they cannot hold it.
            fd = os.open(tree.real(_LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if os.fstat(fd).st_nlink:
                yield made
                return
        finally:
            os.close(fd)
