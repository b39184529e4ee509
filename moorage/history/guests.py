"""The lender's side: other ranks' frames in this cache, flushed and evicted like its own."""

from collections.abc import Callable
from functools import partial

from moorage.checkpoint.frames import blocks
from moorage.history import post
from moorage.history.frames import HOST, Frame, Stage
from moorage.history.outflow import Outflow
from moorage.history.post import Post
from moorage.history.store import Store
from moorage.protocol.history import Extents

# Guests never take the last of the cache, where this rank's next put must land.
KEPT_SHARE = 0.1


class Guests:
    """Its thread is the only one that may use `mail`; others `say` things."""

    def __init__(
        self, store: Store, outflow: Outflow, mail: Post, say: Callable[[int, post.Message], None]
    ) -> None:
        self._store, self._outflow, self._mail, self._say = store, outflow, mail, say
        self._frames: dict[tuple[int, int], Frame] = {}
        self._unflushed: set[Frame] = set()
        self.unflushed_bytes = 0
        outflow.on_guest = self._report

    def hear_lend(self, owner: int, lend: post.Lend, *, is_open: bool) -> None:
        host, extents = self._store.host, None
        with self._store.changed:
            left_bytes = host.room_bytes - lend.size_bytes
            if is_open and not self._outflow.fault and left_bytes >= KEPT_SHARE * host.size_bytes:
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
                self._say(owner, post.Declined(lend.number))
                return
            frame = self._frames[owner, lend.number] = Frame(lend.number, Stage.READY, HOST)
            frame.owner, frame.live, frame.parts = (owner, lend.attempt), 1, lend.parts
            frame.raw_bytes = frame.stored_bytes = lend.size_bytes
            self._unflushed.add(frame)
            self.unflushed_bytes += lend.size_bytes
            self._say(owner, post.Held(lend.number))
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
                self._say(owner, post.Here(number, 0))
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

    def _report(self, frame: Frame, fault: str | None) -> None:
        """It has become durable, or failed to, or is about to be freed."""
        assert frame.owner
        if fault:
            self._say(frame.owner[0], post.Trouble(fault))
        elif frame in self._unflushed:
            self._unflushed.remove(frame)
            self.unflushed_bytes -= frame.stored_bytes
            if frame.place:
                self._say(frame.owner[0], post.Placed(frame.number, frame.place))


def _scrap(size_bytes: int) -> memoryview:
    return memoryview(bytearray(size_bytes))
