"""Tells whether a process runs in an image, by its root and not by what it was told."""

import os

ON_HOST = "host"


def place_of(pid: int | str) -> str:
    """Its mount namespace, if its root is an image's."""
    namespace = os.readlink(f"/proc/{pid}/ns/mnt")
    return namespace if ".singularity.d" in os.listdir(f"/proc/{pid}/root") else ON_HOST
