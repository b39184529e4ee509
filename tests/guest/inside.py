"""What the host can have a guest do. Arguments and results are JSON."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_CONF = """\
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainCores=yes
ConstrainRAMSpace=yes
"""
_sandbox, _children = None, []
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


def _confined(*more):
    """Python, with no more capabilities than the node daemon's unit gives."""
    from moorage.install.units import NODE_CAPABILITIES

    kept = ",".join(f"+{name[4:].lower()}" for name in (*NODE_CAPABILITIES, *more))
    return f"setpriv --bounding-set=-all,{kept} {sys.executable}"


def start_placer(script, site):
    """Without Slurm: a shell stands for the step of a latency job. Returns the tiers."""
    import msgspec

    from moorage import config, numa
    from moorage.daemons.node.tiers.orders import Orders, Step

    site = config.from_table(site, "moorage.toml")
    shell = subprocess.Popen(f"{script}; true", shell=True, user=5001, cwd="/run/exchange")
    tiers, step = numa.tiers_of(site, "n1"), Step(5001, shell.pid, "latency", 1)
    orders = Orders(tiers, True, 0.05, 1 << 30, 0.5, site.tiers.heat, 1 << 30, (step,), ())
    python = _confined(*["CAP_SYS_ADMIN"] * (site.tiers.heat == "idle-pages"))
    placer = subprocess.Popen(
        f"{python} -m moorage.daemons.node.tiers.placer >/run/exchange/placer.log 2>&1",
        shell=True,
        stdin=subprocess.PIPE,
        bufsize=0,
    )
    placer.stdin.write(msgspec.json.encode(orders) + b"\n")
    _children.extend([shell, placer])
    return tiers.levels


def reload(site):
    """Changes these keys of the node daemon's configuration."""
    from moorage import config
    from moorage.sandbox import files

    path = _sandbox.config_path
    path.write_text(files._toml(files._merged(config.read_table(path), site)))
    os.kill(pid("node.n1"), signal.SIGHUP)


def start_slurm(plugin_folder, site, with_cgroups=True, with_moorage=True, gpus=None):
    """One node with all of the guest's memory, and users 5001 to 5004.

    `gpus` has a stand-in's environment, the node's Gres, and gres.conf.
    """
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
    python = Path("/run/guest/python")
    python.write_text(
        f'#!/bin/sh\ncase "$*" in *"daemon node"*) exec {_confined()} "$@";; esac\n'
        f'exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    sys.executable = str(python)
    memory_mb = int(re.search(r"MemTotal: +(\d+)", read("/proc/meminfo"))[1]) >> 10
    conf = {
        "NodeName=n1": f"CPUs={os.cpu_count()} RealMemory={memory_mb}",
        "PartitionName=main": "Nodes=ALL Default=YES OverSubscribe=FORCE:8",
        "MessageTimeout": "60",
        "KillWait": "5",
        "SchedulerParameters": "batch_sched_delay=0",
    }
    if with_cgroups:
        conf |= {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/affinity,task/cgroup"}
    etc = {"cgroup.conf": _CGROUP_CONF} if with_cgroups else {}
    if gpus:
        os.environ.update(gpus["environment"])
        conf |= {"GresTypes": "gpu,shard", "NodeName=n1": f"{conf['NodeName=n1']} {gpus['gres']}"}
        etc["gres.conf"] = gpus["gres.conf"]
    _sandbox = Sandbox.up(
        Path("/run/box"),
        1,
        site=site,
        slurm_conf=conf,
        etc=etc,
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


def children(daemon):
    import psutil

    found = {}
    for each in psutil.Process(pid(daemon)).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found[each.pid] = " ".join(each.cmdline())
    return found


def cpu_s_of(daemon):
    """With its children."""
    import psutil

    parent = psutil.Process(pid(daemon))
    return sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children()))


def cpu_s_outside_jobs():
    """Of the daemons, Slurm's too, and of the kernel's threads."""
    stats = (_CGROUPS / "cpu.stat", *_CGROUPS.glob("system.slice/cpu.stat"))
    whole, *jobs = (int(re.search(r"usage_usec (\d+)", read(path))[1]) / 1e6 for path in stats)
    return whole - sum(jobs)
