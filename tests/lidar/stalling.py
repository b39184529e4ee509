"""`moorage`, but a first attempt stalls after its second scan, so that a test can preempt it."""

import os
import signal

from moorage.cli.main import main
from moorage.lidar.archive.segments import Writer

append, stored = Writer.append, []


def stalling(*args):
    if len(stored) == 2:
        print("stalled", flush=True)
        signal.pause()
    stored.append(append(*args))
    return stored[-1]


if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
    Writer.append = stalling
main()
