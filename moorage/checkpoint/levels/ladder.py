"""The levels in front of the shared folder: memory, the node's disk, and a partner node's."""

import functools
import os
import socket

import xxhash

from moorage.checkpoint.background import Background
from moorage.checkpoint.capture.link import FlusherLink
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.copies import LOCAL, PARTNER, Copy
from moorage.checkpoint.folder import CheckpointId
from moorage.checkpoint.levels import rescue, shipping
from moorage.checkpoint.levels.local import LocalCopy, LocalFolder
from moorage.checkpoint.levels.memory import MemoryCopy
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import Manifest
from moorage.checkpoint.ranks import Ranks
from moorage.errors import CheckpointError
from moorage.policies.partners import Trip, partner_trips
from moorage.units import printable


class Ladder:
    """`ranks` is a channel for this alone, or None if no rank has a node-local folder."""

    def __init__(self, ranks: Ranks | None, path: str | None, *, partner: bool) -> None:
        self.ranks, self._path = ranks, path
        self.local: LocalFolder | None = None
        self._trips = partner_trips(_nodes_of(ranks)) if ranks and partner else []
        if ranks and partner and not self._trips and ranks.rank == 0:
            say("partner=True, but all ranks are on one node, so no partner copy is made")
        self._shipper = Background("partner") if self._trips else None
        self._fault: str | None = None

    def open(self, identity: str) -> None:
        """A node whose disk is broken goes on without it."""
        if self._path and identity and not self.local:
            try:
                self.local = LocalFolder.at(self._path, identity)
            except OSError as error:
                say(f"cannot use {printable(self._path)}: {error.strerror}; no local copy is made")

    def send_to_partner(self, save: Save) -> None:
        """In the background, once the shard is on this node's disk. Collective."""
        if self._shipper:
            self._shipper.submit(functools.partial(self._ship, save))

    def _ship(self, save: Save) -> None:
        assert self.ranks
        save.staged.wait()
        try:
            fault = next(iter(shipping.ship(self.ranks, self.local, save.which, self._trips)), None)
        except CheckpointError as error:
            fault = f"here: {error}"
        if self.local and self.local.is_outdated(save.which):
            # A later commit has pruned it, maybe from under this copy.
            self.local.folder.remove(save.which.name)
            return
        if fault and not self._fault:
            say(f"step {save.step} has no partner copy {printable(fault, 500)}")
        self._fault = fault

    def finish_sending(self, timeout_s: float | None = None) -> bool:
        return not self._shipper or self._shipper.drain(timeout_s)

    def nearer(self, link: FlusherLink | None, found: Manifest) -> list[Copy]:
        """Collective."""
        copies: list[Copy] = [MemoryCopy(link, found)] if link and link.is_open else []
        which = CheckpointId(found.attempt, found.sequence)
        level = PARTNER if self._fetch_own_shard(which, found.ranks) else LOCAL
        return [*copies, LocalCopy(self.local, which, level)] if self.local else copies

    def _fetch_own_shard(self, which: CheckpointId, shards: int) -> bool:
        if not (ranks := self.ranks) or not self._trips or shards != ranks.size:
            return False
        holders = rescue.holders(ranks, self.local, which)
        trips = [Trip(s, at, s) for s, at in enumerate(holders) if at is not None and at != s]
        for fault in shipping.ship(ranks, self.local, which, trips):
            say(f"cannot fetch the partner copy of {which.name} {printable(fault, 500)}")
        return any(trip.receiver == ranks.rank for trip in trips)

    def close(self, timeout_s: float) -> None:
        if self._shipper:
            self._shipper.close(timeout_s)
        if self.local:
            self.local.folder.close()


def _nodes_of(ranks: Ranks) -> list[int]:
    # One host may run several slurmds, and containers may share a host name.
    here = f"{socket.gethostname()} {os.environ.get('SLURMD_NODENAME', '')}"
    mine = xxhash.xxh3_64_intdigest(os.fsencode(here)) >> 1
    return ranks.largest([mine if rank == ranks.rank else 0 for rank in range(ranks.size)])
