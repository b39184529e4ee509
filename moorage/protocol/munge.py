"""Makes and checks MUNGE credentials, through libmunge."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint32, c_void_p

from moorage.errors import MoorageError

_OPTION_SOCKET = 8


class MungeError(MoorageError):
    """munged is away, or the credential is not a good one."""


class Munge:
    def __init__(self, socket_path: str | None = None) -> None:
        try:
            library = ctypes.CDLL("libmunge.so.2")
        except OSError:
            raise MungeError("libmunge is missing; on Debian: apt-get install libmunge2") from None
        library.munge_ctx_create.restype = c_void_p
        library.munge_ctx_strerror.restype = c_char_p
        library.munge_ctx_strerror.argtypes = [c_void_p]
        library.munge_encode.argtypes = [POINTER(c_void_p), c_void_p, c_char_p, c_int]
        self._library = library
        self._free = ctypes.CDLL(None).free
        self._socket_path = socket_path

    def encode(self, payload: bytes) -> bytes:
        credential = c_void_p()
        context = self._context()
        try:
            status = self._library.munge_encode(byref(credential), context, payload, len(payload))
            self._check(status, context)
            return ctypes.string_at(credential)
        finally:
            self._release(credential, context)

    def decode(self, credential: bytes) -> tuple[bytes, int]:
        """The payload, and the uid that made the credential."""
        payload, size, uid = c_void_p(), c_int(), c_uint32()
        context = self._context()
        try:
            status = self._library.munge_decode(
                credential, context, byref(payload), byref(size), byref(uid), None
            )
            self._check(status, context)
            return ctypes.string_at(payload, size.value) if payload else b"", uid.value
        finally:
            self._release(payload, context)

    def _context(self) -> c_void_p:
        # One for each call, because a context must not be shared between threads.
        context = c_void_p(self._library.munge_ctx_create())
        if self._socket_path:
            self._library.munge_ctx_set(context, _OPTION_SOCKET, self._socket_path.encode())
        return context

    def _check(self, status: int, context: c_void_p) -> None:
        if status != 0:
            reason = self._library.munge_ctx_strerror(context) or b"unknown error"
            raise MungeError(f"MUNGE: {reason.decode(errors='replace')}")

    def _release(self, buffer: c_void_p, context: c_void_p) -> None:
        self._free(buffer)
        self._library.munge_ctx_destroy(context)
