"""Runs the checks for a host's roles side by side. One that hangs or fails costs only itself."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from moorage.doctor import (
    cluster,
    daemons,
    epilogs,
    gpus,
    kernel,
    limits,
    patience,
    plugstack,
    runtime,
    shares,
    submit,
    tiers,
)
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.install.layout import Role
from moorage.units import format_time, printable

Check = Callable[[Host], Iterator[Finding]]

_ALL: tuple[Role, ...] = ("controller", "node", "login")
# What is the same everywhere is not repeated by each of the nodes.
_CENTRAL: tuple[Role, ...] = ("controller", "login")
CHECKS: dict[str, tuple[Check, tuple[Role, ...]]] = {
    "config": (cluster.configuration, _ALL),
    "slurm": (cluster.versions, _ALL),
    "users": (cluster.users, _ALL),
    "partitions": (cluster.partitions, _CENTRAL),
    "accounting": (cluster.accounting, _CENTRAL),
    "timing": (cluster.timing, _CENTRAL),
    "preemption": (cluster.preemption, _CENTRAL),
    "steering": (tiers.steering, _CENTRAL),
    "shares": (shares.check, _CENTRAL),
    "submit": (submit.check, _CENTRAL),
    "plugin": (plugstack.check, ("node", "login")),
    "munge": (daemons.munge, _ALL),
    "planner": (daemons.planner, _ALL),
    "node": (daemons.node, ("node",)),
    "memory": (kernel.memory, ("node",)),
    "epilogs": (epilogs.check, ("node",)),
    "containers": (runtime.check, ("node",)),
    "kernel": (kernel.features, ("node",)),
    "tiers": (tiers.check, ("node",)),
    "gpus": (gpus.check, ("node",)),
    "limits": (limits.check, ("node",)),
}
_MAX_TEXT = 1000


def examine(host: Host, only: Collection[str] = ()) -> list[Finding]:
    found: dict[str, list[Finding]] = {
        name: []
        for name, (_, roles) in CHECKS.items()
        if set(roles) & set(host.roles) and (name in only or not only)
    }

    def collect(name: str) -> None:
        for finding in CHECKS[name][0](host):
            found[name].append(finding)

    running = {name: patience.start(partial(collect, name)) for name in found}
    # A check may run two programs, and each is given the whole timeout.
    wait_s = 2 * host.timeout_s + 2
    deadline = time.monotonic() + wait_s
    findings = list(host.troubles)
    for name, future in running.items():
        unfinished = []
        try:
            patience.result_by(future, deadline)
        except Exception as error:
            unfinished.append(_unfinished(Topic(name), error if future.done() else None, wait_s))
        findings += [*found[name], *unfinished]
    return [
        Finding(
            f.check, f.level, printable(f.text, _MAX_TEXT), f.fix and printable(f.fix, _MAX_TEXT)
        )
        for f in findings
    ]


def _unfinished(topic: Topic, error: Exception | None, wait_s: float) -> Finding:
    if error is None:
        fix = "look for a hung file system or daemon, or give a longer --timeout"
        return topic.error(f"the check did not end in {format_time(wait_s)}", fix)
    if isinstance(error, PermissionError):
        return topic.note(f"not checked in full: {error.filename} is closed to you", "run as root")
    if isinstance(error, OSError):
        return topic.error(f"the check stopped: {error}", "mend that, and run the check again")
    return topic.error(f"the check stopped: {error!r}", "report this to Moorage's maintainers")
