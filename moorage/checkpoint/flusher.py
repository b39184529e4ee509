"""The flusher process: `python -m moorage.checkpoint.flusher CONTROL_FD POOL_BYTES`.

It serves every client handed to it on the control socket, and ends when that socket and all the
clients have closed and their captured saves are written. It exits 1 if a client's last save
failed. It imports neither NumPy nor torch.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from moorage.checkpoint.intake import serve
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Pool
from moorage.protocol import packets
from moorage.protocol.job import Adopt, FlushBehind

# Meant for the job; the flusher is there to outlive it.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Client(threading.Thread):
    def __init__(self, fd: int, pool: Pool, pace: Pace) -> None:
        super().__init__()
        self._serve: Callable[[], bool | None] = partial(serve, fd, pool, pace)
        self.failed = True

    def run(self) -> None:
        self.failed = self._serve() is False


def _lift_at_hang_up(control: socket.socket, pace: Pace) -> None:
    with control, contextlib.suppress(OSError):
        while control.recv(packets.MAX_PACKET_BYTES):
            pass
    pace.limit(None)


def main(arguments: list[str]) -> int:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if len(arguments) != 2 or not all(map(str.isdecimal, arguments)):
        print("usage: python -m moorage.checkpoint.flusher CONTROL_FD POOL_BYTES", file=sys.stderr)
        return 2
    os.umask(0)  # Each client's own is applied to its files.
    pool = Pool(int(arguments[1]))
    pace = Pace()
    decoder: msgspec.json.Decoder[Adopt | FlushBehind] = msgspec.json.Decoder(Adopt | FlushBehind)
    clients: list[_Client] = []
    with socket.socket(fileno=int(arguments[0])) as control:
        control.setblocking(True)
        while True:
            try:
                message, fds = packets.receive(control, decoder, max_fds=1)
            except (packets.ProtocolError, ConnectionResetError):
                continue
            except EOFError:
                break
            if isinstance(message, FlushBehind):
                pace.limit(message.bytes_per_s)
                lift = partial(_lift_at_hang_up, control.dup(), pace)
                threading.Thread(target=lift, daemon=True).start()
                break
            for fd in fds:
                clients = [client for client in clients if client.is_alive()]
                clients.append(_Client(fd, pool, pace))
                clients[-1].start()
    # Not left to Python's exit, during which newer releases refuse to start a thread.
    for client in clients:
        client.join()
    return int(any(client.failed for client in clients))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
