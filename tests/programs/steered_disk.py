"""In a flusher, makes writes wait while a file `stalls` exists, and fail while `fails` does."""

import errno
import os
import sys
import time


def steer(name):
    real = getattr(os, name)

    def steered(*arguments):
        while os.path.exists(f"{sys.prefix}/stalls"):
            time.sleep(0.02)
        if os.path.exists(f"{sys.prefix}/fails"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments)

    setattr(os, name, steered)


if "moorage.checkpoint.flusher" in sys.orig_argv:
    for call in ("pwrite", "pwritev", "fsync", "fdatasync"):
        steer(call)
