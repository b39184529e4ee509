"""A job's side of the stand-in GPU (nvml.c)."""

import fcntl
import os
from pathlib import Path


def folder():
    names = ("STAND_IN_GPUS", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES")
    return Path(*(os.environ[name] for name in names))


def appear():
    """Returns the function that sets what the process is seen to use: bytes, or `rss`."""
    fd = os.open(folder() / f"{os.getpid()}.process", os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.lockf(fd, fcntl.LOCK_EX)
    return lambda size: os.pwrite(fd, b"rss" if size == "rss" else b"%020d" % size, 0)
