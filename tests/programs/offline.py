"""Runs a command in a network that has loopback alone, or fails."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x10000000, 0x40000000, 0x8914, 1

unshare = ctypes.CDLL(None).unshare
uid, gid = os.getuid(), os.getgid()
if unshare(CLONE_NEWNET):
    if unshare(CLONE_NEWUSER | CLONE_NEWNET):
        sys.exit("no private network is allowed here")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
