"""What the host can have a guest do. Arguments and results are JSON."""

import os
import re
import shutil
import subprocess
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_CONF = """\
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainCores=yes
ConstrainRAMSpace=yes
"""
_sandbox = None
_environment = dict(os.environ)


def run(command, uid=0):
    """Its exit status, and what it wrote."""
    done = subprocess.run(
        command,
        shell=True,
        env=_environment,
        cwd="/run/exchange",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **({"user": uid, "group": uid, "extra_groups": []} if uid else {}),
    )
    return done.returncode, done.stdout.strip()


def sh(command, uid=0):
    status, output = run(command, uid)
    assert status == 0, f"{command}: {output}"
    return output


def read(path):
    return Path(path).read_text(errors="replace")


def write(path, text):
    Path(path).write_text(text)


def start_slurm(plugin_folder, site, with_cgroups=True, with_moorage=True):
    """One node with all of the guest's memory, and users 5001 to 5004."""
    global _sandbox, _environment
    from moorage.sandbox import cluster
    from moorage.sandbox.cluster import Sandbox
    from moorage.slurm import plugins

    for uid in range(5001, 5005):
        with open("/etc/passwd", "a") as users, open("/etc/group", "a") as groups:
            users.write(f"user{uid}:x:{uid}:{uid}::/run/exchange:/bin/sh\n")
            groups.write(f"user{uid}:x:{uid}:\n")
    (_CGROUPS / "system.slice").mkdir()
    for folder in (_CGROUPS, _CGROUPS / "system.slice"):
        (folder / "cgroup.subtree_control").write_text("+cpuset +cpu +memory +pids")
    # A compiler takes minutes here.
    plugins.build_spank_plugin = lambda to: shutil.copytree(
        plugin_folder, to.parent, dirs_exist_ok=True
    )
    cluster._READY_S = 240
    memory_mb = int(re.search(r"MemTotal: +(\d+)", read("/proc/meminfo"))[1]) >> 10
    conf = {
        "NodeName=n1": f"CPUs={os.cpu_count()} RealMemory={memory_mb}",
        "PartitionName=main": "Nodes=ALL Default=YES OverSubscribe=FORCE:8",
        "MessageTimeout": "60",
        "SchedulerParameters": "batch_sched_delay=0",
    }
    if with_cgroups:
        conf |= {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/affinity,task/cgroup"}
    _sandbox = Sandbox.up(
        Path("/run/box"),
        1,
        site=site,
        slurm_conf=conf,
        etc={"cgroup.conf": _CGROUP_CONF} if with_cgroups else {},
        with_moorage=with_moorage,
    )
    _environment = _sandbox.environment()


def status():
    import msgspec

    return msgspec.to_builtins(_sandbox.status())


def pid(daemon):
    return _sandbox.pid(daemon)


def restart(daemon):
    _sandbox.kill(daemon)
    _sandbox.start(daemon)


def daemon_cpu_s():
    """Of the node daemon and its children, less the kernel's sampling thread."""
    import psutil

    daemon = psutil.Process(pid("node.n1"))
    return sum(sum(each.cpu_times()[:4]) for each in (daemon, *daemon.children()))
