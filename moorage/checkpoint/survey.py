"""What a folder holds, and what is wrong with it, without making any of its values."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from moorage.checkpoint.catalog import read_manifest
from moorage.checkpoint.chunks import Chunks, chunks_of
from moorage.checkpoint.copies import SHARED, FolderCopy
from moorage.checkpoint.folder import CheckpointId, Folder, folder_path
from moorage.checkpoint.manifest import DamagedError, File, NewerFormatError
from moorage.checkpoint.reader import READING_BYTES
from moorage.checkpoint.transfer import Transfer
from moorage.errors import BadInputError, CheckpointError
from moorage.units import printable


class Finding(msgspec.Struct):
    """Its fields are the command line's JSON. The numbers are None without a manifest."""

    name: str
    # "whole" (every byte was checked), "unverified", "damaged" or "newer".
    status: str
    faults: list[str]
    step: int | None = None
    captured_at: float | None = None
    ranks: int | None = None
    size_bytes: int | None = None


class Scope(NamedTuple):
    """A folder of checkpoints, or one of them."""

    directory: str
    only: CheckpointId | None

    @classmethod
    def of(cls, path: str) -> "Scope":
        if not path:
            raise BadInputError("the folder's name is empty")
        path = os.path.abspath(os.path.expanduser(path))
        # A link such as `latest` may lead to one checkpoint.
        named = CheckpointId.named(os.path.basename(path))
        parent, name = os.path.split(path if named else os.path.realpath(path))
        with _opened(path):
            if only := CheckpointId.named(name):
                return cls(parent, only)
        try:
            return cls(folder_path(path), None)
        except CheckpointError as error:
            raise BadInputError(printable(str(error), 1000)) from None


def survey(scope: Scope, step: int | None = None, *, every_byte: bool) -> Iterator[Finding]:
    """Newest first. Without `every_byte`, only manifests and the sizes of files are checked."""
    with _opened(scope.directory) as folder:
        for which in [scope.only] if scope.only else folder.checkpoints():
            finding = _examine(folder, which, step, every_byte)
            # One that a running job has pruned meanwhile is not damaged.
            if finding and (not finding.faults or which in folder.checkpoints()):
                yield finding


def _examine(
    folder: Folder, which: CheckpointId, step: int | None, every_byte: bool
) -> Finding | None:
    try:
        found = read_manifest(folder, which)
    except DamagedError as error:
        status = "newer" if isinstance(error, NewerFormatError) else "damaged"
        return Finding(which.name, status, [str(error)])
    if step not in (None, found.step):
        return None
    files = [file for shard in found.shards for file in shard.files]
    with contextlib.closing(FolderCopy(folder, which, SHARED)) as copy:
        faults = [fault for file in files if (fault := _fault_of(file, copy, which, every_byte))]
    status = "damaged" if faults else "whole" if every_byte else "unverified"
    size_bytes = sum(file.size_bytes for file in files)
    return Finding(
        which.name, status, faults, found.step, found.captured_at, found.ranks, size_bytes
    )


def _fault_of(file: File, copy: FolderCopy, which: CheckpointId, every_byte: bool) -> str | None:
    try:
        copy.check_size(file)
        if every_byte:
            transfer = Transfer(Chunks({file.name: file}, [copy], which.name), READING_BYTES)
            transfer.also_verify(chunks_of([file]))
            transfer.verify()
    except DamagedError as error:
        return str(error)
    except OSError as error:
        return f"{file.name}: {error.strerror}"
    return None


@contextlib.contextmanager
def _opened(directory: str) -> Iterator[Folder]:
    try:
        with contextlib.closing(Folder.at(directory)) as folder:
            yield folder
    except OSError as error:
        raise BadInputError(f"{printable(directory, 1000)}: {error.strerror}") from error
