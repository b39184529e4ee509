"""Close our sockets in a forked child, such as a DataLoader worker.

The flusher and the node daemon learn that a job has ended when its socket closes; a child that
held a copy would hide that.
"""

import os
import socket
import weakref

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_children(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    return sock


def _close_all() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_all)
