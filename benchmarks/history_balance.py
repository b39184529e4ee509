"""The longest blocking time among four real MPI ranks, with and without borrowing.

Each has a slab of the solver's fields. The wave starts in the first, whose slabs pack worst.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from history_fields import MB, Figures, fields, medians, slow_folder, warmed
from throttled import measured_rates

import moorage

# The ranks' slabs pack to 15, 9, 2 and 0 MiB: the caches would hold them if they were even.
RANKS, CACHE, RATE = 4, "8M", 10 * MB
# Together these hold three fifths of it.
SHORT_CACHE = "4M"
# The solver's own time for these steps is slept: four ranks cannot step on two cores at once.
SNAPSHOTS, STEP_S = 160, 0.004
ROUNDS = 5
PLANS = {
    "flow": (CACHE, "flow"),
    "greedy": (CACHE, "greedy"),
    "none": (CACHE, False),
    "flow_short": (SHORT_CACHE, "flow"),
    "none_short": (SHORT_CACHE, False),
}


def rank_main(source: str, shared: str) -> None:
    from mpi4py import MPI

    comm, runs = MPI.COMM_WORLD, iter(range(10**6))
    slabs = np.array_split(np.load(source), RANKS, axis=1)[comm.rank].copy()

    def meet() -> None:
        request = comm.Ibarrier()
        while not request.Test():
            time.sleep(0.001)

    def longest_s(plan: str) -> float:
        folder, waited_s = f"{shared}/{next(runs)}", 0.0
        cache, borrow = PLANS[plan]
        with warmed(moorage.History(folder, cache, comm=comm, borrow=borrow)) as history:
            meet()
            for index, slab in enumerate(slabs):
                time.sleep(STEP_S)
                began = time.perf_counter()
                history.put(index, slab)
                waited_s += time.perf_counter() - began
            meet()
            history.hint(reversed(history))
            if not all(
                np.array_equal(history.get(i, drop=True), slabs[i]) for i in reversed(history)
            ):
                raise SystemExit("a snapshot came back wrong")
            meet()
        return comm.allreduce(waited_s, MPI.MAX)

    found = medians({plan: functools.partial(longest_s, plan) for plan in PLANS}, ROUNDS)
    if comm.rank == 0:
        print(json.dumps(found))


def figures() -> Figures:
    # In a network of its own, since mpirun listens on every address.
    private = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(RANKS)]
    transport = {
        "pml": "ob1",
        "btl": "self,tcp",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
    }
    with tempfile.TemporaryDirectory() as home, slow_folder(RATE) as shared:
        np.save(source := Path(home) / "fields.npy", fields()[:SNAPSHOTS])
        write_rate = measured_rates(shared)[0]
        done = subprocess.run(
            [*private, *mpirun, sys.executable, "-m", "mpi4py", __file__, source, shared],
            env=os.environ | {f"OMPI_MCA_{key}": value for key, value in transport.items()},
            stdout=subprocess.PIPE,
            check=True,
        )
    found = json.loads(done.stdout)
    return {f"balance_s_{plan}": seconds for plan, seconds in found.items()} | {
        "balance_write_mb_per_s": write_rate / MB,
        "balance_speedup": found["none"] / found["flow"],
        "balance_speedup_greedy": found["none"] / found["greedy"],
        "balance_speedup_short": found["none_short"] / found["flow_short"],
    }


if __name__ == "__main__":
    rank_main(*sys.argv[1:])
