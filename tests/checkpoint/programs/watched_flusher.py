"""The real flusher, with a trap before one of its calls that change the disk.

    watched_flusher.py ACTION WHEN CONTROL_FD POOL_BYTES

WHEN is the number of the call, or a call's name and the end of its first argument, such as `fsync:`
or `rename:.partial`. ACTION is `die` or `stop`, which spring once, or `stall`: each such call then
waits, as on a hung file system, until the process gets SIGWINCH. With `starve`, the kernel has
shared memory for only WHEN slots.
"""

import errno
import itertools
import os
import signal
import sys
import threading

from moorage.checkpoint import flusher

action, when = sys.argv[1:3]
numbers = itertools.count(1)
recovered = threading.Event()
# Taken by a thread of its own: the main one may be in a join.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
threading.Thread(
    target=lambda: signal.sigwait([signal.SIGWINCH]) and recovered.set(), daemon=True
).start()


def watch(name):
    real = getattr(os, name)

    def watched(*arguments, **options):
        global when
        if when.isdecimal():
            due = next(numbers) == int(when)
        else:
            wanted, _, ending = when.partition(":")
            due = name == wanted and str(arguments[0]).endswith(ending)
        if due and action == "stall":
            recovered.wait()
        elif due:
            when = "never"
            # Aimed at this thread, which must not get any further.
            number = signal.SIGKILL if action == "die" else signal.SIGSTOP
            signal.pthread_kill(threading.get_ident(), number)
        return real(*arguments, **options)

    setattr(os, name, watched)


def starved(*arguments, allocate=os.posix_fallocate):
    if next(numbers) > int(when):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    allocate(*arguments)


if action == "starve":
    os.posix_fallocate = starved
else:
    for call in ("mkdir", "pwrite", "fsync", "rename", "unlink", "rmdir"):
        watch(call)
sys.exit(flusher.main(sys.argv[3:]))
