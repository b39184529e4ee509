"""Runs adders as real processes, forked so that each need not load the codec again.

python -m tests.lidar.archive.adders SCENARIO FOLDER prints what came of them, as JSON.
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.lidar.scenes import BOUND, files_of, lidar, report


def fork(work):
    if not (pid := os.fork()):
        try:
            os._exit(work())
        finally:
            os._exit(99)
    return pid


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def add_until(step):
    """SIGKILL comes just before that change to the file system, or halfway through a record."""
    steps = itertools.count()

    def guarded(name, call):
        def guard(*args, **options):
            if next(steps) == step:
                if name == "pwrite" and len(args[1]) > 64:
                    call(args[0], args[1][: len(args[1]) // 2], args[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **options)

        return guard

    for name in ("mkdir", "rename", "replace", "fsync", "pwrite"):
        setattr(os, name, guarded(name, getattr(os, name)))
    return lidar("add", "archive", "b", BOUND).status


def after_a_stop():
    before = files_of(Path("archive"))
    drives = json.loads(lidar("verify", "archive", "--json").out)["drives"]
    return {
        "status": {drive["name"]: drive["status"] for drive in drives},
        "stored": sum(drive["stored_scans"] for drive in drives if drive["name"] == "b"),
        "resumed": report("add", "archive", "b", BOUND),
        "is_whole": lidar("verify", "archive").status == 0,
        "is_unchanged": before.items() <= files_of(Path("archive")).items(),
    }


def killed():
    report("add", "start", "a", BOUND)
    outcomes = []
    for step in itertools.count():
        shutil.rmtree("archive", ignore_errors=True)
        shutil.copytree("start", "archive")
        if (status := status_of(fork(lambda step=step: add_until(step)))) != -signal.SIGKILL:
            break
        outcomes.append(after_a_stop())
    return {"last": status, "outcomes": outcomes}


def full():
    """In a mount namespace of its own."""
    os.mkdir("archive")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", "archive"], check=True)
    report("add", "archive", "a", BOUND)
    outcomes = []
    for pages in range(3):
        shutil.rmtree("archive/b.drive", ignore_errors=True)
        disk = os.statvfs("archive")
        Path("archive/ballast").write_bytes(bytes((disk.f_bavail - pages) * disk.f_frsize))
        done = lidar("add", "archive", "b", BOUND)
        os.unlink("archive/ballast")
        outcomes.append({"exit": done.status, "said": done.err, **after_a_stop()})
    return outcomes


def raced():
    """Parts of a drive, all of it, and two other drives that want one name."""
    report("add", "warm", "a", BOUND)
    wanted = [["a", f"--part={index}/3"] for index in range(3)]
    wanted += [["a"], ["b", "--name=one"], ["c", "--name=one"]]
    gate, opener = os.pipe()

    def add(words):
        os.read(gate, 1)
        return lidar("add", "archive", *words, BOUND).status

    pids = [fork(lambda words=words: add(words)) for words in wanted]
    os.write(opener, bytes(len(pids)))
    return [status_of(pid) for pid in pids]


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    print(json.dumps({"killed": killed, "full": full, "raced": raced}[sys.argv[1]]()))
