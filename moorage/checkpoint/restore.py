"""Find the newest checkpoint that is whole on every rank, and fill the state from it."""

import contextlib
from collections.abc import Callable, Container
from typing import NamedTuple

from moorage.checkpoint.agreement import Agreement, Call
from moorage.checkpoint.catalog import read_manifest
from moorage.checkpoint.chunks import chunks_of
from moorage.checkpoint.copies import SHARED, Copy, FolderCopy
from moorage.checkpoint.folder import CheckpointId, Folder
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import DamagedError, Manifest, NewerFormatError
from moorage.checkpoint.reader import none_is_whole, warn_of_fallback
from moorage.checkpoint.refill import Refill
from moorage.checkpoint.source import Source
from moorage.checkpoint.transfer import Transfer
from moorage.errors import CheckpointError


class Restored(NamedTuple):
    # 0 if there is no checkpoint.
    step: int
    skipped: list[str]
    # What this rank read of the checkpoint that it restored.
    bytes_by_level: dict[str, int]


class _Fault(NamedTuple):
    text: str
    is_newer: bool


def restore_newest(
    folder: Folder,
    directory: str,
    agreement: Agreement,
    state: object,
    *,
    budget_bytes: int,
    nearer: Callable[[Manifest], list[Copy]],
    mend: Callable[[CheckpointId], bool],
) -> Restored:
    """Collective, as are the calls of `nearer` and `mend`, which come outside any meeting.

    `nearer` gives the copies to try before the folder's, for each try; they are closed here.
    `mend` is asked once about a damaged checkpoint, which gets a second try if it says True.
    """
    faults: dict[str, str] = {}
    mended = set()
    while which := newest_checkpoint(folder, agreement, faults):
        with contextlib.ExitStack() as stack:
            found = _read_manifest(folder, which, agreement)
            if isinstance(found, Manifest):
                copies = [*nearer(found), FolderCopy(folder, which, SHARED)]
                for copy in copies:
                    stack.callback(copy.close)
                source = Source(which, found, copies, budget_bytes)
                outcome = _prepare(source, agreement, state, budget_bytes, stack)
                if isinstance(outcome, Refill):
                    if agreement.rank == 0:
                        warn_of_fallback(directory, faults, found.step)
                    _fill(outcome, agreement)
                    return Restored(found.step, list(faults), dict(source.chunks.bytes_by_level))
                del source
                found = outcome
        if found.is_newer or which in mended or not mend(which):
            faults[which.name] = found.text
        mended.add(which)
    if faults:
        raise none_is_whole(directory, faults)
    return Restored(0, [], {})


def newest_checkpoint(
    folder: Folder, agreement: Agreement, skipped: Container[str] = ()
) -> CheckpointId | None:
    """Rank 0 alone lists the folder: other nodes' listings may be stale."""
    with agreement.meeting(Call.RESTORE) as ballot:
        listed = folder.checkpoints() if agreement.rank == 0 else []
        ballot.votes = list(next((c for c in listed if c.name not in skipped), (0, 0)))
    return CheckpointId(*ballot.votes) if any(ballot.votes) else None


def _read_manifest(folder: Folder, which: CheckpointId, agreement: Agreement) -> Manifest | _Fault:
    fault = ""
    with agreement.meeting(Call.RESTORE) as ballot:
        try:
            found = read_manifest(folder, which)
            ballot.votes = [0, 0]
        except DamagedError as error:
            fault = str(error)
            ballot.votes = [agreement.badge, isinstance(error, NewerFormatError)]
    badge, is_newer = ballot.votes
    return _Fault(agreement.hear(badge, fault), bool(is_newer)) if badge else found


def _prepare(
    source: Source,
    agreement: Agreement,
    state: object,
    budget_bytes: int,
    stack: contextlib.ExitStack,
) -> Refill | _Fault:
    """Plan and verify. A state that does not fit is an error only if the checkpoint is whole."""
    shards = source.manifest.shards[agreement.rank :: agreement.size]
    own = chunks_of(file for shard in shards for file in shard.files)
    fault, misfit = "", None
    with agreement.meeting(Call.RESTORE) as ballot:
        try:
            refill = Refill(source, state, agreement.rank, agreement.size)
            stack.callback(refill.close)
            if source.manifest.ranks == agreement.size:
                # It needs all that it wrote but the headers. So every byte is checked by someone.
                source.transfer.also_verify(own)
            refill.prepare()
        except DamagedError as error:
            fault = str(error)
        except CheckpointError as error:
            misfit = error
        ballot.votes = [agreement.badge if fault else 0, misfit is not None]
    badge, any_misfit = ballot.votes
    if any_misfit and not badge:
        with agreement.meeting(Call.RESTORE) as ballot:
            check = Transfer(source.chunks, budget_bytes)
            check.also_verify(own)
            try:
                check.verify()
            except DamagedError as error:
                fault = str(error)
            ballot.votes = [agreement.badge if fault else 0]
        (badge,) = ballot.votes
    if badge:
        return _Fault(agreement.hear(badge, fault), is_newer=False)
    if any_misfit:
        with agreement.meeting(Call.RESTORE):
            if misfit:
                raise misfit
    return refill


def _fill(refill: Refill, agreement: Agreement) -> None:
    with agreement.meeting(Call.RESTORE):
        try:
            refill.fill()
        except DamagedError as error:
            raise CheckpointError(
                f"{refill.source.which.name} was whole, then failed as it was read again, so the "
                f"state is partly filled: {error}"
            ) from error
    for remark in refill.remarks() if agreement.rank == 0 else ():
        say(remark)
