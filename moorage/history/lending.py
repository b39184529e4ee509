"""Ranks tell each other their overflow and spare cache, in rounds, and borrow by a common plan.

A thread of each rank does it all, so no put is collective and no rank waits for another's step.
"""

import math
import threading
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.attempt import FLUSH_WAIT_S
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.history import post
from moorage.history.engine import Engine
from moorage.history.guests import KEPT_SHARE, Guests
from moorage.history.loans import SILENT, Loans
from moorage.policies.history import balance

# A rank offers its overflow before it is full, since a round takes time.
_HIGH_SHARE = 0.5
# Between rounds, while any rank has overflow and while none has; and more for each rank.
_BUSY_ROUND_S, _IDLE_ROUND_S, _RANK_S = 0.002, 0.02, 5e-5
# MPI moves data only while it is asked.
_BUSY_POLL_S, _IDLE_POLL_S = 0.0002, 0.004
# With no round in this time, some rank is taken to be dead.
SILENCE_S = 120.0
_LONG_TURN_S = 0.5
# Until they have been measured: to another node, and within one.
_FIRST_RATES = (1e9, 2e9)
_RUNNING, _CLOSING, _LEAVING = range(3)


class _Row(NamedTuple):
    overflow_bytes: Any
    spare_bytes: Any
    disk_rate: Any
    far_rate: Any
    near_rate: Any
    state: Any
    is_busy: Any
    in_transit: Any


class Lending:
    def __init__(self, engine: Engine, comm: Any, hosts: list[str], plan: str) -> None:
        self._engine, self._store, self._mail = engine, engine.store, post.Post(comm)
        self._plan = balance.flow if plan == "flow" else balance.greedy
        self._nodes = np.unique(hosts, return_inverse=True)[1]
        self._rates = list(_FIRST_RATES)
        self._outbox: deque[tuple[int, post.Message]] = deque()
        self._wake, self._ended = threading.Event(), threading.Event()
        self._state, self._quiet_rounds = _RUNNING, 0
        self._turn_at = self._next_round_from = time.monotonic()
        self._silent_s = 0.0
        self._is_wanted = self._is_halted = False
        self._fault: str | None = None
        with self._store.changed:
            self._guests = Guests(engine, self._mail, self._tell)
            self._loans = Loans(engine, self._mail, self._tell, self._silence, self._note_sent)
            engine.outflow.window_bytes = self._store.host.size_bytes // 8
            engine.check_lenders = self._check
        threading.Thread(target=self._work, name="moorage-lending", daemon=True).start()

    def stop(self, *, with_all: bool) -> bool:
        """Wait for all ranks to close, or else only until all that was lent is durable."""
        self._state = _CLOSING if with_all else _LEAVING
        self._wake.set()
        give_up = time.monotonic() + (math.inf if with_all else FLUSH_WAIT_S)
        try:
            while not (self._ended.wait(0.1) or self._silence() or time.monotonic() > give_up):
                pass
        finally:
            self._is_halted = True
            self._wake.set()
            self._ended.wait()
        return self._quiet_rounds > 1

    def leave(self) -> None:
        self.stop(with_all=False)

    def _tell(self, to: int, message: post.Message) -> None:
        self._outbox.append((to, message))
        self._wake.set()

    def _silence(self) -> str | None:
        if self._ended.is_set():
            return self._fault or "the ranks have stopped lending"
        if self._silent_s > SILENCE_S:
            return f"{SILENT} for {SILENCE_S:g} s"
        return None

    def _check(self) -> None:
        if self._loans.is_busy() and (fault := self._silence()):
            raise CheckpointError(
                f"snapshots after {self._engine.ledger.last_durable} are with another rank: {fault}"
            )

    def _note_sent(self, lender: int, size_bytes: int, took_s: float) -> None:
        is_near = int(self._nodes[lender] == self._nodes[self._mail.rank])
        weight = min(0.25, size_bytes / (8 << 20))
        s_per_byte = (1 - weight) / self._rates[is_near] + weight * took_s / size_bytes
        self._rates[is_near] = 1 / s_per_byte

    def _work(self) -> None:
        mail = self._mail
        try:
            while self._quiet_rounds < 2 and not self._is_halted:
                self._wake.clear()
                if not self._turn():
                    is_busy = mail.is_busy or self._loans.is_waiting
                    soon = _BUSY_ROUND_S / 2 if self._is_wanted or self._state else _IDLE_POLL_S
                    self._wake.wait(_BUSY_POLL_S if is_busy else soon)
            mail.close(is_quiet=not self._is_halted)
        except Exception as error:  # Whatever it is, nobody must be left waiting.
            self._fault = f"lending has failed: {error!r}"
            say(self._fault)
            mail.close(is_quiet=False)
        finally:
            with self._store.changed:
                self._loans.is_stopping, self._engine.outflow.window_bytes = True, None
                self._engine.packing.lenders_have_room = False
                self._ended.set()
                self._store.advance()

    def _turn(self) -> bool:
        """Whether anything happened."""
        mail, is_active, now = self._mail, bool(self._outbox), time.monotonic()
        # Time in which this rank did not run either, as in a suspended job, is nobody's silence.
        self._silent_s, self._turn_at = self._silent_s + min(now - self._turn_at, _LONG_TURN_S), now
        self._send_told()
        for origin, message in mail.arrivals():
            self._hear(origin, message)
            is_active = True
        is_active |= mail.finish_some()
        is_urgent = self._is_wanted or self._state or self._store.job_waits
        pause_s = (_BUSY_ROUND_S if is_urgent else _IDLE_ROUND_S) + _RANK_S * mail.size
        if not mail.is_gathering and time.monotonic() >= self._next_round_from + pause_s:
            with self._store.changed:
                self._guests.tend(is_stopping=self._loans.is_stopping)
                row = self._row()
            mail.start_gathering(row)
        if (table := mail.gathered()) is not None:
            began = time.monotonic()
            self._act_on(_Row(*table.T))
            # Planning leaves this thread at least half of its time.
            self._silent_s, self._next_round_from = 0, 2 * time.monotonic() - began
        return is_active

    def _send_told(self) -> None:
        while self._outbox:
            self._mail.send(*self._outbox.popleft())

    def _hear(self, origin: int, message: post.Message) -> None:
        match message:
            case post.Lend():
                self._guests.hear_lend(origin, message, is_stopping=self._loans.is_stopping)
            case post.Want(number):
                self._guests.hear_want(origin, number)
            case post.Release(number):
                self._guests.hear_release(origin, number)
            case _:
                self._loans.hear(origin, message)

    def _row(self) -> _Row:
        host, outflow = self._store.host, self._engine.outflow
        own_bytes = host.size_bytes - host.room_bytes - self._guests.unflushed_bytes
        short_bytes = (1 - _HIGH_SHARE) * host.size_bytes - host.room_bytes
        overflow = max(0, min(outflow.ready_bytes - self._guests.unflushed_bytes, short_bytes))
        # Until its index is begun, which deletes segments that it does not know, it sends nothing.
        overflow *= outflow.has_been_up
        gives_up = self._state == _LEAVING and bool(outflow.fault)
        # It keeps as much again as it has unflushed, for what it is about to put.
        spare = max(0, host.room_bytes - KEPT_SHARE * host.size_bytes - max(0, own_bytes))
        is_busy = (
            self._loans.is_busy(gives_up=gives_up) or self._guests.unflushed_bytes or self._outbox
        )
        return _Row(
            overflow,
            spare if self._guests.is_open and not overflow else 0,
            1 / outflow.link_s_per_byte,
            self._rates[0],
            self._rates[1],
            self._state,
            bool(is_busy or self._mail.is_busy),
            self._mail.in_transit,
        )

    def _act_on(self, all_: _Row) -> None:
        rank = self._mail.rank
        if all_.state.min() >= _CLOSING or all_.state.max() == _LEAVING:
            # Twice, since what a rank began after its first report shows only in its second.
            is_quiet = self._loans.is_stopping and not (all_.is_busy.any() or all_.in_transit.sum())
            self._quiet_rounds = self._quiet_rounds + 1 if is_quiet else 0
            with self._store.changed:
                self._loans.is_stopping = self._is_wanted = True
            return
        has_room = all_.spare_bytes.sum() - all_.spare_bytes[rank] >= self._store.frame_bytes
        self._engine.packing.lenders_have_room = bool(has_room)
        self._is_wanted = bool(all_.overflow_bytes.any() and all_.spare_bytes.any())
        if self._is_wanted and all_.overflow_bytes[rank]:
            plan = self._plan(self._ranks_of(all_))
            shares = [(lender, size) for owner, lender, size in plan if owner == rank]
            self._loans.lend(shares, self._send_told)

    def _ranks_of(self, all_: _Row) -> balance.Ranks:
        far, near = _classes(all_.far_rate), _classes(all_.near_rate)
        rates = np.where(self._nodes[:, None] == self._nodes, near[:, None], far[:, None])
        np.fill_diagonal(rates, 0)
        return balance.Ranks(
            all_.overflow_bytes.astype(np.int64),
            all_.spare_bytes.astype(np.int64),
            all_.disk_rate,
            rates,
            np.maximum(far, near),
        )


def _classes(rates: NDArray[np.float64]) -> NDArray[np.float64]:
    """Powers of two: a plan takes the longer the more different rates there are."""
    return np.ldexp(0.5, np.frexp(rates)[1])
