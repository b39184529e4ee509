"""take_turns.py DEVICE LOG: transfers without a pause, until LOG's folder has `stop`.

Each transfer appends `PID +` and `PID -` to LOG, so the file's order shows who overlapped.
"""

import os
import sys
import threading
import time
from pathlib import Path

from moorage.offload.turns import Turns

turns, log = Turns(int(sys.argv[1])), Path(sys.argv[2])
fd = os.open(log, os.O_WRONLY | os.O_APPEND)


def transfer():
    while not log.with_name("stop").exists():
        with turns.held():
            os.write(fd, b"%d +\n" % os.getpid())
            time.sleep(0.005)
            os.write(fd, b"%d -\n" % os.getpid())


threads = [threading.Thread(target=transfer) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
