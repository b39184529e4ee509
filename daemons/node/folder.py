"""The files that the node daemon shares with the SPANK plugin, in one job attempt's folder.

Only root writes here. The job's user owns two stamps, of which only the times are read.
"""

import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from moorage.daemons import audit
from moorage.daemons.node import processes
from moorage.units import printable

log = logging.getLogger(__name__)

BATCH_STEP = 0xFFFFFFFB
# What fits in the guard's buffers.
_MAX_STEPS_LISTED = 40
_MAX_LINE = 900

Attempt = tuple[int, int]


class _Header(msgspec.Struct, tag="step"):
    uid: int
    pid: int
    signal: str


class _Task(msgspec.Struct, tag="task"):
    pid: int


class _Exit(msgspec.Struct, tag="exit"):
    pid: int
    status: int


_LINE: msgspec.json.Decoder[_Header | _Task | _Exit] = msgspec.json.Decoder(_Header | _Task | _Exit)


@dataclass
class Step:
    id: int
    uid: int
    # slurmstepd's pid.
    pid: int
    signal: str
    # Each task's pid, and its wait status once slurmstepd has reaped it.
    tasks: dict[int, int | None] = field(default_factory=dict)

    def exit_statuses(self) -> list[int | None]:
        """None for a task that still runs. While one exit is held, later ones stay zombies."""
        return [
            processes.zombie_status(pid) if status is None else status
            for pid, status in self.tasks.items()
        ]


def attempts_in(jobs_dir: Path) -> Iterator[Attempt]:
    for name in os.listdir(jobs_dir):
        if match := re.fullmatch(r"(\d+)\.(\d+)", name):
            yield int(match[1]), int(match[2])


class JobFolder:
    def __init__(self, jobs_dir: Path, attempt: Attempt) -> None:
        self.path = jobs_dir / "{}.{}".format(*attempt)
        self._attempt = attempt

    def steps(self) -> dict[int, Step]:
        """The steps whose slurmstepd is alive."""
        steps = (_read_step(path) for path in self.path.glob("step.*"))
        return {step.id: step for step in steps if step and processes.is_stepd(step.pid)}

    def saved_at(self) -> float | None:
        return self._touched_at("saved")

    def finished(self) -> bool:
        return self._touched_at("finished") is not None

    def write_mark(
        self, held: set[int], catch_until: float, wait_until: float, fallback: str, farewell: str
    ) -> None:
        """In the format that slurm_plugins/spank/guard.c reads."""
        listed = "," + "".join(f"{step}," for step in sorted(held))
        steps = "all" if len(held) > _MAX_STEPS_LISTED else listed
        # Rounded down, so that a job which has gone back to work and finished is not caught.
        times = f"{math.floor(catch_until)} {math.ceil(wait_until)}"
        self._write("mark", f"1 {steps} {times} {fallback}\n{printable(farewell, _MAX_LINE)}")

    def write_notice(self, reason: str, deadline: float) -> None:
        notice = {"reason": reason, "deadline": int(deadline)}
        self._write("notice.json", msgspec.json.encode(notice).decode() + "\n", mode=0o644)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sweep(self) -> None:
        try:
            for name in os.listdir(self.path):
                self.remove(name)
            self.path.rmdir()
        except OSError as error:
            log.debug("cannot sweep %s: %s", self.path, error)

    def _touched_at(self, name: str) -> float | None:
        try:
            stamp = os.lstat(self.path / name)
        except FileNotFoundError:
            return None
        # The owner can set the modification time to anything, but not the change time.
        return stamp.st_ctime if stamp.st_mtime else None

    def _write(self, name: str, text: str, mode: int = 0o600) -> None:
        draft = self.path / f"{name}.new"
        try:
            self.path.mkdir(mode=0o711, exist_ok=True)
            with open(draft, "w", encoding="utf-8") as file:
                os.fchmod(file.fileno(), mode)
                file.write(text)
            draft.replace(self.path / name)
        except OSError as error:
            log.error("cannot write %s: %s", self.path / name, error.strerror)
            audit.record(
                "mark",
                "the planner's order",
                outcome="failed",
                fold=True,
                job=str(self._attempt[0]),
                restarts=self._attempt[1],
                error=f"cannot write {name}: {error.strerror}",
            )


def _read_step(path: Path) -> Step | None:
    try:
        # What follows the last newline is still being written.
        header, *lines = map(_LINE.decode, path.read_bytes().split(b"\n")[:-1])
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
    if not isinstance(header, _Header):
        return None
    step = Step(int(path.suffix[1:]), header.uid, header.pid, header.signal)
    for line in lines:
        step.tasks[line.pid] = line.status if isinstance(line, _Exit) else None
    return step
