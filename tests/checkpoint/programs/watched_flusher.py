"""The real flusher, with a trap before one of its calls that change the disk.

    watched_flusher.py ACTION WHEN CONTROL_FD POOL_BYTES

ACTION is `die` or `stop`. WHEN is the number of the call, or a call's name and the end of its
first argument, such as `fsync:` or `rename:.partial`. The trap springs once.
"""

import itertools
import os
import signal
import sys
import threading

from moorage.checkpoint import flusher

action, when = sys.argv[1:3]
numbers = itertools.count(1)


def watch(name):
    real = getattr(os, name)

    def watched(*arguments, **options):
        global when
        if when.isdecimal():
            due = next(numbers) == int(when)
        else:
            wanted, _, ending = when.partition(":")
            due = name == wanted and str(arguments[0]).endswith(ending)
        if due:
            when = "never"
            # Aimed at this thread, which must not get any further.
            number = signal.SIGKILL if action == "die" else signal.SIGSTOP
            signal.pthread_kill(threading.get_ident(), number)
        return real(*arguments, **options)

    setattr(os, name, watched)


for call in ("mkdir", "pwrite", "fsync", "rename", "unlink", "rmdir"):
    watch(call)
sys.exit(flusher.main(sys.argv[3:]))
