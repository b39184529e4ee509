"""Processes on a node take turns on a path. docs/offload-site.md has the rules.

Turns are only advice, so whatever goes wrong with them, the transfers go ahead.
"""

import os
import threading
import weakref
from contextlib import AbstractContextManager

from moorage.offload.turns.devices import is_remote
from moorage.offload.turns.gate import Gate
from moorage.offload.turns.holder import hold_turns

SWITCH_VARIABLE = "MOORAGE_OFFLOAD_TURNS"


class Turns:
    """This process's turn on the device with that st_dev. All of one device share it."""

    def __init__(self, device: int) -> None:
        with _lock:
            self._share = _shares.get(device) or _Share(device)
            self._share.users.add(self)

    def held(self) -> AbstractContextManager[None]:
        """Goes round one transfer, in any thread."""
        return self._share.gate

    def close(self) -> None:
        # Takes no lock, since a finalizer may run in a thread that holds it.
        self._share.users.discard(self)


class _Share:
    def __init__(self, device: int) -> None:
        self.gate = Gate()
        self.users: weakref.WeakSet[Turns] = weakref.WeakSet()
        self._device = device
        try:
            threading.Thread(target=self._run, name="moorage-turns", daemon=True).start()
        except RuntimeError:
            self.gate.open()
        else:
            _shares[device] = self

    def _run(self) -> None:
        try:
            switch = os.environ.get(SWITCH_VARIABLE)
            if switch == "all" or (switch != "off" and not is_remote(self._device)):
                hold_turns(self._device, self.gate, self._is_used)
        finally:
            self.gate.open()
            with _lock:
                if _shares.get(self._device) is self:
                    del _shares[self._device]

    def _is_used(self) -> bool:
        with _lock:
            if not self.users and _shares.get(self._device) is self:
                del _shares[self._device]
            return bool(self.users)


_lock = threading.Lock()
_shares: dict[int, _Share] = {}


def _forget() -> None:
    """A forked child has neither the threads nor the sockets, and may find any lock held."""
    global _lock
    _lock = threading.Lock()
    while _shares:
        _, share = _shares.popitem()
        share.gate = Gate()
        share.gate.open()


os.register_at_fork(after_in_child=_forget)
