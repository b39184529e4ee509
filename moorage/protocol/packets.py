"""One JSON message a packet on a local socket, with descriptors beside it."""

import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import msgspec

from moorage.errors import MoorageError

# Well under the kernel's default socket buffer, so a packet is never too large to send.
MAX_PACKET_BYTES = 16 * 1024

Message = TypeVar("Message")


class ProtocolError(MoorageError):
    """The other end sent something oversized, garbled, out of turn or not its to send."""


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def connect(path: str, timeout_s: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        sock.settimeout(timeout_s)
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_of(sock: socket.socket) -> Peer:
    """Who connected, as the kernel saw it."""
    credentials = struct.Struct("iII")
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return Peer(*credentials.unpack(raw))


def send(sock: socket.socket, message: msgspec.Struct, fds: Sequence[int] = ()) -> None:
    packet = msgspec.json.encode(message)
    if len(packet) > MAX_PACKET_BYTES:
        raise ProtocolError(f"a message of {len(packet)} bytes is over {MAX_PACKET_BYTES}")
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    sock.sendmsg([packet], rights if fds else [], socket.MSG_NOSIGNAL)


def receive(
    sock: socket.socket, decoder: msgspec.json.Decoder[Message], max_fds: int = 0
) -> tuple[Message, list[int]]:
    """The next message and its descriptors. Raises EOFError once the other end has closed."""
    room = socket.CMSG_LEN(4 * max_fds) if max_fds else 0
    packet, ancillary, flags, _ = sock.recvmsg(MAX_PACKET_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    fds = [
        fd
        for _, kind, data in ancillary
        if kind == socket.SCM_RIGHTS
        for (fd,) in struct.iter_unpack("i", data)
    ]
    try:
        if flags & socket.MSG_TRUNC:
            raise ProtocolError(f"a message is over {MAX_PACKET_BYTES} bytes")
        if flags & socket.MSG_CTRUNC:
            raise ProtocolError(f"a message carries more than {max_fds} descriptors")
        if not packet:
            raise EOFError("the other end closed the connection")
        return decode(decoder, packet), fds
    except BaseException:
        for fd in fds:
            os.close(fd)
        raise


def decode(decoder: msgspec.json.Decoder[Message], raw: bytes) -> Message:
    try:
        return decoder.decode(raw)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"a garbled message: {error}") from error
