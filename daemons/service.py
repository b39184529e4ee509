"""What it takes to be a daemon: a log, a claim on a folder, enough descriptors, and SIGHUP."""

import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import stat
from pathlib import Path

from moorage.config import Config
from moorage.daemons import audit
from moorage.errors import MoorageError


class Hangups:
    """SIGHUP as a descriptor, so that one which comes before anyone waits for it is kept.

    Make it before the configuration is first read.
    """

    def __init__(self) -> None:
        self._heard, self._wakeup = socket.socketpair()
        self._heard.setblocking(False)
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGHUP, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})

    def fileno(self) -> int:
        return self._heard.fileno()

    def take(self) -> bool:
        """Whether any has come since the last call."""
        numbers = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                numbers += self._heard.recv(4096)
        return signal.SIGHUP in numbers


def announce_start(config: Config) -> None:
    """To the audit trail, and to systemd if it waits for the word."""
    audit.record(
        "start",
        "started",
        pid=os.getpid(),
        enabled=config.cluster.enabled,
        mode=config.preemption.mode,
    )
    if path := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            sock.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)


def start_service(name: str, folder: Path, mode: int) -> None:
    """Refuses to be the second daemon in `folder`."""
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {name}: %(message)s")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            raise MoorageError(f"{folder} belongs to another user; run the daemon as its owner")
        if folder.stat().st_mode & stat.S_IWOTH:
            raise MoorageError(
                f"any user can write to {folder}; give the daemon a folder of its own"
            )
        # One that holds files has its mode already, or is not ours alone.
        if not any(folder.iterdir()):
            folder.chmod(mode)
        # Held until the process ends. Users cannot open it, so they cannot take it first.
        lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR | os.O_CLOEXEC, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise MoorageError(f"another daemon is already running in {folder}") from None
    except OSError as error:
        raise MoorageError(f"{folder}: {error.strerror}") from None
