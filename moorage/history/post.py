"""Messages and frames between ranks, over MPI, from one thread that never blocks in it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moorage.protocol.history import Place

_WORDS, _BYTES = 1, 2


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Lend(_Message):
    """The frame's bytes follow. It is answered by Held or Declined."""

    number: int
    attempt: int
    size_bytes: int
    xxh3: str
    parts: list[tuple[int, int]]


class Held(_Message):
    number: int


class Declined(_Message):
    number: int


class Placed(_Message):
    """It is in its owner's folder, and synced."""

    number: int
    place: Place


class Trouble(_Message):
    """The lender cannot flush it, and keeps it until it is released."""

    number: int


class Want(_Message):
    number: int


class Here(_Message):
    """The frame's bytes follow, unless the size is 0: the lender has evicted it."""

    number: int
    size_bytes: int


class Release(_Message):
    number: int


Message = Lend | Held | Declined | Placed | Trouble | Want | Here | Release
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

# MPI may yet use the buffers of a transfer that was given up on.
_abandoned: list[object] = []


class Post:
    def __init__(self, comm: Any) -> None:
        self._mpi, self._comm = sys.modules["mpi4py.MPI"], comm
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self._status = self._mpi.Status()
        self._requests: list[Any] = []
        self._afterwards: list[tuple[object, Callable[[], object] | None]] = []
        self._gathering: tuple[Any, object, NDArray[np.float64]] | None = None
        # Over all ranks, 0 once every message has arrived.
        self.in_transit = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    def send(
        self,
        to: int,
        message: Message,
        views: list[memoryview] | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        text = msgspec.msgpack.encode(message)
        self.in_transit += 1
        self._track(self._comm.Isend(text, to, _WORDS), text, None)
        if views:
            self._transfer(self._comm.Isend, to, views, then)

    def receive(self, origin: int, views: list[memoryview], then: Callable[[], object]) -> None:
        """The bytes that follow the message that has just come from there."""
        self._transfer(self._comm.Irecv, origin, views, then)

    def _transfer(
        self, start: Any, peer: int, views: list[memoryview], then: Callable[[], object] | None
    ) -> None:
        mpi = self._mpi
        if len(views) == 1:
            self._track(start([views[0], mpi.BYTE], peer, _BYTES), views, then)
            return
        addresses = [mpi.Get_address(view) for view in views]
        pieces = mpi.BYTE.Create_hindexed(list(map(len, views)), addresses).Commit()
        self._track(start([mpi.BOTTOM, 1, pieces], peer, _BYTES), views, then)
        pieces.Free()

    def _track(self, request: Any, buffer: object, then: Callable[[], object] | None) -> None:
        self._requests.append(request)
        self._afterwards.append((buffer, then))

    def arrivals(self) -> Iterator[tuple[int, Message]]:
        status = self._status
        while found := self._comm.Improbe(self._mpi.ANY_SOURCE, _WORDS, status):
            origin, text = status.Get_source(), bytearray(status.Get_count())
            found.Recv(text)
            self.in_transit -= 1
            yield origin, _DECODER.decode(text)

    def finish_some(self) -> bool:
        done = self._mpi.Request.Testsome(self._requests) if self._requests else None
        thens = [self._afterwards[index][1] for index in sorted(done or ())]
        for index in sorted(done or (), reverse=True):
            del self._requests[index], self._afterwards[index]
        for then in filter(None, thens):
            then()
        return bool(done)

    @property
    def is_gathering(self) -> bool:
        return self._gathering is not None

    def start_gathering(self, row: tuple[float, ...]) -> None:
        own, table = np.array(row, np.float64), np.empty((self.size, len(row)))
        self._gathering = self._comm.Iallgather(own, table), own, table

    def gathered(self) -> NDArray[np.float64] | None:
        """Every rank's row, once all have come."""
        # Each Test moves the collective on by about one round.
        if not self._gathering or not any(self._gathering[0].Test() for _ in range(4)):
            return None
        table, self._gathering = self._gathering[2], None
        return table

    def close(self, *, is_quiet: bool) -> None:
        if is_quiet:
            self._comm.Free()
        else:
            _abandoned.append(self)
