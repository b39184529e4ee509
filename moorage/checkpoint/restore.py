"""Find the newest checkpoint that is whole on every rank, and fill the state from it."""

import contextlib

from moorage.checkpoint.agreement import Agreement, Call
from moorage.checkpoint.folder import CheckpointId, Folder
from moorage.checkpoint.manifest import DamagedError
from moorage.checkpoint.reader import ShardReader, none_is_whole, read_manifest, warn_of_fallback
from moorage.checkpoint.refill import plan_refill
from moorage.errors import CheckpointError


def restore_newest(
    folder: Folder, directory: str, agreement: Agreement, state: object
) -> tuple[int, list[str]]:
    """The saved step, 0 if there is no checkpoint, and the names of those that were skipped."""
    faults: dict[str, str] = {}
    while which := _next_candidate(folder, agreement, faults):
        with contextlib.ExitStack() as stack:
            fault = ""
            with agreement.meeting(Call.RESTORE) as ballot:
                try:
                    found = read_manifest(folder, which)
                    if found.ranks != agreement.size:
                        raise CheckpointError(
                            f"{which.name} in {directory} was saved by {found.ranks} rank(s), and "
                            f"this job has {agreement.size}; run it with {found.ranks}"
                        )
                    reader = ShardReader(folder, which, found, agreement.rank)
                    stack.callback(reader.close)
                except DamagedError as error:
                    fault = str(error)
                ballot.votes = [agreement.badge if fault else 0]
            if ballot.votes[0]:
                faults[which.name] = agreement.hear(ballot.votes[0], fault)
                continue
            if agreement.rank == 0:
                warn_of_fallback(directory, faults, found.step)
            with agreement.meeting(Call.RESTORE):
                refill = plan_refill(state, reader)
            with agreement.meeting(Call.RESTORE):
                refill()
            return found.step, list(faults)
    if faults:
        raise none_is_whole(directory, faults)
    return 0, []


def _next_candidate(
    folder: Folder, agreement: Agreement, faults: dict[str, str]
) -> CheckpointId | None:
    """Rank 0 alone lists the folder: other nodes' listings may be stale."""
    with agreement.meeting(Call.RESTORE) as ballot:
        listed = folder.checkpoints() if agreement.rank == 0 else []
        ballot.votes = list(next((c for c in listed if c.name not in faults), (0, 0)))
    return CheckpointId(*ballot.votes) if any(ballot.votes) else None
