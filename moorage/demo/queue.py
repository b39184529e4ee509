"""Submits the demo's jobs to one sandbox, and follows them in Slurm and in their logs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.demo import logs, workload
from moorage.demo.workload import Container, Task
from moorage.errors import MoorageError
from moorage.policies.cluster import Job
from moorage.protocol.job import DIRECTORY_VARIABLE
from moorage.sandbox.cluster import Sandbox
from moorage.slurm.commands import Commands
from moorage.slurm.queries import Queries
from moorage.units import printable

_HEALTHY = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED", "COMPLETED"}
# Longer than any job takes to load on a crowded machine.
_STALLED_S = 120


@dataclass(frozen=True)
class Entry:
    """One job, as last seen."""

    task: Task
    job: Job
    log: logs.Log
    submitted_at: float

    @property
    def is_done(self) -> bool:
        return self.job.state == "COMPLETED"


class Queue:
    def __init__(self, sandbox: Sandbox, name: str, container: Container | None = None) -> None:
        # Under the sandbox's own short path, which needs no quoting in a script.
        self.folder = sandbox.layout.path(name)
        self.folder.mkdir()
        self.commands = Commands(sandbox.environment())
        self.entries: dict[str, Entry] = {}
        self._queries = Queries(self.commands)
        self._sandbox, self._container = sandbox, container

    def submit(self, task: Task, flags: Sequence[str] = (), *, paced: bool = True) -> None:
        script = self._file(task, "sh")
        container = self._container
        script.write_text(workload.script(task, self.folder, paced=paced, container=container))
        if container and not task.enters_by_srun:
            flags = [*flags, *container.flags]
        commands, checkpoints = self.commands, str(self._file(task, "ckpt"))
        if task.checkpoints and self._sandbox.layout.with_moorage:
            flags = [*flags, f"--ckpt-dir={checkpoints}"]
        elif task.checkpoints:
            # Slurm alone has no such flag. With --export it would start a login shell first.
            commands = Commands({**self._sandbox.environment(), DIRECTORY_VARIABLE: checkpoints})
        submitted_at = time.time()
        job_id = commands.run("sbatch", "--parsable", *flags, str(script)).strip()
        self.entries[task.name] = Entry(
            task, Job(job_id, state="PENDING"), logs.Log(), submitted_at
        )

    def refresh(self) -> None:
        """Raises if a job has failed, or if none moves any more."""
        queued = self._queries.jobs()
        for name, old in self.entries.items():
            if old.is_done:
                continue
            job = queued.get(old.job.id) or self._queries.job(old.job.id) or old.job
            if job.state not in _HEALTHY:
                said = " | ".join(self.output(old.task).strip().splitlines()[-3:])
                raise MoorageError(f"job {name} ended as {job.state}: {printable(said, 600)}")
            log = logs.read(self._file(old.task, "log"))
            self.entries[name] = Entry(old.task, job, log, old.submitted_at)
        moved_at = max(max(e.submitted_at, e.log.written_at) for e in self.entries.values())
        if time.time() - moved_at > _STALLED_S:
            stuck = ", ".join(
                f"{name} is {entry.job.state} ({entry.job.reason})"
                for name, entry in self.entries.items()
                if not entry.is_done
            )
            raise MoorageError(f"no job has moved for {_STALLED_S} s: {stuck}")

    def is_done(self) -> bool:
        return all(entry.is_done for entry in self.entries.values())

    def output(self, task: Task) -> str:
        path = self._file(task, "out")
        return path.read_text(errors="replace") if path.exists() else ""

    def places(self, task: Task) -> list[str]:
        """Where each task of each attempt ran."""
        path = self._file(task, "places")
        return path.read_text().splitlines() if path.exists() else []

    def _file(self, task: Task, suffix: str) -> Path:
        return self.folder / f"{task.name}.{suffix}"
