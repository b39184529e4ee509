"""Delete the checkpoints that `keep` newer, good ones have replaced."""

import contextlib
import os
import stat
from collections.abc import Collection

from moorage.checkpoint import manifest
from moorage.checkpoint.folder import (
    MANIFEST,
    RECORDS,
    SHARD_FILE,
    CheckpointId,
    Folder,
    attempt_path,
)


def retire(folder: Folder, newest: CheckpointId, keep: int, damaged: Collection[str]) -> None:
    """Move old checkpoints into the attempt's directory, which a fenced attempt no longer has."""
    good = 1
    for which in folder.checkpoints():
        if which >= newest:
            continue
        try:
            whole = _looks_whole(folder, which) and which.name not in damaged
        except manifest.NewerFormatError:
            continue
        if good < keep:
            good += whole
        else:
            folder.rename(which.name, f"{attempt_path(newest.attempt)}/{which.name}")


def _looks_whole(folder: Folder, which: CheckpointId) -> bool:
    """As far as can be told without reading the data."""
    try:
        shards = manifest.decode(folder.read(f"{which.name}/{MANIFEST}")).shards
        return all(
            folder.stat(f"{which.name}/{file.name}").st_size == file.size_bytes
            for shard in shards
            for file in shard.files
        )
    except manifest.NewerFormatError:
        raise
    except (OSError, manifest.DamagedError):
        return False


def delete_retired(folder: Folder, home: str) -> None:
    """Delete what was retired to `home`, but hand back any files in it that are not ours."""
    for name in folder.names(home):
        if not name.startswith("checkpoint-"):
            continue
        path = f"{home}/{name}"
        with contextlib.suppress(FileNotFoundError):  # Another rank's flusher was quicker.
            # A link with such a name is someone else's, and so is all that it leads to.
            if stat.S_ISDIR(os.lstat(path, dir_fd=folder.fd).st_mode):
                entries = folder.names(path)
                if all(map(_is_ours, entries)):
                    folder.remove(path)
                    continue
                for entry in filter(_is_ours, entries):
                    folder.remove(f"{path}/{entry}")
            back = f"left-from-{name}"
            while back in folder.names("."):
                back += "+"
            folder.rename(path, back)


def _is_ours(entry: str) -> bool:
    # NFS renames a deleted file that a reader still has open.
    ours = entry in (MANIFEST, RECORDS) or entry.startswith(".nfs")
    return ours or bool(SHARD_FILE.fullmatch(entry))
