"""A job that counts, and logs each step, until a file named `stop` appears beside it.

Other files in its working folder steer it: while `hang` exists a save does not return, while `deaf`
exists it does not tick, and `save` makes it save once.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import moorage

parser = argparse.ArgumentParser()
parser.add_argument("--mpi", action="store_true")
parser.add_argument("--keep", type=int, default=2)
parser.add_argument("--floats", type=int, default=16)
options = parser.parse_args()

comm = None
if options.mpi:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
rank = comm.rank if comm else 0


def say(text):
    os.write(1, f"{text}\n".encode())


def agreed(name):
    there = Path(name).exists()
    return comm.bcast(there) if comm else there


class Slow:
    def state_dict(self):
        if Path("hang").exists():
            say("hanging")
        while Path("hang").exists():
            time.sleep(0.02)
        return {}

    def load_state_dict(self, state):
        pass


state = {"sum": np.zeros(options.floats), "slow": Slow()}
with moorage.Checkpointer(comm=comm, keep=options.keep, every=float("inf")) as ckpt:
    step = ckpt.restore(state)
    say(f"rank {rank} pid {os.getpid()} starts at {step}")
    while not agreed("stop"):
        time.sleep(0.05)
        step += 1
        state["sum"] += step
        say(f"rank {rank} step {step}")
        if agreed("save"):
            ckpt.save(step, state).wait("durable")
            Path("save").unlink(missing_ok=True)
            say(f"saved {step}")
        if ckpt.notice:
            say(f"notice {ckpt.notice.reason} {ckpt.notice.deadline}")
        if not Path("deaf").exists():
            ckpt.tick(step, state)
assert (state["sum"] == step * (step + 1) / 2).all()
say(f"rank {rank} finished")
