"""The files in RUN_DIR/gpus: steps, from slurm_plugins/spank/share.c, and what jobs have used."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import msgspec

from moorage.daemons.node import processes
from moorage.daemons.node.folder import BATCH_STEP, Attempt
from moorage.policies.cluster import Share
from moorage.slurm.request import parse_share

# An allocation's next step counts on from what its last one used.
_KEEP_S = 3600


class Step(msgspec.Struct, frozen=True):
    uid: int
    stepd: int
    restarts: int
    nodes: int
    is_first_node: bool
    # The job's record in its admin_comment, and what it holds on this node, in Slurm's words.
    request: str
    shards: str
    id: int = 0

    @property
    def is_batch(self) -> bool:
        return self.id == BATCH_STEP

    @property
    def share(self) -> Share | None:
        return parse_share(self.request)

    @property
    def gpu(self) -> int | None:
        """Slurm's number for it."""
        if not (found := re.search(r"\bshard[^(,]*\(([^)]*)\)", self.shards)):
            return None
        if named := re.match(r"IDX:(\d+)", found[1]):
            return int(named[1])
        counts = (count.partition("/")[0] for count in found[1].split(","))
        return next((i for i, count in enumerate(counts) if count.isdecimal() and int(count)), None)


class Use(msgspec.Struct):
    """Of one attempt, kept so that a restarted daemon counts on."""

    peak_bytes: int = 0
    # Of a job that leases: the most that it used between steps, and how long it was kept waiting.
    rest_bytes: int = 0
    waited_s: float = 0
    paused_s: float = 0
    ran_out: bool = False
    greeted: bool = False
    ended: bool = False
    # The means that are in its environment, and whether the driver has a limit for it.
    means: list[str] = []
    limited: bool = False
    # Under MPS, the most that one process can have.
    cap_bytes: int | None = None


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(0o700, exist_ok=True)

    def steps(self) -> dict[Attempt, list[Step]]:
        found = defaultdict(list)
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if (match := re.fullmatch(r"(\d+)\.(\d+)", name)) and (step := self._step(name)):
                    step = msgspec.structs.replace(step, id=int(match[2]))
                    found[int(match[1]), step.restarts].append(step)
        return found

    def use(self, attempt: Attempt) -> Use:
        try:
            return msgspec.json.decode(self._path(attempt).read_bytes(), type=Use)
        except (OSError, msgspec.MsgspecError):
            return Use()

    def keep(self, attempt: Attempt, use: Use) -> None:
        draft = self._folder / "draft"
        with contextlib.suppress(OSError):
            draft.write_bytes(msgspec.json.encode(use))
            draft.replace(self._path(attempt))

    def sweep(self, running: Collection[Attempt]) -> None:
        jobs = {str(job) for job, _ in running}
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                is_old = path.stat().st_mtime < time.time() - _KEEP_S
                if is_old and path.name.partition(".")[0] not in jobs:
                    path.unlink()

    def _step(self, name: str) -> Step | None:
        try:
            step = msgspec.json.decode((self._folder / name).read_bytes(), type=Step)
        except (OSError, msgspec.MsgspecError):
            return None
        return step if step.share and processes.is_stepd(step.stepd) else None

    def _path(self, attempt: Attempt) -> Path:
        return self._folder / "{}.{}.json".format(*attempt)
