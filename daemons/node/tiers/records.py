"""The files in RUN_DIR/tiers: steps, from slurm_plugins/spank/tier.c, and each job's standing."""

import logging
import os
import re
from pathlib import Path

import msgspec

from moorage.daemons.node import processes
from moorage.daemons.node.tiers.orders import Step
from moorage.policies.tiers import Class
from moorage.protocol.cluster import Migrations

log = logging.getLogger(__name__)


class Input(msgspec.Struct, frozen=True):
    """What is held for a job, with the rights of the task that named it."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    kind: Class
    path: bytes


class Use(msgspec.Struct):
    """By one class of one job."""

    # When it was largest: each tier's bytes.
    peak: tuple[int, ...] = ()
    most_bytes: int = 0
    peak_swapped_bytes: int = 0
    migrations: Migrations = Migrations()


class Standing(msgspec.Struct):
    """Kept so that a restarted daemon counts on, and holds the same inputs."""

    uses: dict[Class, Use] = {}
    inputs: list[Input] = []


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(0o700, exist_ok=True)

    def steps(self) -> tuple[Step, ...]:
        found = []
        for name in sorted(os.listdir(self._folder)):
            if not (match := re.fullmatch(r"(\d+)\.\d+", name)):
                continue
            try:
                step = msgspec.json.decode((self._folder / name).read_bytes(), type=Step)
            except (OSError, msgspec.MsgspecError):
                continue
            if processes.is_stepd(step.stepd):
                found.append(msgspec.structs.replace(step, job=int(match[1])))
        return tuple(found)

    def jobs(self) -> set[int]:
        names = (name.partition(".")[0] for name in os.listdir(self._folder))
        return {int(name) for name in names if name.isdecimal()}

    def standing(self, job: int) -> Standing:
        try:
            return msgspec.json.decode((self._folder / f"{job}.json").read_bytes(), type=Standing)
        except (OSError, msgspec.MsgspecError):
            return Standing()

    def keep(self, job: int, standing: Standing, summary: str) -> None:
        draft = self._folder / "draft"
        try:
            for name, text in (
                ("json", msgspec.json.encode(standing)),
                ("summary", summary.encode()),
            ):
                draft.write_bytes(text)
                draft.replace(self._folder / f"{job}.{name}")
        except OSError as error:
            log.debug("cannot write %s: %s", draft, error)

    def sweep(self, job: int) -> None:
        for path in self._folder.glob(f"{job}.*"):
            path.unlink(missing_ok=True)
