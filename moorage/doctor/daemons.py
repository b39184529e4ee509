"""Checks MUNGE and the two daemons, by talking to them."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from moorage.config import Config
from moorage.doctor import files, patience
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host, is_this_host
from moorage.errors import MoorageError
from moorage.install import layout, units
from moorage.protocol import packets
from moorage.protocol.munge import Munge, MungeError
from moorage.protocol.questions import AskStatus, Status, ask
from moorage.slurm.values import hostlist
from moorage.units import format_count, format_time

MUNGE, PLANNER, NODE = Topic("munge"), Topic("planner"), Topic("node")
_AWAY = re.compile(r"DOWN|NOT_RESPONDING|POWER(ED|ING)_|FUTURE|UNKNOWN|\*")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")
# What Slurm's job_container/tmpfs gives each job its own of, unless told otherwise.
_PRIVATE_FOLDERS = ("/tmp", "/dev/shm")


def munge(host: Host) -> Iterator[Finding]:
    if host.site is None:
        return
    path, slurms = host.site.cluster.munge_socket, host.conf.munge_socket
    payload = os.urandom(16)
    try:
        library = Munge(path)
        answer = library.decode(library.encode(payload))
    except MungeError as error:
        fix = "install and start munge, with the same key on every host"
        if slurms and slurms != path:
            fix = f'set cluster.munge_socket = "{slurms}", as in Slurm\'s AuthInfo'
        yield MUNGE.error(str(error), fix)
        return
    if answer == (payload, os.geteuid()):
        yield MUNGE.ok("a credential was made and accepted")
    else:
        text = f"munged takes uid {os.geteuid()} for uid {answer[1]}"
        yield MUNGE.error(text, "run outside any user namespace")


def planner(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None:
        return
    yield from _address(host, site)
    if "controller" in host.roles:
        yield from _state_dir(host, Path(site.planner.state_dir))
    address = f"{site.planner.host}:{site.planner.port}"
    asking = patience.start(lambda: ask(site, AskStatus(), Status))
    try:
        status = patience.result_by(asking, time.monotonic() + host.timeout_s)
    except (MoorageError, TimeoutError) as error:
        text = str(error) or f"no answer from the planner in {format_time(host.timeout_s)}"
        yield PLANNER.error(text, _fix_for(host, text, address))
        return
    connected = format_count(status.nodes_connected, "node daemon")
    yield PLANNER.ok(f"it answers at {address}, and has {connected} connected")
    if not {"controller", "login"} & set(host.roles):
        return
    for problem in status.problems:
        yield PLANNER.warning(problem, "see `journalctl -u moorage-planner` on the controller")
    if site.cluster.enabled and status.mode != site.preemption.mode:
        yield PLANNER.warning(
            f'its preemption is "{status.mode}", but {host.config_path} says '
            f'"{site.preemption.mode}"',
            "make the file the same on every host, and run `systemctl reload moorage-planner`",
        )
    in_use = (row for row in (host.nodes or {}).values() if row.get("Partitions"))
    up = [row for row in in_use if not _AWAY.search(row.get("State", ""))]
    if status.nodes_connected < len(up):
        yield PLANNER.warning(
            f"Slurm has {format_count(len(up), 'node')} up, but only {status.nodes_connected} "
            "connected; jobs on the others cannot be asked to save",
            "run `moorage doctor` on the nodes, as with `clush -ab`",
        )


def _fix_for(host: Host, text: str, address: str) -> str:
    if "MUNGE" in text or "closed the connection" in text:
        return "check that munged runs on both hosts, with the same key and clocks that agree"
    if "SlurmUser" in text or "no user" in text:
        return "run the planner as SlurmUser, and name that user in cluster.slurm_user"
    if re.search(r"from the planner in|timed out|slurm controller", text):
        first = "mend slurmctld, which the planner waits for; then " if host.live is None else ""
        return f"{first}see `journalctl -u moorage-planner`, and let this host reach {address}"
    if "controller" in host.roles:
        return "run `systemctl enable --now moorage-planner`, and see its journal"
    return f"run `moorage doctor` on the controller, and let this host reach {address}"


def _address(host: Host, site: Config) -> Iterator[Finding]:
    elsewhere = [
        name
        for name, row in (host.nodes or {}).items()
        if not is_this_host(row.get("NodeHostName", name))
        and not _LOOPBACK.fullmatch(row.get("NodeAddr", ""))
    ]
    if elsewhere and _LOOPBACK.fullmatch(site.planner.host):
        text = f"planner.host is {site.planner.host}, which {hostlist(elsewhere)} cannot reach"
        yield PLANNER.error(text, "set it to the controller's name")


def _state_dir(host: Host, folder: Path) -> Iterator[Finding]:
    owner = host.uid("SlurmUser")
    # The unit makes it, at the first start.
    if folder.exists() and (closed := files.closed_to(folder, owner, os.W_OK | os.X_OK)):
        fix = f"chown {owner} {folder}" if closed == folder else f"chmod o+x {closed}"
        yield PLANNER.error(f"SlurmUser cannot write to planner.state_dir, {folder}", fix)


def node(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None:
        return
    run_dir = Path(site.node.run_dir.replace("%n", host.node))
    try:
        with packets.connect(str(run_dir / "node.sock"), host.timeout_s) as connection:
            uid = packets.peer_of(connection).uid
    except OSError as error:
        yield NODE.error(
            f"no node daemon at {run_dir / 'node.sock'} ({error.strerror or error}), so jobs "
            "here cannot be asked to save",
            "run `systemctl enable --now moorage-node`, and see its journal",
        )
    else:
        if uid != host.uid("SlurmdUser"):
            yield NODE.error(f"the node daemon runs as uid {uid}", "run it as SlurmdUser")
        elif closed := files.closed_to(run_dir / "node.sock", None, os.W_OK):
            yield NODE.error("users' jobs cannot reach the node daemon", f"chmod o+x {closed}")
        else:
            yield NODE.ok(f"the node daemon of {host.node} listens in {run_dir}")
    isolates = host.setting("JobContainerType") or host.setting("NamespaceType")
    if isolates.endswith("tmpfs") and any(map(run_dir.is_relative_to, _PRIVATE_FOLDERS)):
        yield NODE.error(f"{isolates} hides {run_dir} from jobs", "put node.run_dir under /run")
    if (unit := node_unit(host)) and units.setting(unit, "KillMode") != "process":
        name = layout.NODE_UNIT.stem
        text = f"a restart of {name} would kill the flushers, which are its children"
        yield NODE.warning(text, f"set KillMode=process, with `systemctl edit {name}`")


def node_unit(host: Host) -> str:
    """With its drop-ins; empty where there is none."""
    unit = host.root / layout.NODE_UNIT.relative_to("/")
    if not unit.is_file():
        return ""
    parts = [unit, *sorted(unit.with_name(f"{unit.name}.d").glob("*.conf"))]
    return "\n".join(map(files.read, parts))
