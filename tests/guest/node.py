"""A guest as a one-node Slurm cluster, with jobs that run `workload.c`."""

import re
import shlex
import statistics
import subprocess
from dataclasses import dataclass
from typing import NamedTuple

from moorage.slurm import plugins
from tests.guest.machine import EXCHANGE, HERE
from tests.support import wait_for

PATIENCE_S = 200


class Line(NamedTuple):
    seconds: float
    phase: int
    accesses: int
    pause_s: float
    # Of its accesses, by NUMA node.
    shares: tuple[float, ...]


@dataclass
class Job:
    node: "Node"
    id: str

    @property
    def log(self):
        path = self.node.guest.exchange / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def pid(self):
        return int(re.search(r"^pid (\d+)", self.log, re.M)[1])

    def lines(self, phase=None):
        rows = re.findall(r"^(\d+\.\d+) (\d+) (\d+) (\d+) ([\d. ]+)\n", self.log, re.M)
        found = [
            Line(
                float(at),
                int(which),
                int(count),
                int(pause) / 1000,
                tuple(map(float, rest.split())),
            )
            for at, which, count, pause, rest in rows
        ]
        return [line for line in found if phase in (None, line.phase)]

    def share(self, node=0, last=4):
        return statistics.mean(line.shares[node] for line in self.lines()[-last:])

    def wait_ready(self):
        self.wait(self.lines, "to have touched its memory")
        return self

    def wait(self, condition, what):
        def holds():
            met = condition()
            assert met or not re.search("Killed|oom-kill|error:", self.log), "it has failed"
            return met

        try:
            return wait_for(holds, f"job {self.id} {what}", PATIENCE_S)
        except AssertionError as error:
            raise AssertionError(f"{error}; its log ends:\n{self.log[-600:]}") from None

    def move_hot_part(self):
        phase = self.lines()[-1].phase + 1
        self.node.guest.sh(f"kill -USR1 {self.pid}")
        self.wait(lambda: self.lines(phase), "to move its hot part")

    def megabytes(self):
        """By NUMA node, as the kernel counts them for its largest mapping."""
        lines = self.node.guest.read(f"/proc/{self.pid}/numa_maps").splitlines()
        counts = [
            {int(n): int(c) / 256 for n, c in re.findall(r" N(\d)=(\d+)", each)} for each in lines
        ]
        largest = max(counts, key=lambda each: sum(each.values()))
        return [largest.get(node, 0) for node in range(4)]

    def wait_share(self, least, node=0):
        self.wait(lambda: self.lines()[3:] and self.share(node) >= least, f"to get {least:.0%}")

    def status(self):
        """Its entry in `moorage status`, which lags some seconds behind the node."""

        def entries():
            return [job for job in self.node.guest.status()["memory"] if job["id"] == self.id]

        return self.wait(entries, "to be reported")[0]

    def end(self):
        self.node.guest.run(f"scancel {self.id}")
        return self.wait_end()

    def wait_end(self):
        wait_for(lambda: not self.node.guest.sh(f"squeue -h -j {self.id}"), "its end", PATIENCE_S)
        return self


def install_workload(guest):
    program = guest.exchange / "workload"
    subprocess.run(["cc", "-O2", "-static", "-o", program, HERE / "workload.c"], check=True)
    guest.sh(f"cp {EXCHANGE}/workload /usr/local/bin")


class Node:
    def __init__(self, guest, site=None, **options):
        self.guest, self.jobs = guest, []
        (guest.exchange / "plugin").mkdir()
        plugins.build_spank_plugin(guest.exchange / "plugin" / "moorage.so")
        install_workload(guest)
        guest.start_slurm(EXCHANGE / "plugin", site or {}, **options)

    def sbatch(self, script, *flags, uid=5001):
        command = shlex.join(["sbatch", "--parsable", *flags, f"--wrap={script}"])
        self.jobs.append(Job(self, self.guest.sh(command, uid).split()[-1]))
        return self.jobs[-1]

    def workload(self, kind, words, *flags, uid=5001):
        return self.sbatch(
            f"workload {words}", *[f"--mem-tier={kind}"] * bool(kind), *flags, uid=uid
        )

    def clear(self):
        if self.jobs:
            self.guest.run("scancel --partition=main")
            wait_for(lambda: not self.guest.sh("squeue -h"), "all jobs to end", PATIENCE_S)
        self.jobs.clear()

    def reload(self, **site):
        before = self.log().count('"action": "reload"')
        self.guest.reload(site)
        wait_for(lambda: self.log().count('"action": "reload"') > before, "the reload", PATIENCE_S)

    def counters(self):
        text = self.guest.read("/proc/vmstat")
        return {name: int(count) for name, count in map(str.split, text.splitlines())}

    def log(self, name="node.n1"):
        return self.guest.read(f"/run/box/log/{name}.log")
