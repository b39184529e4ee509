"""A node-local folder: copies of the shards of this node's ranks, and of their partners'.

It is laid out like a checkpoint folder, but has no manifests. A shard is whole once its record is
there, and a checkpoint is whole if each rank's shard is on some node.
"""

import contextlib

from moorage.checkpoint import commit, manifest
from moorage.checkpoint.direct import DirectFile
from moorage.checkpoint.folder import RECORDS, CheckpointId, Folder
from moorage.checkpoint.manifest import DamagedError, Manifest

_COMMITTED = "committed"
# The save before this one may be under way, so the one before that may be the newest whole one.
_SPARE = 2


class LocalFolder:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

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
        self.folder.remove(f"{which.name}/{RECORDS}/{rank}.json")

    def ranks_held(self, which: CheckpointId) -> set[int]:
        names = (
            name.removesuffix(".json") for name in self.folder.names(f"{which.name}/{RECORDS}")
        )
        return {int(name) for name in names if name.isdecimal()}

    def record(self, which: CheckpointId, rank: int) -> Manifest | None:
        try:
            return manifest.decode(self.folder.read(f"{which.name}/{RECORDS}/{rank}.json"))
        except (OSError, DamagedError):
            return None

    def note_committed(self, which: CheckpointId) -> None:
        """If it is ever missing from the shared folder, someone has removed it on purpose."""
        with contextlib.suppress(OSError):
            self.folder.write(f"{which.name}/{_COMMITTED}", b"")

    def was_committed(self, which: CheckpointId) -> bool:
        return self.folder.exists(f"{which.name}/{_COMMITTED}")

    def prune(self, before: CheckpointId, spare: int) -> None:
        """Of the older ones, spare the newest `spare`, but none older than a committed one."""
        for which in self.folder.checkpoints():
            if which < before and spare:
                spare = 0 if self.was_committed(which) else spare - 1
            elif which < before:
                self.folder.remove(which.name)
