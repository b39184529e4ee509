"""Tells the devices on which turns would only cost bandwidth."""

import contextlib
import os
import re
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
# What FUSE serves on a cluster is a network's, as a rule.
_REMOTE = re.compile(rb"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|fuse(\..*)?")


def is_remote(device: int) -> bool:
    """One process cannot fill a network's latency, and other nodes interleave there anyway."""
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with contextlib.suppress(OSError):
        for line in _MOUNTS.read_bytes().split(b"\n"):
            mount, _, system = line.partition(b" - ")
            if mount.split(b" ")[2:3] == [number]:
                return bool(_REMOTE.fullmatch(system.partition(b" ")[0]))
    return False
