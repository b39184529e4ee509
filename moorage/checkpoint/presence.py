"""A file that says that a process is at work in the folder, and whether to believe it.

No lock is used: flock is absent or node-local on many shared file systems, and forked workers
would inherit it. On one node the kernel is asked about the process; from another, its heartbeat.
"""

import contextlib
import os
import socket
import threading
from pathlib import Path
from typing import Self

import msgspec

from moorage.checkpoint.folder import Folder

BEAT_S = 2.0
# Several missed beats. A wrong verdict loses no checkpoint: it fences a job, which fails loudly.
SILENCE_S = 15.0


class Process(msgspec.Struct, frozen=True):
    host: str
    # The boot and the pid namespace within which `pid` has a meaning.
    pid_space: str
    pid: int
    started: str | None
    job: str | None
    restarts: int

    @classmethod
    def this(cls) -> Self:
        job = os.environ.get("SLURM_JOB_ID")
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        return cls(
            host=socket.gethostname(),
            pid_space=_pid_space(),
            pid=os.getpid(),
            started=_start_time(os.getpid()),
            job=job and f"{job} of {os.environ.get('SLURM_CLUSTER_NAME', 'Slurm')}",
            restarts=int(restarts) if restarts.isdecimal() else 0,
        )

    def is_running(self) -> bool | None:
        """None where the kernel cannot say."""
        if self.pid_space != _pid_space() or self.started is None:
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            return None  # Another user's, which /proc may hide.
        return _start_time(self.pid) == self.started


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _start_time(pid: int) -> str | None:
    """What tells a process from a later one with its pid. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in b"ZX" else fields[19].decode()


def announce(folder: Folder, path: str) -> None:
    folder.write(path, msgspec.json.encode(Process.this()))


def look(folder: Folder, path: str) -> tuple[Process, float] | None:
    """Who announced themselves at `path`, and the time of their last beat."""
    try:
        return msgspec.json.decode(folder.read(path), type=Process), folder.stat(path).st_mtime
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


class Heartbeat:
    """Touches a file until stopped."""

    def __init__(self, folder: Folder, path: str) -> None:
        self._stopped = threading.Event()
        own = Folder(os.dup(folder.fd))
        threading.Thread(
            target=self._beat, args=(own, path), name="moorage-heartbeat", daemon=True
        ).start()

    def _beat(self, folder: Folder, path: str) -> None:
        with contextlib.closing(folder):
            while not self._stopped.wait(BEAT_S):
                with contextlib.suppress(OSError):
                    os.utime(path, dir_fd=folder.fd)

    def stop(self) -> None:
        self._stopped.set()
