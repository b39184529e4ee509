"""A sandbox as tests drive it: through the commands that users and administrators type."""

import json
import os
import pwd
import re
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from moorage import config
from moorage.errors import MoorageError
from moorage.protocol.questions import AskWhy, Why, ask
from moorage.sandbox.cluster import Sandbox
from tests.support import wait_for

PROGRAMS = Path(__file__).parent / "programs"
# Backfill would now and then start a job before the planner has seen it.
IN_ORDER = {"SchedulerParameters": "sched_interval=1,bf_interval=3600"}


def as_user(user):
    """Options that make subprocess run as that user."""
    if user is None:
        return {}
    entry = pwd.getpwnam(user)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}


class Disk:
    """A Python for `start_cluster`, whose flushers meet a file system that the test steers."""

    def __init__(self, folder):
        self._folder, self.python = folder, folder / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        packages = next(folder.glob("lib/*/site-packages"))
        (packages / "steered_disk.py").write_text((PROGRAMS / "steered_disk.py").read_text())
        ours = sysconfig.get_path("purelib")
        (packages / "ours.pth").write_text(f"import site, steered_disk; site.addsitedir({ours!r})")

    def stall(self):
        (self._folder / "stalls").touch()

    def resume(self):
        (self._folder / "stalls").unlink()

    def fail(self):
        (self._folder / "fails").touch()
        self.resume()


@dataclass
class Job:
    cluster: "Cluster"
    id: str
    folder: Path

    def field(self, name):
        shown = self.cluster.out("squeue", "-h", "-t", "all", "-j", self.id, "-O", f"{name}:0|")
        return shown.partition("|")[0]

    @property
    def state(self):
        return self.field("State")

    @property
    def restarts(self):
        return int(self.field("RestartCnt"))

    @property
    def exit_status(self):
        """22.05 shows wait(2)'s number, and 24.11 `STATUS:SIGNAL`."""
        status, colon, _ = self.field("exit_code").partition(":")
        return int(status) if colon else int(status) >> 8

    @property
    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def why(self):
        return self.cluster.out("moorage", "why", self.id)

    def touch(self, name):
        (self.folder / name).touch()

    def remove(self, name):
        (self.folder / name).unlink()

    def wait(self, state, timeout_s=60):
        wait_for(lambda: self.state == state, f"job {self.id} to be {state}", timeout_s)
        return self

    def wait_log(self, text, count=1, timeout_s=60):
        wait_for(lambda: self.log.count(text) >= count, f"{text!r} in job {self.id}", timeout_s)
        return self

    def wait_why(self, text, timeout_s=60):
        wait_for(lambda: text in self.cluster.story(self.id), f"{text!r} of {self.id}", timeout_s)
        return self

    def wait_askable(self):
        wait_for(lambda: self.cluster.reported(self.id), f"job {self.id} to be reported")
        return self

    def steps(self, rank=0):
        return [int(step) for step in re.findall(rf"^rank {rank} step (\d+)$", self.log, re.M)]

    def repeated_steps(self, rank=0):
        return sorted(step for step, times in Counter(self.steps(rank)).items() if times > 1)

    def starts(self, rank=0):
        return [
            int(s) for s in re.findall(rf"^rank {rank} pid \d+ starts at (\d+)", self.log, re.M)
        ]

    def wait_more_steps(self):
        done = len(self.steps())
        wait_for(lambda: len(self.steps()) > done + 3, f"job {self.id} to work on")

    def save(self):
        """Has the counting program save, and returns the step once the planner knows of it."""
        count = self.log.count("saved ") + 1
        asked_at = time.time()
        self.touch("save")
        self.wait_log("saved ", count)
        wait_for(
            lambda: self.cluster.reported(self.id).unsaved_seconds < time.time() - asked_at,
            "the planner to hear of the save",
        )
        return int(re.findall(r"^saved (\d+)", self.log, re.M)[-1])

    def let_age(self, seconds):
        """Until the planner sees that much more unsaved work."""
        until_s = self.cluster.reported(self.id).unsaved_seconds + seconds
        wait_for(lambda: self.cluster.reported(self.id).unsaved_seconds > until_s, "work to age")

    def checkpoints(self):
        return list(self.folder.glob("ckpt/**/checkpoint-*"))

    def finish(self):
        """Lets the counting program end, once it runs."""
        self.touch("stop")
        return self.wait("COMPLETED")


class Cluster:
    def __init__(self, sandbox: Sandbox, work: Path, python=sys.executable):
        self.sandbox, self.work = sandbox, work
        self.env = sandbox.environment()
        self.env["PATH"] = f"{Path(python).parent}:{self.env['PATH']}"
        self._jobs = 0

    def run(self, *argv, user=None, cwd=None, env=None):
        return subprocess.run(
            list(map(str, argv)),
            env=self.env | (env or {}),
            cwd=cwd or self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **as_user(user),
        )

    def spawn(self, *argv, user=None):
        return subprocess.Popen(
            argv,
            env=self.env,
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **as_user(user),
        )

    def out(self, *argv, **options):
        done = self.run(*argv, **options)
        assert done.returncode == 0, f"{argv}: {done.stderr}"
        return done.stdout.strip()

    def json(self, *argv, **options):
        return json.loads(self.run("moorage", *argv, "--json", **options).stdout)

    def new_folder(self, user=None):
        self._jobs += 1
        folder = self.work / f"job{self._jobs}"
        folder.mkdir()
        (folder / "count.py").write_text((PROGRAMS / "count.py").read_text())
        if user:
            os.chown(folder, as_user(user)["user"], as_user(user)["group"])
        return folder

    def sbatch(self, script, *flags, user=None):
        """Each job has a working folder of its own."""
        folder = self.new_folder(user)
        (folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
        job = self.out("sbatch", "--parsable", *flags, "job.sh", user=user, cwd=folder)
        return Job(self, job, folder)

    def counter(self, *flags, script="python count.py", user=None):
        """A job that uses the library, and is past its first tick."""
        job = self.sbatch(script, "--ckpt-dir=ckpt", *flags, user=user)
        return job.wait_log("rank 0 step 2\n").wait_askable()

    def sleeper(self, *flags, user=None):
        """A running job that cannot checkpoint."""
        return self.sbatch("echo up; exec sleep 3000", *flags, user=user).wait_log("up")

    def urgent(self, *flags, within="1m", script="true", user=None):
        submitted_at = time.time()
        job = self.sbatch(f"date +%s.%N\n{script}", f"--urgent={within}", *flags, user=user)
        job.submitted_at = submitted_at
        return job

    def delay_of(self, urgent):
        """From before its submission to its first instruction."""
        return float(urgent.wait_log("\n").log.split()[0]) - urgent.submitted_at

    def reported(self, job):
        return next((each for each in self.sandbox.status().checkpointing if each.id == job), None)

    def story(self, job):
        """What `moorage why` says, without starting a command."""
        why = ask(config.load(self.sandbox.config_path), AskWhy(job), Why)
        return "\n".join([why.summary, *(event.text for event in why.events)])

    def flushers(self, node):
        return psutil.Process(self.sandbox.pid(f"node.{node}")).children()

    def reservations(self):
        return re.findall(r"ReservationName=(\S+)", self.out("scontrol", "show", "reservation"))

    def node_states(self):
        return set(self.out("sinfo", "-h", "-N", "-o", "%T").split())

    def daemon_log(self, name):
        return (self.sandbox.folder / "log" / f"{name}.log").read_text(errors="replace")

    def requeues_of(self, job):
        """By slurmctld's own count."""
        return len(re.findall(rf"Requeuing JobId={job.id}\b", self.daemon_log("slurmctld")))

    def restart(self, daemon, environment=None):
        self.sandbox.kill(daemon)
        self.sandbox.start(daemon, environment)
        if daemon == "planner":
            self.wait_planner()

    def wait_planner(self):
        def answers():
            try:
                return self.sandbox.status().nodes_connected == len(self.sandbox.layout.nodes)
            except MoorageError:
                return False

        wait_for(answers, "the planner")
