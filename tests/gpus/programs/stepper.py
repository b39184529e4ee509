"""Steps that wait on a stand-in GPU, until the file `stop` exists. With `hang`, a step hangs.

A step takes --noise times as long while a neighbour with that much noise is stepping.
"""

import argparse
import os
import time
from pathlib import Path

import stand_in

import moorage

parser = argparse.ArgumentParser()
parser.add_argument("--noise", type=float, default=1)
parser.add_argument("--rest", type=int, default=100, help="MiB")
parser.add_argument("--extra", type=int, default=0, help="MiB")
parser.add_argument("--latency", type=float)
parser.add_argument("--saves", action="store_true")
given = parser.parse_args()

STEP_S = 0.03
use, own = stand_in.appear(), stand_in.folder() / f"{os.getpid()}.noise"
use(given.rest << 20)
checkpointer = moorage.Checkpointer() if given.saves else None
print(f"pid {os.getpid()}", flush=True)
step = 0
while not Path("stop").exists():
    with moorage.gpu.lease(peak=given.extra << 20 or None, latency=given.latency):
        use(given.rest + given.extra << 20)
        own.write_text(str(given.noise))
        slowdown = 1
        for other in set(stand_in.folder().glob("*.noise")) - {own}:
            if other.stat().st_mtime > time.time() - 0.3:
                slowdown = max(slowdown, float(other.read_text() or 1))
        time.sleep(STEP_S * slowdown)
        while Path("hang").exists():
            print("hanging", flush=True)
            time.sleep(0.2)
        use(given.rest << 20)
    step += 1
    print(f"slowed {step}\n" * (slowdown > 1) + f"rank 0 step {step}", flush=True)
    if checkpointer:
        checkpointer.tick(step, {"step": step})
