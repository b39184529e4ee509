"""One gradient of a full-waveform inversion, from a history ten times the size of its cache.

Submit it with gradient.sh.
"""

import argparse
import sys

import numpy as np
from mpi4py import MPI
from solver import Adjoint, Solver, velocity_model

import moorage

MIN_CACHE_BYTES = 64 << 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=512, help="cells along each side")
parser.add_argument("--history", default="history", help="the history's directory")
parser.add_argument("--output", default="gradient.npy", help="the gradient's file")
parser.add_argument("--check", action="store_true", help="compare with all fields kept in memory")
options = parser.parse_args()
comm = MPI.COMM_WORLD


def say(text: str) -> None:
    if comm.rank == 0:
        print(text, flush=True)


# The survey saw a lens of which the current model has only a third.
observed = Solver(velocity_model(options.size), comm=comm).record()
solver = Solver(velocity_model(options.size, lens=1 / 3), comm=comm)
history_bytes = solver.steps * solver.field_bytes
cache_bytes = max(history_bytes // 10, MIN_CACHE_BYTES)
say(f"{comm.size} ranks, {solver.steps} steps")
say(f"history {comm.allreduce(history_bytes):,} bytes, cache {comm.allreduce(cache_bytes):,} bytes")

with moorage.History(options.history, cache=cache_bytes, comm=comm) as history:
    for step, field in enumerate(solver.forward()):
        history.put(step, field)

    history.hint(reversed(range(solver.steps)))
    adjoint = Adjoint(solver, observed)
    for step in reversed(range(solver.steps)):
        adjoint.step(history.get(step, drop=True))

gradient = solver.gather(adjoint.gradient())
say(f"misfit {solver.misfit(observed):.6e}, largest gradient {np.abs(gradient).max():.6e}")
if comm.rank == 0:
    np.save(options.output, gradient)

if options.check:
    fields = [field.copy() for field in solver.forward()]
    adjoint = Adjoint(solver, observed)
    for field in reversed(fields):
        adjoint.step(field)
    equal = solver.gather(adjoint.gradient()).tobytes() == gradient.tobytes()
    say(f"bit-equal to the all-in-memory gradient: {'yes' if equal else 'NO'}")
    # One rank's failure ends them all, so it is the rank that has printed.
    if not equal and comm.rank == 0:
        sys.exit(1)
