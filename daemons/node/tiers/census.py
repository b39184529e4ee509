"""The processes whose memory is placed, and what is to be said of each job."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from moorage.daemons.node import processes
from moorage.daemons.node.tiers import members
from moorage.daemons.node.tiers.orders import Holder, Moved, Orders, Step
from moorage.daemons.node.tiers.space import Space
from moorage.policies.placement import Move
from moorage.policies.tiers import Class, Tiers
from moorage.protocol.cluster import Migrations, TierReport

# Smaller processes stay where their policy put them.
_LEAST_KB = 16 << 10
_MOST_A_STEP = 1024


class Census:
    def __init__(self) -> None:
        self.spaces: list[Space] = []
        self.fault = ""
        self._cgroups: dict[Step, Path | None] = {}
        self._migrations: defaultdict[tuple[int, Class], Migrations] = defaultdict(Migrations)
        self._moved: Counter[tuple[int, str, int]] = Counter()

    def take(self, orders: Orders) -> None:
        self._cgroups = {step: members.cgroup_of(step.stepd) for step in orders.steps}
        known = {(space.pid, space.owner): space for space in self.spaces}
        wanted: list[tuple[int, Step | Holder]] = [
            (pid, step)
            for step, cgroup in self._cgroups.items()
            for pid in sorted(members.pids_of(step.stepd, cgroup))[:_MOST_A_STEP]
        ]
        # A file is placed for the most sensitive of its jobs.
        by_class = sorted(orders.holders, key=lambda each: get_args(Class).index(each.kind))
        wanted += [(holder.pid, holder) for holder in by_class]
        held: Counter[bytes] = Counter()
        self.spaces, self.fault = [], ""
        for pid, owner in wanted:
            try:
                status = processes.status_of(pid)
                if int(status[b"Uid"][1]) != owner.uid or int(status[b"VmRSS"][0]) < _LEAST_KB:
                    continue
                space = known.get((pid, owner))
                if space is None or space.started != processes.started(pid):
                    space = Space(pid, owner)
                space.refresh(status, orders.tiers, held)
            except (FileNotFoundError, ProcessLookupError, KeyError):
                continue
            except OSError as error:
                self.fault = f"cannot look at jobs' memory: {error.strerror}"
                continue
            self.spaces.append(space)

    def has_one_settled(self) -> bool:
        """A cheap look at whether a process has finished filling its memory."""
        growing = [space for space in self.spaces if space.growing and space.is_measured]
        for space in growing:
            with contextlib.suppress(OSError, KeyError):
                space.weigh(processes.status_of(space.pid))
        return not all(space.growing for space in growing)

    def count(self, space: Space, move: Move, migrations: Migrations) -> None:
        self._migrations[space.owner.job, self._kind_of(space.owner)] += migrations
        if size_bytes := migrations.promoted + migrations.demoted:
            self._moved[space.owner.job, move.reason, move.target] += size_bytes

    def intend(self, moves: Sequence[Move]) -> None:
        """While only observing, each plan stands in place of the last."""
        self._moved.clear()
        for move in moves:
            job = self.spaces[move.occupant].owner.job
            self._moved[job, move.reason, move.target] += move.size_bytes

    def reports(self, tiers: Tiers) -> tuple[tuple[TierReport, ...], tuple[Moved, ...]]:
        """Migrations are told once."""
        sizes: defaultdict[tuple[int, Class], Counter[int]] = defaultdict(Counter)
        swapped: Counter[tuple[int, Class]] = Counter()
        for step, cgroup in self._cgroups.items():
            spaces = [space for space in self.spaces if space.owner == step]
            counted = members.bytes_by_node(cgroup)
            for part in (
                (space.bytes_by_node() for space in spaces) if counted is None else [counted]
            ):
                sizes[step.job, step.kind] += part
            swapped[step.job, step.kind] += sum(space.swapped_bytes for space in spaces)
        reports = []
        for key in sorted({*swapped, *self._migrations}):
            by_tier = tuple(sum(sizes[key][node] for node in nodes) for nodes in tiers.levels)
            other_bytes = sizes[key].total() - sum(by_tier)
            migrations = self._migrations.pop(key, Migrations())
            reports.append(TierReport(*key, by_tier, other_bytes, swapped[key], migrations))
        moved = tuple(Moved(*key, size_bytes) for key, size_bytes in self._moved.items())
        self._moved.clear()
        return tuple(reports), moved

    def _kind_of(self, owner: Step | Holder) -> Class:
        """An image has a class of its own, which is not one of its job's."""
        kinds = [step.kind for step in self._cgroups if step.job == owner.job]
        return owner.kind if owner.kind in kinds or not kinds else kinds[0]
