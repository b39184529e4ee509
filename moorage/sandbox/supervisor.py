"""The parent of every process in a sandbox.

slurmstepd, flushers and jobs all leave their parents. As their subreaper this process inherits
them, so it can end exactly what the sandbox started. Run as: supervisor.py SOCKET_FD.
"""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
import sys
import time

import msgspec
import psutil

_PR_SET_CHILD_SUBREAPER = 36
_REAP_S = 0.2
_GRACE_S = 2


class Start(msgspec.Struct, tag=True):
    name: str
    argv: list[str]
    environment: dict[str, str]
    log: str


class Find(msgspec.Struct, tag=True):
    name: str


class Stop(msgspec.Struct, tag=True):
    pass


Order = Start | Find | Stop


def request(path: str, order: Order) -> int:
    """The pid of the process that the order names, or 0 if it does not run."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        sock.connect(path)
        sock.sendall(msgspec.json.encode(order))
        sock.shutdown(socket.SHUT_WR)
        return int(sock.makefile("rb").read() or 0)


def end_processes(root: psutil.Process) -> None:
    """End all of `root`'s descendants, politely at first."""
    kill_at = time.monotonic() + _GRACE_S
    told: set[psutil.Process] = set()
    while alive := [child for child in root.children(recursive=True) if _runs(child)]:
        for child in alive:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    child.kill()
                elif child not in told:
                    child.terminate()
        told.update(alive)
        time.sleep(0.02)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _start(order: Start) -> subprocess.Popen[bytes]:
    with open(order.log, "ab") as log:
        return subprocess.Popen(
            order.argv,
            env=order.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _reap(children: dict[str, subprocess.Popen[bytes]]) -> None:
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            for name in [name for name, child in children.items() if child.pid == pid]:
                children.pop(name).returncode = 0


def main() -> None:
    # Whoever brought the sandbox up is left with no child to wait for.
    if os.fork():
        return
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    listener = socket.socket(fileno=int(sys.argv[1]))
    path = listener.getsockname()
    children: dict[str, subprocess.Popen[bytes]] = {}
    connection = None
    try:
        # Once the folder is deleted, nobody could ask for the end any more.
        while os.path.exists(path):
            ready = select.select([listener], [], [], _REAP_S)[0]
            _reap(children)
            if not ready:
                continue
            connection = listener.accept()[0]
            order = msgspec.json.Decoder(Order).decode(connection.makefile("rb").read())
            if isinstance(order, Stop):
                break
            with connection, contextlib.suppress(OSError):
                if isinstance(order, Start) and order.name not in children:
                    children[order.name] = _start(order)
                child = children.get(order.name)
                connection.sendall(b"%d" % (child.pid if child else 0))
    finally:
        # A Stop's connection closes as this process exits, which tells the caller that all is over.
        end_processes(psutil.Process())
        _reap(children)
        os._exit(0)


if __name__ == "__main__":
    main()
