"""The lender's side: other ranks' frames in this cache, flushed and evicted like its own."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from moorage.checkpoint.frames import blocks
from moorage.history import post
from moorage.history.engine import Engine
from moorage.history.frames import HOST, Frame, Stage
from moorage.history.post import Post
from moorage.protocol.history import Extents

# Guests never take the last of the cache, where this rank's next put must land.
KEPT_SHARE = 0.1
# How long it takes no guests after one could not be written.
_REST_S = 10.0


class Guests:
    """Its thread is the only one that may use `mail`; others `tell` things."""

    def __init__(
        self, engine: Engine, mail: Post, tell: Callable[[int, post.Message], None]
    ) -> None:
        self._store, self._outflow = engine.store, engine.outflow
        self._mail, self._tell = mail, tell
        self._frames: dict[tuple[int, int], Frame] = {}
        self._unflushed: set[Frame] = set()
        self._flushed: deque[Frame] = deque()
        self.unflushed_bytes = 0
        self._rests_until = 0.0
        engine.outflow.on_guest = self._report

    @property
    def is_open(self) -> bool:
        return not self._outflow.fault and time.monotonic() >= self._rests_until

    def hear_lend(self, owner: int, lend: post.Lend, *, is_stopping: bool) -> None:
        host, extents = self._store.host, None
        with self._store.changed:
            has_room = host.room_bytes - lend.size_bytes >= KEPT_SHARE * host.size_bytes
            if has_room and self.is_open and not is_stopping:
                extents = host.reserve(lend.size_bytes)
        # The bytes are on their way, and must be taken off the wire in any case.
        views = host.views(extents, lend.size_bytes) if extents else [_scrap(lend.size_bytes)]
        self._mail.receive(owner, views, partial(self._admit, owner, lend, extents, views))

    def _admit(
        self, owner: int, lend: post.Lend, extents: Extents | None, views: list[memoryview]
    ) -> None:
        store = self._store
        is_right = extents and blocks.checksum(views, lend.size_bytes) == lend.xxh3
        with store.changed:
            if not extents or not is_right:
                store.host.space.give(extents or [])
                self._tell(owner, post.Declined(lend.number))
                return
            frame = self._frames[owner, lend.number] = Frame(lend.number, Stage.READY, HOST)
            frame.owner, frame.live, frame.parts = (owner, lend.attempt), 1, lend.parts
            frame.raw_bytes = frame.stored_bytes = lend.size_bytes
            self._unflushed.add(frame)
            self.unflushed_bytes += lend.size_bytes
            self._tell(owner, post.Held(lend.number))
            store.install(store.host, frame, extents)
            self._outflow.add(frame)
            store.advance()

    def hear_want(self, owner: int, number: int) -> None:
        store = self._store
        with store.changed:
            frame = self._frames.get((owner, number))
            if not frame or store.host not in frame.copies:
                self._frames.pop((owner, number), None)
                # In turn, so that it comes after the word on where the frame has been placed.
                self._tell(owner, post.Here(number, 0))
                return
            store.pin(frame)
        views = store.host.views(frame.copies[store.host], frame.stored_bytes)
        here = post.Here(number, frame.stored_bytes)
        self._mail.send(owner, here, views, partial(self._unpin, frame))

    def _unpin(self, frame: Frame) -> None:
        with self._store.changed:
            self._store.unpin(frame)
            self._store.advance()

    def hear_release(self, owner: int, number: int) -> None:
        with self._store.changed:
            if frame := self._frames.pop((owner, number), None):
                frame.live = 0
                self._store.bury_if_dead(frame)
                self._store.advance()

    def tend(self, *, is_stopping: bool) -> None:
        """With the lock: tell owners what has been evicted, and what cannot be flushed here."""
        while self._flushed and not self._flushed[0].copies:
            frame = self._flushed.popleft()
            if frame.owner and frame.live and not is_stopping:
                self._frames.pop((frame.owner[0], frame.number), None)
                self._tell(frame.owner[0], post.Here(frame.number, 0))
        if self._outflow.fault:
            for frame in [frame for frame in self._unflushed if frame.stage is Stage.READY]:
                self._outflow.take_back(frame)
                self._report(frame, True)

    def _report(self, frame: Frame, has_failed: bool) -> None:
        """It has become durable, or failed to, or is about to be freed."""
        assert frame.owner
        if frame not in self._unflushed:
            return
        self._unflushed.remove(frame)
        self.unflushed_bytes -= frame.stored_bytes
        if has_failed:
            # It stays until its owner has taken it back.
            frame.stage, self._rests_until = Stage.LOST, time.monotonic() + _REST_S
            self._tell(frame.owner[0], post.Trouble(frame.number))
        elif frame.place:
            self._flushed.append(frame)
            self._tell(frame.owner[0], post.Placed(frame.number, frame.place))


def _scrap(size_bytes: int) -> memoryview:
    return memoryview(bytearray(size_bytes))
