"""The borrower's side: its frames in other ranks' caches, until it has no more use for them."""

import math
import time
from collections.abc import Callable
from functools import partial

from moorage.checkpoint.frames import blocks
from moorage.history import post
from moorage.history.engine import Engine
from moorage.history.frames import DURABLE, HOST, LOCAL, Frame, Stage
from moorage.history.level import AT_ANY_COST
from moorage.history.post import Post

_POLL_S = 0.05
SILENT = "some rank has not answered"
_LET_GO = "its lender has let go of it"


class Loans:
    """Its thread is the only one that may use `mail`; others `tell` things."""

    def __init__(
        self,
        engine: Engine,
        mail: Post,
        tell: Callable[[int, post.Message], None],
        silence: Callable[[], str | None],
        on_sent: Callable[[int, int, float], None],
    ) -> None:
        """`silence` says why no answer will come; `on_sent` hears a lender, bytes and seconds."""
        self._store, self._outflow, self._ledger = engine.store, engine.outflow, engine.ledger
        self._prefetch, self._mail, self._tell = engine.prefetch, mail, tell
        self._attempt = engine.attempt
        self._silence, self._on_sent = silence, on_sent
        # By number: on their way, with when they left; held; and of those, not yet durable.
        self._leaving: dict[int, tuple[Frame, float]] = {}
        self._held: dict[int, Frame] = {}
        self._unflushed: dict[int, Frame] = {}
        # Those that their lender cannot flush.
        self._returning: dict[int, Frame] = {}
        self._recalled: dict[int, memoryview | None] = {}
        self._wanted: set[int] = set()
        # Lenders that have kept it waiting.
        self._slow: set[int] = set()
        self._arrived_at = 0.0
        self.is_stopping = False
        engine.store.movers.insert(0, self._bring_home)
        engine.store.undertakers.insert(0, self._bury)
        engine.sources.recall = self._recall

    @property
    def is_waiting(self) -> bool:
        return bool(self._leaving or self._wanted)

    def is_busy(self, *, gives_up: bool = False) -> bool:
        """A rank that `gives_up` does not wait for room for the frames that must come back."""
        return self.is_waiting or len(self._unflushed) > len(self._returning) * gives_up

    def lend(self, shares: list[tuple[int, int]], send_told: Callable[[], None]) -> None:
        """The oldest frames that are ready, to each lender about its size."""
        store, outflow, host, owed_bytes = self._store, self._outflow, self._store.host, 0
        for lender, size_bytes in shares:
            # Shares that are too small for a frame add up to one.
            owed_bytes += size_bytes
            while True:
                with store.changed:
                    own = (f for f in outflow.ready if not f.owner and f.floor == HOST)
                    if not (frame := next(own, None)) or owed_bytes < frame.stored_bytes / 4:
                        break
                    outflow.take_back(frame)
                    frame.stage = Stage.AWAY
                    store.pin(frame)
                    self._leaving[frame.number] = frame, time.monotonic()
                views = host.views(frame.copies[host], size := frame.stored_bytes)
                frame.xxh3 = blocks.checksum(views, size)
                lend = post.Lend(frame.number, self._attempt, size, frame.xxh3, frame.parts)
                # The release of an earlier loan of this frame must not come after it.
                send_told()
                self._mail.send(lender, lend, views)
                owed_bytes -= blocks.padded(size)

    def hear(self, lender: int, message: post.Message) -> None:
        store = self._store
        with store.changed:
            self._slow.discard(lender)
            match message:
                case post.Held(number):
                    frame, left_at = self._leaving.pop(number)
                    frame.lender = lender
                    self._held[number] = self._unflushed[number] = frame
                    began, self._arrived_at = max(left_at, self._arrived_at), time.monotonic()
                    self._on_sent(lender, frame.stored_bytes, self._arrived_at - began)
                    store.secure(frame, LOCAL)
                    store.unpin(frame)
                case post.Declined(number):
                    frame, _ = self._leaving.pop(number)
                    self._outflow.add(frame)
                    store.unpin(frame)
                case post.Placed():
                    self._hear_placed(message)
                case post.Trouble(number) if number in self._unflushed:
                    self._returning[number] = self._unflushed[number]
                case post.Here(number, 0):
                    if evicted := self._held.pop(number, None):
                        evicted.lender = None
                    self._answer(number, None)
                case post.Here(number, size_bytes):
                    data = memoryview(bytearray(size_bytes))
                    self._mail.receive(lender, [data], partial(self._answer, number, data))
            store.advance()

    def _hear_placed(self, placed: post.Placed) -> None:
        self._ledger.gain(placed.place)
        if frame := self._unflushed.pop(placed.number, None):
            frame.place = placed.place
            self._store.secure(frame, DURABLE)
            self._ledger.adopt(frame)
        else:
            self._ledger.give_up(placed.place)

    def _bring_home(self) -> None:
        while self._returning:
            frame = next(iter(self._returning.values()))
            if self._store.host not in frame.copies:
                if frame.fetching or self._silence():
                    return
                # A silence that has ended is worth another try; other faults are not.
                if not frame.fault or frame.fault.startswith(SILENT):
                    frame.fault = None
                    self._prefetch.fetch_to_host(frame, AT_ANY_COST)
                    return
                self._end_loan(frame)
                self._ledger.lose(frame, frame.fault)
                continue
            self._end_loan(frame)
            frame.floor = HOST
            self._store.reconsider((frame,))
            self._outflow.add(frame)

    def _answer(self, number: int, data: memoryview | None) -> None:
        with self._store.changed:
            if number in self._wanted:
                self._wanted.remove(number)
                self._recalled[number] = data
                self._store.changed.notify_all()

    def _recall(self, frame: Frame) -> memoryview | str:
        """In a reader's thread, without the lock."""
        store, number, began = self._store, frame.number, time.monotonic()
        with store.changed:
            lender = frame.lender
            if lender is None or (frame.place and (self.is_stopping or lender in self._slow)):
                return _LET_GO
            self._wanted.add(number)
            self._tell(lender, post.Want(number))
            # What is in the folder is not waited for much longer than it takes from there.
            folder_s = _POLL_S + frame.stored_bytes * self._outflow.link_s_per_byte
            try:
                while number not in self._recalled:
                    if fault := self._silence():
                        return fault
                    if time.monotonic() - began > (folder_s if frame.place else math.inf):
                        self._slow.add(lender)
                        break
                    store.changed.wait(_POLL_S)
            finally:
                self._wanted.discard(number)
                data = self._recalled.pop(number, None)
            return data or _LET_GO

    def _bury(self, frame: Frame) -> None:
        if self._held.get(frame.number) is frame:
            if frame.number in self._unflushed:
                frame.stage = Stage.LOST
            self._end_loan(frame)

    def _end_loan(self, frame: Frame) -> None:
        if frame.lender is not None and not self.is_stopping:
            self._tell(frame.lender, post.Release(frame.number))
        frame.lender = None
        for loans in self._held, self._unflushed, self._returning:
            loans.pop(frame.number, None)
