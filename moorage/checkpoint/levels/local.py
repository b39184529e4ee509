"""A node-local folder: copies of the shards of this node's ranks, and of their partners'.

It is laid out like a checkpoint folder, but has no manifests. A shard is whole once its record is
there, and a checkpoint is whole if each rank's shard is on some node.
"""

import contextlib
import errno
import os
import secrets
from typing import Self

from moorage.checkpoint import commit, manifest
from moorage.checkpoint.copies import FolderCopy
from moorage.checkpoint.direct import DirectFile
from moorage.checkpoint.folder import RECORDS, SHARD_FILE, WORK, CheckpointId, Folder, shard_file
from moorage.checkpoint.manifest import DamagedError, Manifest

_COMMITTED = "committed"
_TOKEN = f"{WORK}/id"
# The save before this one may be under way, so the one before that may be the newest whole one.
_SPARE = 2


def identity_of(shared: Folder, directory: str) -> str:
    """Differs for a copy of the folder, and for a new one in its place. On the writer's rank 0."""
    if not shared.exists(_TOKEN):
        shared.write(_TOKEN, secrets.token_hex(16).encode(), sync=True)
        shared.sync(WORK)
    return manifest.checksum(shared.read(_TOKEN) + os.fsencode(os.path.realpath(directory)))


class LocalFolder:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.is_broken = False
        self._disowned: set[tuple[CheckpointId, int]] = set()

    @classmethod
    def at(cls, parent: str, identity: str) -> Self:
        """`parent` may be open to all, like /tmp."""
        os.makedirs(parent, exist_ok=True)
        path = os.path.join(parent, f"moorage-{identity}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(fd).st_uid != os.geteuid():
            os.close(fd)
            raise OSError(errno.EPERM, f"{os.path.basename(path)} belongs to another user")
        return cls(Folder(fd, 0o077))

    def checkpoints(self) -> list[CheckpointId]:
        try:
            return self.folder.checkpoints()
        except OSError:
            return []

    def start(self, which: CheckpointId) -> None:
        self.prune(which, _SPARE)
        commit.start_draft(self.folder, which.name)

    def create(self, which: CheckpointId, name: str, size_bytes: int) -> DirectFile:
        return DirectFile(self.folder, f"{which.name}/{name}", size_bytes)

    def publish(self, record: Manifest) -> None:
        """Not synced: a record that a crash tears or loses costs only this copy."""
        commit.publish_record(
            self.folder, CheckpointId(record.attempt, record.sequence).name, record
        )

    def discard(self, which: CheckpointId, names: list[str]) -> None:
        for name in names:
            self.folder.remove(f"{which.name}/{name}")

    def disown(self, which: CheckpointId, rank: int) -> None:
        # A failing disk may not let the record go.
        self._disowned.add((which, rank))
        self.folder.remove(f"{which.name}/{RECORDS}/{rank}.json")

    def ranks_held(self, which: CheckpointId) -> set[int]:
        try:
            names = self.folder.names(f"{which.name}/{RECORDS}")
        except OSError:
            return set()
        stems = filter(str.isdecimal, (name.removesuffix(".json") for name in names))
        return {rank for rank in map(int, stems) if (which, rank) not in self._disowned}

    def record(self, which: CheckpointId, rank: int) -> Manifest | None:
        try:
            found = manifest.decode(self.folder.read(f"{which.name}/{RECORDS}/{rank}.json"))
        except (OSError, DamagedError):
            return None
        files = [file for shard in found.shards for file in shard.files]
        return found if files and all(SHARD_FILE.fullmatch(file.name) for file in files) else None

    def note_committed(self, which: CheckpointId) -> None:
        """If it is ever missing from the shared folder, someone has removed it on purpose."""
        with contextlib.suppress(OSError):
            self.folder.write(f"{which.name}/{_COMMITTED}", b"")

    def was_committed(self, which: CheckpointId) -> bool:
        return os.access(f"{which.name}/{_COMMITTED}", os.F_OK, dir_fd=self.folder.fd)

    def is_outdated(self, which: CheckpointId) -> bool:
        return any(self.was_committed(other) for other in self.checkpoints() if other > which)

    def prune(self, before: CheckpointId, spare: int) -> None:
        """Of the older ones, spare the newest `spare`, but none older than a committed one."""
        for which in self.checkpoints():
            if which < before and spare:
                spare = 0 if self.was_committed(which) else spare - 1
            elif which < before:
                self.folder.remove(which.name)


class LocalCopy(FolderCopy):
    """Only whole shards: one that was cut short is no damage."""

    def __init__(self, local: LocalFolder, which: CheckpointId, level: str) -> None:
        super().__init__(local.folder, which, level)
        self._stems = {shard_file(rank, "") for rank in local.ranks_held(which)}

    def read(self, file: manifest.File, start: int, room: memoryview) -> None:
        if file.name.partition(".")[0] + "." not in self._stems:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        super().read(file, start, room)
