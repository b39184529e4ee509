"""The demo's jobs, and the batch scripts that run them."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

NODES = 8
STEP_S = 0.25
SAVE_EVERY = 40
# Half way between two checkpoints, which is where an urgent job finds a job on average.
URGENT_AT_STEP = 60
DEADLINE_S = 30
GATE = "gate"


@dataclass(frozen=True)
class Task:
    """A job of the workload, whatever id a cluster gives it."""

    name: str
    about: str
    program: str
    nodes: int
    steps: int
    minutes: int
    checkpoints: bool = False
    launcher: str = ""

    @property
    def enters_by_srun(self) -> bool:
        """Else its whole script runs in the image, so that the urgent job's start counts that."""
        return bool(self.launcher) and self != URGENT


@dataclass(frozen=True)
class Container:
    """How jobs enter the workload image: by Moorage's flags, or by the runtime's own command."""

    flags: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()


# These fill the cluster.
BATCH = (
    Task("train", "PyTorch", "train", 1, 100, 60, checkpoints=True),
    Task("solver", "mpi4py", "solver", 3, 100, 60, checkpoints=True, launcher="srun --mpi=pmix"),
    Task("sample-a", "cannot save", "sample", 2, 100, 60, launcher="srun --mpi=none"),
    Task("sample-b", "cannot save", "sample", 1, 100, 60),
    Task("sample-c", "cannot save", "sample", 1, 100, 60),
)
# These are short enough to take any node that comes free.
BACKFILL = (
    Task("short-a", "backfill", "sample", 1, 8, 5),
    Task("short-b", "backfill", "sample", 1, 8, 5),
)
URGENT = Task("urgent", "urgent", "sample", 4, 16, 5, launcher="srun --mpi=none")


def script(task: Task, folder: Path, *, paced: bool, container: Container | None = None) -> str:
    """It is the same on both clusters, but for how it enters an image."""
    python = "python" if container else shlex.quote(sys.executable)
    command = f"{python} -P -m moorage.demo.jobs.{task.program} {task.name}.log"
    command += f" --steps={task.steps}"
    if task.checkpoints:
        command += f" --save-every={SAVE_EVERY}"
    if paced:
        command += f" --step-s={STEP_S} --gate={GATE}"
    if not container:
        command = f"{task.launcher} {command}"
    elif task.enters_by_srun:
        command = f"{task.launcher} {shlex.join(container.flags + container.wrapper)} {command}"
    body = f"""echo "$(date +%s.%N) start" >>{task.name}.log

# All the nodes share a few cores: one thread a task, and no spinning while MPI waits.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 OMPI_MCA_mpi_yield_when_idle=1
export TMPDIR={folder}
exec {command.strip()}
"""
    if container and container.wrapper and not task.enters_by_srun:
        body = f"exec {shlex.join([*container.wrapper, '/bin/sh', '-c', body])}\n"
    return f"""#!/bin/sh
#SBATCH --job-name={task.name} --nodes={task.nodes} --time={task.minutes}
#SBATCH --chdir={folder} --output={task.name}.out --open-mode=append --requeue
{body}"""
