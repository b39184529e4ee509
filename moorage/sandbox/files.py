"""Writes a sandbox's folder: Slurm's configuration, Moorage's, and the plugins."""

import getpass
import json
import os
import pwd
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from moorage import config
from moorage.errors import MoorageError
from moorage.slurm import plugins

PARTITION = "main"
FOLDERS = ("etc", "bin", "lib", "log", "run", "spool", "state")
_CPUS = 4
_MEMORY_MB = 4000


class Layout(msgspec.Struct, frozen=True):
    """What `exec` and `down` need to know, kept in sandbox.json."""

    # The folder as Slurm is told it: a short link, where the real path is too long for a socket.
    root: str
    nodes: tuple[str, ...]
    with_moorage: bool
    version: int = 1
    # The runtime image, if the daemons run in one.
    image: str | None = None

    def path(self, *parts: str) -> Path:
        return Path(self.root, *parts)


def write_all(
    layout: Layout, ports: list[int], site: Mapping[str, object], slurm_conf: Mapping[str, str]
) -> None:
    """`ports` has one for slurmctld, one for the planner and one for each node."""
    for name in FOLDERS:
        layout.path(name).mkdir()
    key = os.open(layout.path("etc", "munge.key"), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(key, "wb") as file:
        file.write(os.urandom(128))
    _write_slurm_conf(layout, ports, slurm_conf)
    _write_wrapper(layout, "moorage", f"exec {shlex.quote(sys.executable)} -P -m moorage")
    _wrap_slurm(layout)
    if layout.with_moorage:
        _install_moorage(layout, ports[1], site)


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return getpass.getuser()


def _write_slurm_conf(layout: Layout, ports: list[int], extra: Mapping[str, str]) -> None:
    root, user = layout.root, _user()
    settings = {
        "ClusterName": "sandbox",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": str(ports[0]),
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={root}/run/munge.sock",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": f"{root}/state/slurmctld",
        "SlurmdSpoolDir": f"{root}/spool/%n",
        "SlurmctldPidFile": f"{root}/run/slurmctld.pid",
        "SlurmdPidFile": f"{root}/run/slurmd.%n.pid",
        "SlurmctldLogFile": f"{root}/log/slurmctld.log",
        "SlurmdLogFile": f"{root}/log/slurmd.%n.log",
        "TmpFS": f"{root}/spool/%n",
        "PlugStackConfig": f"{root}/etc/plugstack.conf",
        "MailProg": "/bin/true",
        # No cgroups: the machine's own are not the sandbox's to change.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "JobAcctGatherType": "jobacct_gather/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SchedulerParameters": "sched_interval=1,bf_interval=1",
        "KillWait": "2",
        "ReturnToService": "2",
        "MinJobAge": "3600",
        **({"JobSubmitPlugins": "lua"} if layout.with_moorage else {}),
    }
    for node, port in zip(layout.nodes, ports[2:], strict=True):
        layout.path("spool", node).mkdir()
        settings[f"NodeName={node}"] = (
            f"NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs={_CPUS} RealMemory={_MEMORY_MB}"
        )
    # Jobs get whole nodes, as on most clusters that have urgent jobs.
    settings[f"PartitionName={PARTITION}"] = "Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE"
    for key, value in extra.items():
        settings[key] = f"{settings[key]} {value}" if key.startswith("NodeName=") else value
    lines = (f"{key}{' ' if '=' in key else '='}{value}\n" for key, value in settings.items())
    layout.path("etc", "slurm.conf").write_text("".join(lines))
    layout.path("etc", "plugstack.conf").touch()
    if _slurm_release() >= (23, 11):
        layout.path("etc", "cgroup.conf").write_text("CgroupPlugin=disabled\n")


def _slurm_release() -> tuple[int, ...]:
    said = subprocess.run([program("slurmctld"), "-V"], capture_output=True, text=True, check=False)
    return tuple(int(number) for number in re.findall(r"\d+", said.stdout)[:2])


def _install_moorage(layout: Layout, port: int, site: Mapping[str, object]) -> None:
    root, user = layout.root, _user()
    table = site_table(site)
    fixed: dict[str, dict[str, object]] = {
        "cluster": {
            "slurm_user": user,
            "slurmd_user": user,
            "munge_socket": f"{root}/run/munge.sock",
        },
        "planner": {"host": "127.0.0.1", "port": port, "state_dir": f"{root}/state/planner"},
        "node": {"run_dir": f"{root}/run/%n"},
        "containers": {"cache_dir": f"{root}/spool/%n/images"},
    }
    table = _merged(_merged(_unusual_runtime(), table), fixed)
    layout.path("etc", "moorage.toml").write_text(_toml(table))
    parsed = config.from_table(table, "the sandbox's configuration")
    plugin = layout.path("lib", "moorage.so")
    plugins.build_spank_plugin(plugin)
    layout.path("etc", "plugstack.conf").write_text(plugins.plugstack_line(plugin, parsed) + "\n")
    line = plugins.write_submit_module(layout.path("etc"), parsed)
    layout.path("etc", "job_submit.lua").write_text(line + "\n")


def _unusual_runtime() -> dict[str, object]:
    """The plugin looks in the system's own folders alone, where a user cannot install one."""
    found = shutil.which("apptainer") or shutil.which("singularity") or ""
    if re.fullmatch(r"/[^\s#]+", found) and not re.fullmatch(r"/usr(/local)?/bin/\w+", found):
        return {"containers": {"runtime": found}}
    return {}


def site_table(site: Mapping[str, object]) -> dict[str, object]:
    """The sandbox's policy, with `site` laid over it."""
    policy = {
        "preemption": {"mode": "enforce", "lease": "20s", "launch_time": "2s"},
        "urgent": [{"users": [_user()], "max_nodes": 1_000_000}],
        "victims": {
            "partitions": ["*"],
            "min_run_time": "0s",
            "max_evictions": 1_000_000,
            "may_cancel": True,
        },
        "saves": {"default_time": "5s"},
        "containers": {"staging": "enforce"},
        "offload": {"mode": "enforce"},
        "time_limit": {"lead": "30s", "max_continue": 1000},
    }
    return _merged(policy, site)


def _merged(below: Mapping[str, object], above: Mapping[str, object]) -> dict[str, object]:
    merged = dict(below)
    for name, section in above.items():
        old = merged.get(name)
        merged[name] = section
        if isinstance(old, dict) and isinstance(section, dict):
            merged[name] = old | section
    return merged


def _toml(table: Mapping[str, Any]) -> str:
    """Sections of strings, numbers, booleans and lists, which TOML writes as JSON does."""
    text = ""
    for name, section in table.items():
        header = f"[[{name}]]" if isinstance(section, list) else f"[{name}]"
        for entries in section if isinstance(section, list) else [section]:
            lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in entries.items()]
            text += "\n".join([header, *lines, "", ""])
    return text


def _host_address() -> str | None:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return None


def _wrap_slurm(layout: Layout) -> None:
    # Snakemake clears Slurm's variables before it calls srun, which would ask DNS for a cluster.
    settings = {"srun": f"SLURM_CONF=${{SLURM_CONF:-{layout.path('etc', 'slurm.conf')}}} "}
    if _host_address() != "127.0.0.1":
        shim = layout.path("lib", "loopback.so")
        plugins.compile_library([Path(__file__).with_name("loopback.c")], shim)
        for name in ("slurmctld", "slurmd", "srun", "salloc", "sattach"):
            settings[name] = f"{settings.get(name, '')}LD_PRELOAD={shim} "
    for name, words in settings.items():
        _write_wrapper(layout, name, f"{words}exec {shlex.quote(program(name))}")


def _write_wrapper(layout: Layout, name: str, command: str) -> None:
    path = layout.path("bin", name)
    # dash would drop the functions that a job has exported, such as `module`.
    path.write_text(f'#!{shutil.which("bash") or "/bin/sh"}\n{command} "$@"\n')
    path.chmod(0o755)


def program(name: str) -> str:
    """Daemons live in sbin, which is not on an ordinary user's PATH."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin")
    if found is None:
        raise MoorageError(
            f"{name} is not installed; on Debian: apt-get install slurmctld slurmd slurm-client "
            "slurm-wlm-basic-plugins libslurm-dev munge gcc"
        )
    return found
