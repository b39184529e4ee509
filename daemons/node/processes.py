"""What /proc says of a process."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from moorage.units import parse_numbers

# Positions in /proc/PID/stat, counted from the field after the name.
_STATE, _PARENT, _SESSION, _THREADS, _STARTED, _EXIT_STATUS = 0, 1, 3, 17, 19, 49
_MAX_DEPTH = 256
_MAX_NUMA_NODES = 1024
# A task that is gone without a record of its status.
UNKNOWN_STATUS = -1


class Credentials(NamedTuple):
    uid: int
    groups: list[int]
    umask: int


def _stat(pid: int) -> tuple[bytes, list[bytes]] | None:
    try:
        text = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    name, _, fields = text.partition(b"(")[2].rpartition(b") ")
    return (name, fields.split()) if fields else None


def is_stepd(pid: int) -> bool:
    stat = _stat(pid)
    return stat is not None and stat[0] == b"slurmstepd"


def session_of(pid: int) -> int | None:
    stat = _stat(pid)
    return int(stat[1][_SESSION]) if stat else None


def started(pid: int) -> int | None:
    """What tells a process from a later one with its pid. None once it has ended."""
    stat = _stat(pid)
    return int(stat[1][_STARTED]) if stat and zombie_status(pid) is None else None


def sessions_above(pid: int) -> Iterator[int]:
    """The session of a process, then those of its ancestors."""
    for _ in range(_MAX_DEPTH):
        if pid <= 1 or not (stat := _stat(pid)):
            return
        yield int(stat[1][_SESSION])
        pid = int(stat[1][_PARENT])


def zombie_status(pid: int) -> int | None:
    """The wait status of a process that has ended; None while it runs."""
    stat = _stat(pid)
    if stat is None:
        return UNKNOWN_STATUS
    fields = stat[1]
    ended = fields[_STATE] == b"Z" and int(fields[_THREADS]) <= 1
    return int(fields[_EXIT_STATUS]) if ended else None


def status_of(pid: int) -> dict[bytes, list[bytes]]:
    # Bytes, because the process chooses its own name.
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    return {key: value.split() for key, _, value in (line.partition(b":") for line in lines)}


def confines(status: dict[bytes, list[bytes]]) -> tuple[frozenset[int], Collection[int]]:
    """The CPUs and the NUMA nodes that a process may use."""
    cpus, nodes = (status.get(b"%s_allowed_list" % kind) for kind in (b"Cpus", b"Mems"))
    return (
        parse_numbers(cpus[0].decode() if cpus else ""),
        parse_numbers(nodes[0].decode()) if nodes else range(_MAX_NUMA_NODES),
    )


def cpus_of_threads(pid: int) -> frozenset[int]:
    """OpenMP pins each thread, and a process's status shows only the first."""
    cpus: set[int] = set()
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(int(thread))
    return frozenset(cpus)


def credentials_of(pid: int) -> Credentials:
    status = status_of(pid)
    umask = int(status.get(b"Umask", [b"077"])[0], 8)
    return Credentials(int(status[b"Uid"][1]), [int(gid) for gid in status[b"Groups"]], umask)
