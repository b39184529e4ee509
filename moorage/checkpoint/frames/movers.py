"""Carry frames from the cache to a level's scratch file, and from either to their segment."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.checkpoint.direct import aligned_room
from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames import blocks
from moorage.checkpoint.frames.committer import Committer, Placed
from moorage.checkpoint.frames.files import Series, rank_name
from moorage.checkpoint.pace import Pace
from moorage.protocol import history as wire
from moorage.units import printable

# Frames that wait together go in one write, of up to so much.
_BATCH_BYTES, _MOST_IN_A_BATCH = 2 << 20, 128

# A lender may serve hundreds of owners, and keeps open the segments of the latest.
_MOST_SERIES = 32
# An order, its bytes, their checksum, and those of their parts.
_Loaded = tuple[wire.Write, list[memoryview], str, tuple[str, ...]]


class Client(NamedTuple):
    request: wire.OpenHistory
    folder: Folder
    cache: memoryview
    scratch_fds: list[int]
    pace: Pace
    send: Callable[[msgspec.Struct], None]


class Orders:
    """A queue from which an order can be taken back."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[int, wire.Write] = {}
        self._is_ended = False

    def put(self, order: wire.Write) -> None:
        with self._changed:
            self._waiting[order.ticket] = order
            self._changed.notify()

    def take_back(self, ticket: int) -> bool:
        with self._changed:
            return self._waiting.pop(ticket, None) is not None

    def end(self) -> None:
        with self._changed:
            self._is_ended = True
            self._changed.notify_all()

    def batches(self, most: int) -> Iterator[list[wire.Write]]:
        """Each is one owner's."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_ended)
                batch: list[wire.Write] = []
                size_bytes = 0
                for order in self._waiting.values():
                    size_bytes += order.size_bytes
                    is_full = size_bytes > _BATCH_BYTES or len(batch) == most
                    if batch and (is_full or order.owner != batch[0].owner):
                        break
                    batch.append(order)
                for order in batch:
                    del self._waiting[order.ticket]
            if not batch:
                return
            yield batch


def stage(client: Client, orders: Orders, onward: Orders) -> None:
    for (order,) in orders.batches(1):
        assert order.cached and order.staged
        views = blocks.views_of(client.cache, order.cached)
        order, fault = replace(order, xxh3=blocks.checksum(views, order.size_bytes)), None
        assert order.xxh3 and order.staged
        try:
            blocks.write(client.scratch_fds[order.staged.level], order.staged.extents, views)
        except OSError as error:
            fault = printable(error.strerror or str(error), 500)
        client.send(wire.Staged(order.ticket, order.xxh3, fault))
        onward.put(replace(order, staged=None) if fault else order)


class Appender:
    """Two threads `run` it: one gets its frames ready while the other writes."""

    def __init__(self, client: Client, committer: Committer) -> None:
        self._client, self._committer = client, committer
        self._series: dict[tuple[int, int] | None, Series] = {}
        self._turn = threading.Lock()
        self._done_at = 0.0
        self.has_failed = False

    def run(self, orders: Orders) -> None:
        room = memoryview(b"")
        for batch in orders.batches(_MOST_IN_A_BATCH):
            began = time.monotonic()
            needed_bytes = sum(blocks.padded(order.size_bytes) for order in batch if order.staged)
            room = aligned_room(needed_bytes) if len(room) < needed_bytes else room
            loaded = list(self._loaded(batch, room))
            self.has_failed = len(loaded) < len(batch)
            try:
                if loaded:
                    self._write(loaded, began)
            except OSError as error:
                self.has_failed, reason = True, printable(error.strerror or str(error), 500)
                for order, *_ in loaded:
                    self._client.send(wire.Failed(order.ticket, reason))

    def _write(self, loaded: list[_Loaded], began: float) -> None:
        with self._turn:
            placed = self._append(loaded)
            self._committer.add(placed)
            began, self._done_at = max(began, self._done_at), time.monotonic()
            took_s = self._done_at - began
        size_bytes = sum(blocks.padded(each.place.size_bytes) for each in placed)
        self._client.send(wire.Written([each.order.ticket for each in placed], size_bytes, took_s))

    def _loaded(self, batch: list[wire.Write], room: memoryview) -> Iterator[_Loaded]:
        for order in batch:
            if not order.staged:
                views = blocks.views_of(self._client.cache, order.cached or [])
                yield _summed(order, views, blocks.checksum(views, order.size_bytes))
                continue
            size_bytes = blocks.padded(order.size_bytes)
            if fault := self._read_back(order, room[:size_bytes]):
                self._client.send(wire.Failed(order.ticket, fault, is_damaged=True))
                continue
            yield _summed(order, [room[:size_bytes]], order.xxh3 or "")
            room = room[size_bytes:]

    def _read_back(self, order: wire.Write, room: memoryview) -> str | None:
        assert order.staged
        # The cache may still have it, which spares the level a read. The checksum tells.
        at = 0
        for view in blocks.views_of(self._client.cache, order.cached or []):
            room[at : (at := at + len(view))] = view
        if at and blocks.checksum([room], order.size_bytes) == order.xxh3:
            return None
        try:
            blocks.read(self._client.scratch_fds[order.staged.level], order.staged.extents, [room])
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        is_right = blocks.checksum([room], order.size_bytes) == order.xxh3
        return None if is_right else "gave back other bytes than it took"

    def _append(self, loaded: list[_Loaded]) -> list[Placed]:
        client, owner = self._client, loaded[0][0].owner
        if owner not in self._series:
            home = f"../{rank_name(owner[0])}" if owner else "."
            attempt = owner[1] if owner else client.request.attempt
            self._series[owner] = Series(client.folder, home, attempt)
        self._series[owner] = self._series.pop(owner)
        if len(self._series) > _MOST_SERIES:
            del self._series[next(filter(None, self._series))]
        segment = self._series[owner].current()
        placed, start = [], segment.size_bytes
        for order, _, sum_, parts in loaded:
            place = wire.Place(segment.name, start, order.size_bytes, sum_, parts)
            placed.append(Placed(order, segment, place))
            start += blocks.padded(order.size_bytes)
        client.pace.spend(start - segment.size_bytes)
        segment.append([view for _, views, *_ in loaded for view in views])
        return placed


def _summed(order: wire.Write, views: list[memoryview], xxh3: str) -> _Loaded:
    parts = blocks.parts_of(views, order.parts)
    return order, views, xxh3, tuple(map(blocks.checksum, parts, order.parts))
