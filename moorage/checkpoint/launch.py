"""Get a flusher: the job's, from the node daemon, or else one of our own."""

import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from moorage.checkpoint.flusher import JOB_SIGNALS
from moorage.checkpoint.forks import keep_from_children
from moorage.checkpoint.log import say
from moorage.checkpoint.pages import Pages
from moorage.errors import CheckpointError
from moorage.protocol import job, packets
from moorage.protocol.flusher import FROM_FLUSHER, Open, Opened, Refused
from moorage.units import printable

_DAEMON_WAIT_S = 3.0
# Python can take this long to start from a busy shared file system.
_FLUSHER_WAIT_S = 60.0
# Only a bound: pages are allocated as saves need them.
_DEFAULT_POOL_BYTES = 2 << 30
FAULTS = (OSError, EOFError, packets.ProtocolError)

_Answer = TypeVar("_Answer")


class Connection(NamedTuple):
    sock: socket.socket
    pool: Pages
    chunk_bytes: int
    # Set if the flusher is our child, and so ours to reap.
    process: subprocess.Popen[bytes] | None


class Child(NamedTuple):
    """A flusher of our own that has been started, and not yet spoken to."""

    sock: socket.socket
    process: subprocess.Popen[bytes]

    def end(self) -> None:
        self.sock.close()
        self.process.kill()
        self.process.wait()


def default_pool_bytes() -> int:
    return min(_DEFAULT_POOL_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)


def current_umask() -> int:
    """os.umask can only read it by changing it, under the feet of other threads."""
    found = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else 0o077


def connect(folders: list[int], request: Open, child: Child | None) -> Connection:
    daemon_path = None if child else os.environ.get(job.SOCKET_VARIABLE)
    greet = functools.partial(_open_pool, folders, request)
    try:
        sock, (pool, chunk_bytes), process = reach(greet, daemon_path, request.pool_bytes, child)
    except FAULTS as error:
        raise CheckpointError(f"cannot start a flusher: {error}") from error
    return Connection(sock, pool, chunk_bytes, process)


def reach(
    greet: Callable[[socket.socket], _Answer],
    daemon_path: str | None,
    pool_bytes: int | None,
    child: Child | None = None,
) -> tuple[socket.socket, _Answer, subprocess.Popen[bytes] | None]:
    """The first flusher that `greet` gets an answer from, with its process if it is our own.

    `greet` raises one of FAULTS if it is refused, as this does if no flusher is left to try.
    """
    if daemon_path:
        try:
            sock = ask_daemon(daemon_path)
            return sock, _greet_in_time(greet, sock), None
        except FAULTS as error:
            say(
                f"no flusher from the node daemon at {printable(daemon_path)} "
                f"({printable(str(error))}); starting one inside the job"
            )
    try:
        return _greet_own(greet, child or start_own(pool_bytes))
    except (EOFError, ConnectionError):
        # An isolated Python does not find a Moorage on PYTHONPATH or in ~/.local.
        return _greet_own(greet, start_own(pool_bytes, isolated=False))


def ask_daemon(path: str) -> socket.socket:
    with packets.connect(path, _DAEMON_WAIT_S) as daemon:
        packets.send(daemon, job.Hello(job.VERSION, "flusher"))
        answer, fds = packets.receive(daemon, job.TO_JOB, max_fds=1)
    if not fds:
        refusal = answer.reason if isinstance(answer, job.Refused) else "it sent no socket"
        raise packets.ProtocolError(refusal)
    return socket.socket(fileno=fds[0])


def start_own(pool_bytes: int | None, *, isolated: bool = True) -> Child:
    pool_bytes = pool_bytes or default_pool_bytes()
    control, its_control = packets.pair()
    ours, theirs = packets.pair()
    with control, its_control, theirs, contextlib.ExitStack() as on_failure:
        on_failure.callback(ours.close)
        packets.send(control, job.Adopt(), [theirs.fileno()])
        command = job.flusher_command(sys.executable, its_control.fileno(), pool_bytes)
        environment = dict(os.environ)
        if not isolated:
            command.remove("-I")
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        # The mask is inherited, and covers the child until it has set these to be ignored.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[its_control.fileno()],
                cwd="/",
                env=environment,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        on_failure.pop_all()
    return Child(keep_from_children(ours), process)


def _greet_own(
    greet: Callable[[socket.socket], _Answer], child: Child
) -> tuple[socket.socket, _Answer, subprocess.Popen[bytes]]:
    try:
        return child.sock, _greet_in_time(greet, child.sock), child.process
    except BaseException:
        child.end()
        raise


def _greet_in_time(greet: Callable[[socket.socket], _Answer], sock: socket.socket) -> _Answer:
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(keep_from_children(sock))
        sock.settimeout(_FLUSHER_WAIT_S)
        answer = greet(sock)
        sock.settimeout(None)
        on_failure.pop_all()
    return answer


def _open_pool(folders: list[int], request: Open, sock: socket.socket) -> tuple[Pages, int]:
    packets.send(sock, request, folders)
    answer, fds = packets.receive(sock, FROM_FLUSHER, max_fds=1)
    with contextlib.ExitStack() as on_failure:
        for fd in fds:
            on_failure.callback(os.close, fd)
        if not isinstance(answer, Opened) or not fds:
            refusal = answer.reason if isinstance(answer, Refused) else "it sent no pool"
            raise packets.ProtocolError(refusal)
        pool = Pages(fds[0], answer.pool_bytes)
        on_failure.pop_all()
    return pool, answer.chunk_bytes
