"""Spreads replays over the ranks of an MPI launch. Without one, this process does them all."""

import os
import random
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from moorage.errors import BadInputError, MoorageError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Task = TypeVar("Task")
Value = TypeVar("Value")

# Set by Open MPI's mpirun, by MPICH's and Intel's, and by srun.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Ranks:
    def __init__(self) -> None:
        self._comm: Intracomm | None = None
        self.rank, self.size = 0, 1
        told = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
        launched = next((int(size) for size in told if size.isdecimal()), 1)
        if launched <= 1:
            return
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise BadInputError(
                f"it was started as {launched} tasks, which needs MPI ({error}); "
                'in a checkout, run: pip install ".[mpi]"'
            ) from None
        self._comm = MPI.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        if self.size != launched:
            raise BadInputError(
                f"it was started as {launched} tasks, but MPI joins {self.size}; "
                "use srun --mpi=pmix, or the mpirun that mpi4py was built for"
            )

    def from_first(self, make: Callable[[], Value]) -> Value:
        """The first rank makes it, and all get it."""
        if self._comm is None:
            return make()
        made: Value | MoorageError = self._comm.bcast(self._try(make) if not self.rank else None)
        return self._unless_failed(made)

    def map(
        self,
        work: Callable[[Task, Callable[[float], None]], Value],
        tasks: Sequence[Task],
        progress: Callable[[float], None],
    ) -> dict[Task, Value]:
        """All get every result. `work` is given a task, and a function to tell its progress to."""
        # Neighbouring tasks differ by policy, so dealt in order one rank gets the slow ones.
        mine = random.Random(0).sample(tasks, len(tasks))[self.rank :: self.size]

        def share() -> dict[Task, Value]:
            results: dict[Task, Value] = {}
            for task in mine:
                results[task] = work(task, lambda part: progress((len(results) + part) / len(mine)))
                progress(len(results) / len(mine))
            return results

        if self._comm is None:
            return share()
        shares = map(self._unless_failed, self._comm.allgather(self._try(share)))
        return {task: result for results in shares for task, result in results.items()}

    def _try(self, make: Callable[[], Value]) -> Value | MoorageError:
        assert self._comm is not None
        try:
            return make()
        except MoorageError as error:
            return error
        except BaseException:
            # The others would wait for this rank for ever.
            traceback.print_exc()
            self._comm.Abort(1)

    def _unless_failed(self, made: Value | MoorageError) -> Value:
        if not isinstance(made, MoorageError):
            return made
        if self.rank:
            # The first rank says it once, and its status is the launch's.
            raise SystemExit(0)
        raise made
