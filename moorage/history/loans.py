"""The borrower's side: its frames in other ranks' caches, until it has no more use for them."""

import time
from collections.abc import Callable
from functools import partial

from moorage.checkpoint.frames import blocks
from moorage.history import post
from moorage.history.engine import Engine
from moorage.history.frames import DURABLE, LOCAL, Frame, Stage
from moorage.history.post import Post

_POLL_S = 0.1


class Loans:
    """Its thread is the only one that may use `mail`; others `say` things."""

    def __init__(
        self,
        engine: Engine,
        mail: Post,
        say: Callable[[int, post.Message], None],
        silence: Callable[[], str | None],
        on_sent: Callable[[int, int, float], None],
    ) -> None:
        """`silence` says why no answer will come; `on_sent` hears a lender, bytes and seconds."""
        self._store, self._outflow, self._ledger = engine.store, engine.outflow, engine.ledger
        self._attempt, self._mail, self._say = engine.attempt, mail, say
        self._silence, self._on_sent = silence, on_sent
        # By number: on their way, with when they left; and held but not yet durable.
        self._leaving: dict[int, tuple[Frame, float]] = {}
        self.unflushed: dict[int, Frame] = {}
        self._recalled: dict[int, memoryview | None] = {}
        self._wanted: set[int] = set()
        self._arrived_at = 0.0
        self.is_stopping = False
        engine.store.undertakers.insert(0, self._bury)
        engine.sources.recall = self._recall

    @property
    def is_busy(self) -> bool:
        return bool(self._leaving or self.unflushed or self._wanted)

    @property
    def is_waiting(self) -> bool:
        return bool(self._leaving or self._wanted)

    def lend(self, lender: int, size_bytes: int) -> None:
        """The oldest frames that are ready, to about that size."""
        store, outflow, host = self._store, self._outflow, self._store.host
        while size_bytes > 0:
            with store.changed:
                own = (f for f in outflow.ready if not f.owner and f.floor == host.depth)
                if not (frame := next(own, None)) or size_bytes < frame.stored_bytes / 4:
                    return
                outflow.take_back(frame)
                frame.stage = Stage.AWAY
                store.pin(frame)
                self._leaving[frame.number] = frame, time.monotonic()
            views = host.views(frame.copies[host], frame.stored_bytes)
            frame.xxh3 = blocks.checksum(views, frame.stored_bytes)
            lend = post.Lend(
                frame.number, self._attempt, frame.stored_bytes, frame.xxh3, frame.parts
            )
            self._mail.send(lender, lend, views)
            size_bytes -= blocks.padded(frame.stored_bytes)

    def hear(self, lender: int, message: post.Message) -> None:
        store = self._store
        with store.changed:
            match message:
                case post.Held(number):
                    frame, left_at = self._leaving.pop(number)
                    frame.lender, self.unflushed[number] = lender, frame
                    began, self._arrived_at = max(left_at, self._arrived_at), time.monotonic()
                    self._on_sent(lender, frame.stored_bytes, self._arrived_at - began)
                    store.secure(frame, LOCAL)
                    store.unpin(frame)
                case post.Declined(number):
                    frame, _ = self._leaving.pop(number)
                    self._outflow.add(frame)
                    store.unpin(frame)
                case post.Placed(number, place):
                    self._ledger.gain(place)
                    if not (placed := self.unflushed.pop(number, None)):
                        self._ledger.give_up(place)
                    else:
                        placed.place = place
                        store.secure(placed, DURABLE)
                        self._ledger.adopt(placed)
                case post.Trouble(reason):
                    self._outflow.note_fault(f"{reason} (on rank {lender}, which lends its cache)")
                case post.Here(number, 0):
                    self._answer(number, None)
                case post.Here(number, size_bytes):
                    data = memoryview(bytearray(size_bytes))
                    self._mail.receive(lender, [data], partial(self._answer, number, data))
            store.advance()

    def _answer(self, number: int, data: memoryview | None) -> None:
        with self._store.changed:
            if number in self._wanted:
                self._wanted.remove(number)
                self._recalled[number] = data
                self._store.changed.notify_all()

    def _recall(self, frame: Frame) -> memoryview | str:
        """In a reader's thread, without the lock."""
        store, number = self._store, frame.number
        with store.changed:
            if frame.lender is None or (self.is_stopping and frame.place):
                return "its lender has let go of it"
            self._wanted.add(number)
            self._say(frame.lender, post.Want(number))
            try:
                while number not in self._recalled:
                    if fault := self._silence():
                        return fault
                    store.changed.wait(_POLL_S)
            finally:
                self._wanted.discard(number)
                data = self._recalled.pop(number, None)
            if data is None:
                frame.lender = None
            return data or "its lender has let go of it"

    def _bury(self, frame: Frame) -> None:
        if frame.lender is not None and not self.is_stopping:
            self._say(frame.lender, post.Release(frame.number))
        frame.lender = None
        if self.unflushed.get(frame.number) is frame:
            del self.unflushed[frame.number]
            frame.stage = Stage.LOST
