"""The flusher process: `python -m moorage.checkpoint.flusher CONTROL_FD POOL_BYTES`.

It serves every client handed to it on the control socket, and ends when that socket and all the
clients have closed and their captured saves are written. It imports neither NumPy nor torch.
"""

import os
import signal
import socket
import sys
import threading

import msgspec

from moorage.checkpoint.intake import serve
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Pool
from moorage.protocol import packets
from moorage.protocol.job import Adopt

# Meant for the job; the flusher is there to outlive it.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(arguments: list[str]) -> int:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if len(arguments) != 2 or not all(map(str.isdecimal, arguments)):
        print("usage: python -m moorage.checkpoint.flusher CONTROL_FD POOL_BYTES", file=sys.stderr)
        return 2
    os.umask(0)  # Each client's own is applied to its files.
    pool = Pool(int(arguments[1]))
    pace = Pace()
    decoder = msgspec.json.Decoder(Adopt)
    clients: list[threading.Thread] = []
    with socket.socket(fileno=int(arguments[0])) as control:
        control.setblocking(True)
        while True:
            try:
                _, fds = packets.receive(control, decoder, max_fds=1)
            except (packets.ProtocolError, ConnectionResetError):
                continue
            except EOFError:
                break
            for fd in fds:
                clients = [client for client in clients if client.is_alive()]
                clients.append(threading.Thread(target=serve, args=(fd, pool, pace)))
                clients[-1].start()
    # Not left to Python's exit, during which newer releases refuse to start a thread.
    for client in clients:
        client.join()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
