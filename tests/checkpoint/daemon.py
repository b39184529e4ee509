"""A stand-in for the node daemon: it hands out a real flusher, and sends what a test tells it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from moorage.protocol import job, packets
from tests.support import wait_for

WATCHED_FLUSHER = Path(__file__).parent / "programs" / "watched_flusher.py"


class StandInDaemon:
    """`answer` is "welcome", "refuse" or "nothing". `trap` goes to the watched flusher."""

    def __init__(self, path, answer="welcome", pool_bytes=8 << 20, trap=None):
        self.path, self.heard, self.lines = path, [], []
        self.flusher = None
        self._answer, self._pool_bytes, self._trap = answer, pool_bytes, trap
        self._lock = threading.Lock()
        self._control = None
        self._connections = []
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(path)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                sock, _ = self._listener.accept()
                self._connections.append(sock)
                if self._answer != "nothing":
                    threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with contextlib.suppress(OSError, EOFError), sock:
            hello, _ = packets.receive(sock, job.FROM_JOB)
            if self._answer == "refuse":
                packets.send(sock, job.Refused("not in a job"))
            elif hello.role == "flusher":
                with self.new_client() as client:
                    packets.send(sock, job.Welcome(job.VERSION), [client.fileno()])
            else:
                packets.send(sock, job.Welcome(job.VERSION))
                self.lines.append(sock)
                while True:
                    self.heard.append(packets.receive(sock, job.FROM_JOB)[0])

    def new_client(self):
        """A socket to the flusher, which is started if need be."""
        with self._lock:
            if not self.flusher or self.flusher.poll() is not None:
                self._start_flusher()
            ours, theirs = packets.pair()
            with theirs:
                packets.send(self._control, job.Adopt(), [theirs.fileno()])
            return ours

    def _start_flusher(self):
        self._control, theirs = packets.pair()
        with theirs:
            command = job.flusher_command(sys.executable, theirs.fileno(), self._pool_bytes)
            if self._trap:
                command = [sys.executable, WATCHED_FLUSHER, *map(str, self._trap), *command[-2:]]
            self.flusher = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def send(self, message):
        wait_for(lambda: self.lines, "the job to connect")
        for line in self.lines:
            with contextlib.suppress(OSError):
                packets.send(line, message)

    def notify(self, id=1, wait=True, lease_s=60, **more):
        reason = "preemption" if wait else "time-limit"
        now = time.time()
        notice = job.Notice(
            id, reason, now + 30, now + lease_s, wait, f"moorage: notice {id}", **more
        )
        self.send(notice)
        return notice

    @property
    def progress(self):
        return [message for message in self.heard if isinstance(message, job.Progress)]

    def wait_until_waiting(self, waiting=True):
        wait_for(lambda: self.progress and self.progress[-1].waiting == waiting, f"{waiting=}")

    def stop(self):
        """As if it had died. Its flusher lives on for as long as it has clients."""
        for sock in [self._listener, *self._connections]:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        if self._control:
            self._control.close()

    def end_stall(self):
        self.flusher.send_signal(signal.SIGWINCH)

    def end_flusher(self):
        if self.flusher:
            self.flusher.kill()
            self.flusher.wait()


def wait_until_stopped(daemon):
    wait_for(lambda: daemon.flusher, "a flusher")
    process = psutil.Process(daemon.flusher.pid)
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the flusher to reach its trap")
    return process
