"""A TCP connection to or from the planner, on which MUNGE vouches for every message.

Each end opens with a magic word and a nonce. A frame is two lengths, a credential and a JSON body.
The credential holds a digest of both nonces, the frame's number and its body, so a frame cannot be
altered, reflected, or replayed to another node.
"""

import asyncio
import hashlib
import secrets
import socket
import struct

import msgspec

from moorage.protocol.munge import Munge, MungeError
from moorage.protocol.packets import Message, ProtocolError, decode

_MAGIC = b"moorage1"
_NONCE_BYTES = 16
_LENGTHS = struct.Struct("!II")
_MAX_CREDENTIAL_BYTES = 1024
# A peer that lost power is noticed within about a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}

HANDSHAKE_S = 5
MAX_HELLO_BYTES = 1024
MAX_MESSAGE_BYTES = 16 << 20

# Every way in which a connection ends; TimeoutError is an OSError.
LINK_ERRORS = (OSError, EOFError, ProtocolError, MungeError)


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, munge: Munge
    ) -> None:
        self._reader, self._writer, self._munge = reader, writer, munge
        self._own_nonce = secrets.token_bytes(_NONCE_BYTES)
        self._their_nonce = b""
        self._sent = self._received = 0
        self._sending = asyncio.Lock()
        self.uid: int | None = None

    async def greet(self) -> None:
        sock = self._writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self._writer.write(_MAGIC + self._own_nonce)
        if await self._reader.readexactly(len(_MAGIC)) != _MAGIC:
            raise ProtocolError("the other end does not speak Moorage's protocol")
        self._their_nonce = await self._reader.readexactly(_NONCE_BYTES)
        if self._their_nonce == self._own_nonce:
            raise ProtocolError("the other end echoes")

    async def send(self, message: msgspec.Struct) -> None:
        body = msgspec.json.encode(message)
        async with self._sending:
            digest = _digest(self._own_nonce + self._their_nonce, self._sent, body)
            credential = await asyncio.to_thread(self._munge.encode, digest)
            self._sent += 1
            self._writer.write(_LENGTHS.pack(len(credential), len(body)) + credential + body)
            await self._writer.drain()

    async def receive(
        self, decoder: msgspec.json.Decoder[Message], max_bytes: int = MAX_MESSAGE_BYTES
    ) -> Message:
        """The first message sets `uid`, and all later ones must come from it."""
        credential_bytes, body_bytes = _LENGTHS.unpack(
            await self._reader.readexactly(_LENGTHS.size)
        )
        if credential_bytes > _MAX_CREDENTIAL_BYTES or body_bytes > max_bytes:
            raise ProtocolError(f"a message of {credential_bytes + body_bytes} bytes is too large")
        credential = await self._reader.readexactly(credential_bytes)
        digest, uid = await asyncio.to_thread(self._munge.decode, credential)
        if self.uid not in (None, uid):
            raise ProtocolError(f"a message from uid {uid} on a connection of uid {self.uid}")
        body = await self._reader.readexactly(body_bytes)
        if digest != _digest(self._their_nonce + self._own_nonce, self._received, body):
            raise ProtocolError("a message does not match its credential")
        self._received += 1
        self.uid = uid
        return decode(decoder, body)

    def close(self) -> None:
        self._writer.close()


def _digest(nonces: bytes, number: int, body: bytes) -> bytes:
    return hashlib.sha256(nonces + number.to_bytes(8) + body).digest()
