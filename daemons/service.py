"""What it takes to be a daemon: a log, a claim on a folder, and enough descriptors."""

import fcntl
import logging
import os
import resource
from pathlib import Path

from moorage.errors import MoorageError


def start_service(name: str, folder: Path, mode: int) -> None:
    """Refuses to be the second daemon in `folder`."""
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {name}: %(message)s")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            raise MoorageError(f"{folder} belongs to another user; run the daemon as its owner")
        folder.chmod(mode)
        # Held until the process ends. Users cannot open it, so they cannot take it first.
        lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR | os.O_CLOEXEC, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise MoorageError(f"another daemon is already running in {folder}") from None
    except OSError as error:
        raise MoorageError(f"{folder}: {error.strerror}") from None
