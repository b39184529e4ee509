"""Delete the checkpoints that `keep` newer, good ones have replaced."""

import contextlib
import os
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
    """Delete our files from what was retired to `home`, and hand anything else back."""
    for name in folder.names(home):
        if not name.startswith("checkpoint-"):
            continue
        path = f"{home}/{name}"
        with contextlib.suppress(OSError):
            # Fails for a link or a file with such a name: someone else put that there.
            os.close(folder.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            for entry in folder.names(path):
                if entry in (MANIFEST, RECORDS) or SHARD_FILE.fullmatch(entry):
                    folder.remove(f"{path}/{entry}")
            os.rmdir(path, dir_fd=folder.fd)
        with contextlib.suppress(FileNotFoundError):
            folder.rename(path, f"left-from-{name}")
