"""Chooses how Slurm is reached, and holds the backend that goes through pyslurm."""

import json
import logging
import math
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from moorage.errors import BadInputError
from moorage.slurm import commands
from moorage.slurm.commands import Commands, Row, SlurmError
from moorage.units import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

# libslurm reads slurm.conf once, and pyslurm leaks.
_WORKER_LIFE_S = 300
# How long the commands stand in after a fault, before pyslurm is tried again.
_ASIDE_S = 600
_EVERY_CALL = "every call"


def connect(
    choice: Literal["auto", "commands", "pyslurm"], environment: Mapping[str, str] | None = None
) -> Commands:
    why = "planner.slurm_backend says so"
    if choice != "commands":
        try:
            backend = Pyslurm(environment)
        except (_UnusableError, SlurmError) as error:
            why = f"pyslurm cannot be used: {error}"
        else:
            log.info("reaching Slurm through pyslurm %s", backend.version)
            return backend
    if choice == "pyslurm":
        raise BadInputError(f'planner.slurm_backend is "pyslurm", but {why}')
    log.info("reaching Slurm by its commands; %s", why)
    return Commands(environment)


class _UnusableError(Exception):
    """pyslurm is missing, is for another release, or has crashed."""


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._link, theirs = socket.socketpair()
        self._answers = self._link.makefile("rb")
        self._retires_at = time.monotonic() + _WORKER_LIFE_S
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moorage.slurm.pyslurm_worker"],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def is_fit(self) -> bool:
        return self._process.poll() is None and time.monotonic() < self._retires_at

    def ask(self, call: str, *arguments: object) -> dict[str, Any]:
        self._link.settimeout(commands.TIMEOUT_S)
        try:
            self._link.sendall(json.dumps([call, arguments]).encode() + b"\n")
            return dict(json.loads(self._answers.readline()))
        except TimeoutError:
            self.end()
            raise SlurmError(f"pyslurm {call}: no answer in {commands.TIMEOUT_S} s") from None
        except (OSError, ValueError):
            self.end()
            raise _UnusableError(f"it crashed, with status {self._process.returncode}") from None

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._link.close()


class Pyslurm(Commands):
    """Leaves to the commands whatever pyslurm cannot do, or has lately failed at.

    Threads may share it: each call has a worker to itself.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        super().__init__(environment)
        self._lock = threading.Lock()
        self._aside_until: dict[str, float] = {}
        self.version = ""
        self._idle = [self._new_worker()]

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().end()

    def job_rows(self, job: str | None = None) -> list[Row]:
        rows = self._call(super().job_rows, job, able=job is None or job.isdecimal())
        return [dict(zip(row, commands.cleaned(row.values()), strict=True)) for row in rows]

    def reservation_rows(self) -> list[Row]:
        return self._call(super().reservation_rows)

    def free_licenses(self) -> dict[str, int]:
        return self._call(super().free_licenses)

    def create_reservation(self, name: str, hosts: str, uid: int, lease_s: float) -> None:
        self._call(super().create_reservation, name, hosts, uid, lease_s)

    def update_reservation(self, name: str, lease_s: float, hosts: str | None = None) -> None:
        self._call(super().update_reservation, name, lease_s, hosts)

    def delete_reservation(self, name: str) -> None:
        self._call(super().delete_reservation, name)

    def set_reservation(self, job: str, name: str) -> None:
        # pyslurm sends no empty string, so it cannot detach a job.
        self._call(super().set_reservation, job, name, able=bool(name) and _plain([job]))

    def set_start(self, jobs: Sequence[str], delay_s: float) -> None:
        self._call(super().set_start, list(jobs), delay_s, able=_plain(jobs))

    def requeue(self, jobs: Sequence[str]) -> None:
        self._call(super().requeue, list(jobs), able=_plain(jobs))

    def cancel(self, jobs: Sequence[str]) -> None:
        self._call(super().cancel, list(jobs))

    def send_signal(self, job: str, name: str, batch: bool) -> None:
        self._call(super().send_signal, job, name, batch)

    def notify(self, raw_id: int, text: str) -> None:
        self._call(super().notify, raw_id, text)

    def _call(self, command: Callable[..., T], *arguments: object, able: bool = True) -> T:
        call = command.__name__
        aside_until = max(self._aside_until.get(each, -math.inf) for each in (call, _EVERY_CALL))
        if not able or time.monotonic() < aside_until:
            return command(*arguments)
        try:
            answer = self._ask(call, arguments)
        except SlurmError as error:
            # The silence may be the library's, not the controller's.
            self._set_aside(_EVERY_CALL, str(error))
            raise
        except _UnusableError as error:
            self._set_aside(_EVERY_CALL, str(error))
            return command(*arguments)
        if "refusal" in answer:
            raise SlurmError(f"pyslurm {call}: {printable(answer['refusal'])}")
        if "fault" in answer:
            self._set_aside(call, answer["fault"])
        if "value" not in answer:
            return command(*arguments)
        value: T = answer["value"]
        return value

    def _set_aside(self, call: str, why: str) -> None:
        self._aside_until[call] = time.monotonic() + _ASIDE_S
        text = "pyslurm failed (%s); Slurm's commands serve %s for %d s"
        log.warning(text, printable(why), call, _ASIDE_S)

    def _ask(self, call: str, arguments: Sequence[object]) -> dict[str, Any]:
        with self._lock:
            for unfit in [worker for worker in self._idle if not worker.is_fit]:
                self._idle.remove(unfit)
                unfit.end()
            worker = self._idle.pop() if self._idle else None
        worker = worker or self._new_worker()
        answer = worker.ask(call, *arguments)
        with self._lock:
            self._idle.append(worker)
        return answer

    def _new_worker(self) -> _Worker:
        """Each is checked, since Slurm or pyslurm may be upgraded under a running planner."""
        try:
            worker = _Worker(self._environment)
        except OSError as error:
            raise _UnusableError(f"cannot start {sys.executable}: {error.strerror}") from None
        answer = worker.ask("version")
        try:
            if "value" not in answer:
                raise _UnusableError(printable(answer.get("fault") or answer["refusal"]))
            ours, slurms = answer["value"], self.run("scontrol", "--version").strip()
            if _release(ours) != _release(slurms):
                raise _UnusableError(printable(f"its version, {ours}, is not for {slurms}"))
        except BaseException:
            worker.end()
            raise
        self.version = ours
        return worker


def _plain(jobs: Sequence[str]) -> bool:
    """pyslurm changes a job by its number, so it cannot address an array's element."""
    return all(job.isdecimal() for job in jobs)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
