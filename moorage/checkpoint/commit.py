"""From each rank's record to a committed checkpoint, or to an abandoned one.

A draft lies in its attempt's directory, and one rename out of there commits it. Fencing takes
that directory away, so a fenced attempt's rename can only fail.
"""

import contextlib

import msgspec

from moorage.checkpoint import manifest
from moorage.checkpoint.folder import MANIFEST, RECORDS, CheckpointId, Folder, attempt_path
from moorage.checkpoint.manifest import Manifest

FENCED = "another job has taken over the folder, or the folder was removed"


def start_draft(folder: Folder, draft: str) -> None:
    folder.make_directory(draft)
    folder.make_directory(f"{draft}/{RECORDS}")


def publish_record(folder: Folder, draft: str, record: Manifest) -> None:
    """Say that one rank's files are synced. A record that a crash tears fails its checksum."""
    stem = f"{draft}/{RECORDS}/{record.shards[0].rank}"
    folder.write(f"{stem}.partial", manifest.encode(record))
    folder.rename(f"{stem}.partial", f"{stem}.json")


def has_record(folder: Folder, which: CheckpointId, rank: int) -> bool:
    return folder.exists(f"{which.draft}/{RECORDS}/{rank}.json")


def join_records(folder: Folder, draft: str, ranks: int) -> Manifest:
    parts = [manifest.decode(folder.read(f"{draft}/{RECORDS}/{n}.json")) for n in range(ranks)]
    return msgspec.structs.replace(parts[0], shards=[part.shards[0] for part in parts])


def try_commit(
    folder: Folder, which: CheckpointId, ranks: int, committer: str, draft: str | None = None
) -> bool:
    """Commit if all the records are there. True for the one caller whose rename did it."""
    draft = draft or which.draft
    records = f"{draft}/{RECORDS}"
    if not {f"{rank}.json" for rank in range(ranks)} <= set(folder.names(records)):
        return False
    try:
        whole = join_records(folder, draft, ranks)
        partial = f"{records}/manifest-{committer}.partial"
        folder.write(partial, manifest.encode(whole), sync=True)
        folder.rename(partial, f"{draft}/{MANIFEST}")
        folder.sync(draft)
        folder.rename(draft, which.name)
    except FileNotFoundError:
        return False  # Someone else committed it, abandoned it or fenced its attempt.
    folder.sync()
    folder.remove(f"{which.name}/{RECORDS}")
    return True


def is_committed(folder: Folder, which: CheckpointId) -> bool:
    # A listing, since NFS remembers for many seconds that a name was not there.
    if which.name not in folder.names("."):
        return False
    # The committer may be between its rename and its own sync.
    folder.sync()
    return True


def abandon(folder: Folder, which: CheckpointId, reason: str) -> None:
    """Give the draft's space back, and tell the other ranks to stop waiting for it."""

    def tell() -> None:
        with contextlib.suppress(OSError):
            if not failure(folder, which):
                folder.write(f"{which.draft}.failed", reason.encode(errors="replace"))

    tell()
    # Renamed first: files must never vanish from a draft that is being committed.
    abandoned = f"{which.draft}.abandoned"
    folder.remove(abandoned)
    with contextlib.suppress(OSError):
        folder.rename(which.draft, abandoned)
    folder.remove(abandoned)
    tell()  # On a full disk there is room only now.


def failure(folder: Folder, which: CheckpointId) -> str | None:
    """Why the draft will never be committed, if that is known. The reason may be empty."""
    try:
        return folder.read(f"{which.draft}.failed").decode(errors="replace")
    except FileNotFoundError:
        return None if folder.exists(attempt_path(which.attempt)) else FENCED


def sweep(folder: Folder, before: CheckpointId) -> None:
    """Remove what this attempt's earlier saves, settled on all ranks, have left behind."""
    home = attempt_path(before.attempt)
    for name in folder.names(home):
        sequence = name.partition(".")[0]
        if sequence.isdecimal() and int(sequence) < before.sequence:
            folder.remove(f"{home}/{name}")
