"""As root, runs a command in a user namespace where every id is itself: own_namespace.py CMD...

The runtime asks for every capability to unpack a SIF or run %post, and root in a container lacks
some. In a namespace of its own it has them all, over the build's own mounts. `unshare` would need
newuidmap for this.
"""

import ctypes
import os
import sys
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
# One short of all: the runtime takes a full map for the sign of no namespace.
_MOST_IDS = 2**32 - 2


def _map_ids(pid: int) -> None:
    for name in ("uid_map", "gid_map"):
        ranges = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
        same = (f"{first} {first} {min(int(count), _MOST_IDS)}\n" for first, _, count in ranges)
        Path(f"/proc/{pid}", name).write_text("".join(same))


def main() -> None:
    unshared, tell = os.pipe()
    if not (child := os.fork()):
        os.close(tell)
        if os.read(unshared, 1):
            _map_ids(os.getppid())
        return
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER):
        reason = os.strerror(ctypes.get_errno())
        sys.exit(f"ERROR: root lacks capabilities here, and gets no user namespace: {reason}")
    os.write(tell, b".")
    if os.waitpid(child, 0)[1]:
        sys.exit("ERROR: root lacks capabilities here, and cannot map ids in a user namespace")
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
