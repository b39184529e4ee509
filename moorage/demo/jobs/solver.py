"""Solves the heat equation on a plate with mpi4py, a strip of rows to each rank."""

import hashlib

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import moorage
from moorage.demo.jobs.steps import Steps

ROWS, COLUMNS = 128, 384
# The explicit scheme is stable up to 0.25.
DIFFUSION = 0.2


def exchange_edges(comm: MPI.Intracomm, strip: NDArray[np.float64]) -> None:
    """The first and last rows are copies of the neighbours' edges."""
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    comm.Sendrecv(strip[1], dest=above, recvbuf=strip[-1], source=below)
    comm.Sendrecv(strip[-2], dest=below, recvbuf=strip[0], source=above)


def diffuse(strip: NDArray[np.float64]) -> None:
    around = strip[:-2, 1:-1] + strip[2:, 1:-1] + strip[1:-1, :-2] + strip[1:-1, 2:]
    strip[1:-1, 1:-1] += DIFFUSION * (around - 4 * strip[1:-1, 1:-1])


def main() -> None:
    steps = Steps()
    comm = MPI.COMM_WORLD
    strip = np.random.default_rng(comm.rank).random((ROWS + 2, COLUMNS))

    state = {"strip": strip}
    with moorage.Checkpointer(comm=comm) as ckpt:
        for step in steps.paced(ckpt.restore(state)):
            exchange_edges(comm, strip)
            diffuse(strip)
            steps.log_done(step)
            if steps.is_save_due(step + 1):
                ckpt.save(step + 1, state)
            ckpt.tick(step + 1, state)

    if strips := comm.gather(strip[1:-1]):
        steps.log_result(hashlib.sha256(np.vstack(strips).tobytes()).hexdigest())


if __name__ == "__main__":
    main()
