"""A step's processes, and the kernel's count of its memory."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def cgroup_of(stepd: int) -> Path | None:
    """Of the step's tasks, under cgroup v2. Found from a pid, since Slurm's names change."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{stepd}/cgroup").read_text()
        if match := re.search(r"^0::/(.*/step_[^/]+)/slurm$", text, re.MULTILINE):
            folder = _CGROUPS / match[1] / "user"
            return folder if folder.exists() else None
    return None


def pids_of(stepd: int, cgroup: Path | None) -> set[int]:
    pids: set[int] = set()
    with contextlib.suppress(OSError, psutil.Error):
        if cgroup is None:
            return {child.pid for child in psutil.Process(stepd).children(recursive=True)}
        for path in cgroup.rglob("cgroup.procs"):
            pids.update(map(int, path.read_bytes().split()))
    return pids


def bytes_by_node(cgroup: Path | None) -> Counter[int] | None:
    """What its processes have mapped, each page counted once. None where memory is not counted."""
    if cgroup is None:
        return None
    try:
        text = (cgroup / "memory.numa_stat").read_text()
    except OSError:
        return None
    sizes: Counter[int] = Counter()
    for line in re.findall(r"^(?:anon|file_mapped) (.*)$", text, re.MULTILINE):
        sizes.update({int(node): int(size) for node, size in re.findall(r"N(\d+)=(\d+)", line)})
    return sizes
