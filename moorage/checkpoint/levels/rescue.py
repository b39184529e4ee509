"""Bring to the shared folder what only the nodes' disks hold whole.

That is a save whose job or node died before its commit, or the files of a damaged checkpoint.
"""

import xxhash

from moorage.checkpoint import commit, manifest
from moorage.checkpoint.folder import MANIFEST, RECORDS, CheckpointId, Folder, attempt_path
from moorage.checkpoint.levels.carry import Inlet, Outlet, carry
from moorage.checkpoint.levels.local import LocalFolder
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import DamagedError
from moorage.checkpoint.ranks import Ranks

# So that a checkpoint's id, or a bid with its rank, is one number to take the largest of.
_LOW = 1 << 32


def holders(ranks: Ranks, local: LocalFolder | None, which: CheckpointId) -> list[int | None]:
    """For each shard, a rank that can read it: its own if possible. Collective."""
    held = local.ranks_held(which) if local else set()
    record = next(filter(None, (local.record(which, s) for s in held)), None) if local else None
    (shards,) = ranks.largest([record.ranks if record else 0])
    if not shards:
        return []
    bids = [_bid(ranks.rank, shard) if shard in held else -1 for shard in range(shards)]
    return [None if bid < 0 else bid % _LOW for bid in ranks.largest(bids)]


def _bid(rank: int, shard: int) -> int:
    """Others' shards are spread evenly over the ranks that hold them."""
    liking = 1 << 16 if rank == shard else xxhash.xxh32_intdigest(b"%d" % shard, rank) >> 16
    return liking * _LOW + rank


class Rescue:
    """Its calls are collective, and a fault of any disk only makes them give up."""

    def __init__(
        self, ranks: Ranks, local: LocalFolder | None, folder: Folder, attempt: int
    ) -> None:
        self._ranks, self._local, self._folder = ranks, local, folder
        self._home = attempt_path(attempt)

    def commit_newest(self, committed: CheckpointId) -> None:
        """Commit the newest save after `committed` of which each shard is on some node."""
        ranks, local = self._ranks, self._local
        left = local.checkpoints() if local else []
        while True:
            (top,) = ranks.largest([left[0].attempt * _LOW + left[0].sequence if left else 0])
            if (which := CheckpointId(*divmod(top, _LOW))) <= committed:
                return
            left = [other for other in left if other < which]
            if ranks.largest([bool(local and local.was_committed(which))])[0]:
                return
            if (shards := self._gather(which, whole=True)) and self._commit(which, len(shards)):
                if local:
                    local.note_committed(which)
                return

    def mend(self, which: CheckpointId) -> bool:
        """Replace a committed checkpoint's files by the nodes' copies. True if any were."""
        if not (shards := self._gather(which, whole=False)):
            return False
        folder, draft, mended = self._folder, self._draft(which), False
        if self._ranks.rank == 0:
            try:
                if None not in shards:
                    whole = commit.join_records(folder, draft, len(shards))
                    folder.write(f"{draft}/{MANIFEST}", manifest.encode(whole), sync=True)
                for name in set(folder.names(draft)) - {RECORDS}:
                    folder.rename(f"{draft}/{name}", f"{which.name}/{name}")
                folder.sync(which.name)
                say(f"{which.name} was damaged; its files were replaced from the nodes' disks")
                mended = True
            except (OSError, DamagedError) as error:
                say(f"cannot mend {which.name} from the nodes' disks: {error}")
            folder.remove(draft)
        return bool(self._ranks.largest([mended])[0])

    def _draft(self, which: CheckpointId) -> str:
        return f"{self._home}/rescue-{which.attempt}-{which.sequence}"

    def _gather(self, which: CheckpointId, *, whole: bool) -> list[int | None]:
        """Copy the shards into a draft, and return their holders; nothing if that failed."""
        ranks, done = self._ranks, set[int]()
        while True:
            shards = holders(ranks, self._local, which)
            if not set(shards) - {None} or (whole and None in shards):
                break
            mine = {shard for shard, holder in enumerate(shards) if holder == ranks.rank} - done
            refused = False
            try:
                done.update(shard for shard in mine if self._upload(which, shard))
            except OSError as error:
                say(f"cannot copy {which.name} from this node's disk: {error.strerror}")
                refused = True
            stop, again = ranks.largest([refused, not mine <= done])
            if stop:
                break
            if not again:
                return shards
        if ranks.rank == 0:
            self._folder.remove(self._draft(which))
        return []

    def _upload(self, which: CheckpointId, shard: int) -> bool:
        """A damaged copy is disowned, so that another node's is tried."""
        local = self._local
        assert local
        try:
            if not (record := local.record(which, shard)):
                raise DamagedError(f"the record of rank {shard} is unreadable")
            inlet = Inlet(self._folder, self._draft(which), record)
            carry(record, Outlet(local.folder, which), inlet)
        except DamagedError as error:
            say(f"the local copy of {which.name} is damaged: {error}")
            local.disown(which, shard)
            return False
        return True

    def _commit(self, which: CheckpointId, shards: int) -> bool:
        done, draft = False, self._draft(which)
        if self._ranks.rank == 0:
            try:
                done = commit.try_commit(self._folder, which, shards, "restore", draft)
            except (OSError, DamagedError) as error:
                say(f"cannot commit {which.name} from the nodes' disks: {error}")
            if done:
                say(f"{which.name} was whole only on the nodes' disks, and is now durable")
            self._folder.remove(draft)
        return bool(self._ranks.largest([done])[0])
