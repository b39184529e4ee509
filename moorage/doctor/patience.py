"""Waits for programs and for checks, but never for long: a sick host hangs in many ways."""

import contextlib
import os
import pwd
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from moorage.units import format_time, printable

Result = TypeVar("Result")
_NOBODY = 65534


@dataclass(frozen=True)
class Ran:
    # None if it could not start, or did not end.
    status: int | None
    output: str

    @property
    def last_words(self) -> str:
        lines = self.output.strip().splitlines()
        return printable(" | ".join(lines[-2:]), 300) or f"exit status {self.status}"


def run(
    argv: Sequence[str],
    timeout_s: float,
    environment: Mapping[str, str] | None = None,
    *,
    as_a_user: bool = False,
) -> Ran:
    """With `as_a_user`, root drops to nobody, since what works for root may not for users."""
    user: dict[str, Any] = {}
    if as_a_user and os.geteuid() == 0:
        uid, gid = ordinary_user()
        user = {"user": uid, "group": gid, "extra_groups": []}
    try:
        process = subprocess.Popen(
            argv,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            **user,
        )
    except OSError as error:
        return Ran(None, f"cannot run {argv[0]}: {error.strerror}")
    try:
        output = process.communicate(timeout=timeout_s)[0]
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        # One that is stuck in a driver does not even die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=0.5)
        return Ran(None, f"{argv[0]} gave no answer in {format_time(timeout_s)}")
    return Ran(process.returncode, output.decode(errors="replace"))


def ordinary_user() -> tuple[int, int]:
    if os.geteuid() != 0:
        return os.geteuid(), os.getegid()
    try:
        entry = pwd.getpwnam("nobody")
    except KeyError:
        return _NOBODY, _NOBODY
    return entry.pw_uid, entry.pw_gid


def start(task: Callable[[], Result]) -> Future[Result]:
    """On a thread that does not keep the process alive, as an executor's would."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def result_by(future: Future[Result], deadline: float) -> Result:
    """Raises TimeoutError once time.monotonic() has passed `deadline`."""
    return future.result(max(0, deadline - time.monotonic()))
