"""Finds who keeps a device's queue: the node daemon, else one of the user's own processes.

Those meet at abstract sockets, which leave no file. The first to bind one hosts the queue. All
prefer the same hosts in the same order, and keep looking for a better one, so they end up together.
"""

import contextlib
import os
import socket
import time

from moorage.checkpoint.forks import keep_from_children
from moorage.offload import site
from moorage.offload.turns.host import Host
from moorage.policies.offload.turns import Said, Told
from moorage.protocol import offload as wire
from moorage.protocol import packets
from moorage.protocol.packets import ProtocolError

LINE_ERRORS = (OSError, EOFError, ProtocolError)

# The later names are for while the host of an earlier one is stopped, or is another user.
_NAMES = 4
_WELCOME_S = 0.5
_SEARCH_GAP_S = 1
# From another's bind to its listen.
_RACE_S = 0.005
_RACES = 20


def own_address(device: int, rank: int) -> str:
    return f"\0moorage/offload/{wire.VERSION}/{os.geteuid()}/{device}/{rank}"


class Line:
    """A connection to one who may keep the queue."""

    def __init__(self, address: str, device: int) -> None:
        self._sock = keep_from_children(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._welcome = wire.Welcome(0)
        try:
            self._sock.setblocking(False)
            self._sock.connect(address)
            # Anyone can bind an abstract name.
            if address[0] == "\0" and packets.peer_of(self._sock).uid != os.geteuid():
                raise PermissionError
            packets.send(self._sock, wire.Hello(wire.VERSION, device))
        except OSError:
            self.close()
            raise

    @property
    def quantum_s(self) -> float:
        return self._welcome.quantum_s

    def gives_turns(self, timeout_s: float) -> bool:
        """False for now if it has yet to answer."""
        if not self._welcome.gives_turns and (message := self._receive(timeout_s)):
            if not isinstance(message, wire.Welcome):
                raise ProtocolError("not a welcome")
            self._welcome = message
        return self._welcome.gives_turns

    def say(self, word: Said) -> None:
        packets.send(self._sock, wire.Say(word))

    def hear(self, timeout_s: float) -> Told | None:
        message = self._receive(timeout_s)
        if message is None:
            return None
        if isinstance(message, wire.Tell):
            return message.word
        raise ProtocolError("not a word about a turn")

    def close(self) -> None:
        self._sock.close()

    def _receive(self, timeout_s: float) -> object:
        # The second look is for when it was this process that was stopped meanwhile.
        for wait_s in (timeout_s, 0):
            self._sock.settimeout(wait_s)
            with contextlib.suppress(TimeoutError, BlockingIOError):
                return packets.receive(self._sock, wire.TO_JOB)[0]
        return None


class Lines:
    def __init__(self, device: int) -> None:
        self._device = device
        own = [own_address(device, rank) for rank in range(_NAMES)]
        self._addresses = [*filter(None, [site.daemon_socket()]), *own]
        # Lines that are silent or give no turns stay open, to be heard when that changes.
        self._lines: dict[str, Line] = {}
        self._hosts: dict[str, Host] = {}
        self._best: Line | None = None
        self._search_at = 0.0

    def best(self) -> Line | None:
        """Waits only while it has none."""
        if time.monotonic() >= self._search_at:
            self._best = self._search(0 if self._best else _WELCOME_S)
            self._search_at = time.monotonic() + _SEARCH_GAP_S
        return self._best

    def drop(self, line: Line) -> None:
        line.close()
        self._lines = {address: each for address, each in self._lines.items() if each is not line}
        self._best, self._search_at = None, 0
        # A peer that greets and then hangs up must not make this thread spin.
        time.sleep(_RACE_S)

    def close(self) -> None:
        self._leave(self._addresses)

    def _search(self, timeout_s: float) -> Line | None:
        for rank, address in enumerate(self._addresses):
            try:
                is_new = address not in self._lines
                if is_new:
                    self._lines[address] = self._call(address)
                if self._lines[address].gives_turns(timeout_s if is_new else 0):
                    self._leave(self._addresses[rank + 1 :])
                    return self._lines[address]
            except LINE_ERRORS:
                self._leave([address])
        return None

    def _call(self, address: str) -> Line:
        for _ in range(_RACES if address[0] == "\0" else 0):
            with contextlib.suppress(ConnectionRefusedError):
                return Line(address, self._device)
            try:
                self._hosts[address] = Host(address)
            except OSError:
                time.sleep(_RACE_S)
        return Line(address, self._device)

    def _leave(self, addresses: list[str]) -> None:
        for address in addresses:
            for each in (self._hosts.pop(address, None), self._lines.pop(address, None)):
                if each:
                    each.close()
