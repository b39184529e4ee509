"""Which job a process belongs to, by the word of the kernel and of Slurm alone.

NVML and SO_PEERCRED give the host's pids, so a container, even with pids of its own, hides nothing.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil

from moorage.daemons.node import processes
from moorage.daemons.node.gpus.records import Step

_CGROUPS = Path("/sys/fs/cgroup")
# From a step's or the job's own. Slurm's names for a job change from release to release.
_JOB_CGROUP = re.compile(r"^(\d+:[^:]*:)(/.*?)/step_[^/]+(?:/|$)|^(\d+:[^:]*:)(/.*/job_\d+)$")


def _cgroups(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return []


def _job_cgroups(stepd: int) -> list[str]:
    """One for each hierarchy, as /proc writes them."""
    matches = filter(None, map(_JOB_CGROUP.match, _cgroups(stepd)))
    return ["".join(filter(None, match.groups())) for match in matches]


def job_cgroup(steps: Sequence[Step]) -> Path | None:
    """Under cgroup v2."""
    found = (line for step in steps for line in _job_cgroups(step.stepd) if line.startswith("0::/"))
    return next((_CGROUPS / line.removeprefix("0::/") for line in found), None)


def owners(pids: Collection[int], jobs: Mapping[int, Sequence[Step]]) -> dict[int, int]:
    """A cgroup also holds what has left its parent, or came by ssh. Without one, the session tells:
    each slurmstepd has its own, which no outsider can join."""
    if not pids:
        return {}
    steps = [(job, step) for job, each in jobs.items() for step in each]
    by_session = {processes.session_of(step.stepd): job for job, step in steps}
    by_cgroup = {f"{line}/": job for job, step in steps for line in _job_cgroups(step.stepd)}
    found = {}
    for pid in pids:
        lines = _cgroups(pid) if by_cgroup else ()
        inside = [j for at, j in by_cgroup.items() if any(f"{n}/".startswith(at) for n in lines)]
        below = (by_session[s] for s in processes.sessions_above(pid) if s in by_session)
        if (job := inside[0] if inside else next(below, None)) is not None:
            found[pid] = job
    return found


def members(steps: Sequence[Step], on_gpu: Collection[int]) -> list[psutil.Process]:
    """The job's user's processes. psutil signals none whose pid has since passed to another."""
    found = {}
    for pid in (*(step.stepd for step in steps), *on_gpu):
        try:
            top = psutil.Process(pid)
            family = top.children(recursive=True) if pid not in on_gpu else [top]
        except psutil.Error:
            continue
        for process in family:
            try:
                if process.uids().real == steps[0].uid:
                    found[process.pid] = process
            except psutil.Error:
                continue
    return list(found.values())
