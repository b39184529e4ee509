"""Frames that are ready go to the flusher, through a local disk if there is one."""

import errno
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from moorage.checkpoint.frames.blocks import padded
from moorage.checkpoint.log import say
from moorage.history.disks import Disk
from moorage.history.frames import DURABLE, HOST, Frame, Stage
from moorage.history.journal import contents_of
from moorage.history.ledger import Ledger
from moorage.history.link import Link
from moorage.history.store import Store
from moorage.protocol import history as wire
from moorage.units import printable

# Until the link has been measured. Slow, since a frame that goes raw in error costs the more.
_FIRST_S, _FIRST_BYTES = 4096 / 20e6, 4096.0
# A measurement fades over so many bytes, or so much time at work.
_MEMORY_BYTES, _MEMORY_S = 16 << 20, 0.25
_RETRY_S = 1.0
# Half of the time for which the flusher then hurries.
_HURRY_S = 0.05
_FULL = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
_NO_CONTENTS = msgspec.Raw(b"null")


@dataclass
class _Sent:
    frame: Frame
    # Reserved, until the flusher says that the frame is there.
    room: tuple[Disk, wire.Extents] | None
    is_written: bool = False
    is_cancelled: bool = False


class Outflow:
    def __init__(self, store: Store, ledger: Ledger, link: Link, directory: str) -> None:
        self._store, self._ledger, self._link, self._directory = store, ledger, link, directory
        self.ready: OrderedDict[Frame, None] = OrderedDict()
        self.ready_bytes = 0
        self._sent: dict[int, _Sent] = {}
        self._unwritten_bytes = self._staging_bytes = 0
        self._written_at = 0.0
        self._link_s, self._link_bytes = _FIRST_S, _FIRST_BYTES
        # With a bound on what the flusher has of the cache, the rest can still go to a lender.
        self.window_bytes: int | None = None
        self.on_guest: Callable[[Frame, bool], None] = lambda frame, has_failed: None
        self.has_drafts: Callable[[], bool] = lambda: False
        self.is_up = self.has_been_up = False
        self.fault: str | None = None
        self.faults, self.last_fault = 0, ""
        self.retry_at = self._hurried_at = 0.0

    @property
    def link_s_per_byte(self) -> float:
        return self._link_s / self._link_bytes

    @property
    def backlog_s(self) -> float:
        sent_s = self._unwritten_bytes * self.link_s_per_byte
        # Part of the write under way is done.
        batch_s = self._store.frame_bytes * self.link_s_per_byte
        done_s = min(time.monotonic() - self._written_at, sent_s, batch_s)
        return self.ready_bytes * self.link_s_per_byte + sent_s - done_s

    def add(self, frame: Frame) -> None:
        frame.stage, self.ready[frame] = Stage.READY, None
        self.ready_bytes += padded(frame.stored_bytes)
        # These need no room on a disk, and those that do may be waiting for theirs.
        if frame.owner or frame.floor > HOST:
            self.ready.move_to_end(frame, last=False)

    def take_back(self, frame: Frame) -> None:
        del self.ready[frame]
        self.ready_bytes -= padded(frame.stored_bytes)

    def advance(self) -> None:
        if not self.is_up:
            return
        self._link.drain()
        while self.ready and time.monotonic() >= self.retry_at:
            if not self._send(next(iter(self.ready))):
                break
        if self._store.job_waits:
            self.send_notes()
            if (now := time.monotonic()) > self._hurried_at + _HURRY_S:
                self._hurried_at = now
                self._link.send(wire.Hurry())

    def send_notes(self) -> None:
        # On a full disk, only the drops can make room for the puts that they wait for.
        is_full = (self.fault or "").endswith(_FULL)
        is_current = is_full or (self._ledger.has_all_frames and not self.has_drafts())
        while self.is_up and (note := self._ledger.next_note(is_current=is_current)):
            self._link.send(note)

    def _send(self, frame: Frame) -> bool:
        store, room = self._store, None
        held = next((disk for disk in store.disks if disk in frame.copies), None)
        # A guest stays in memory until it is durable, where its owner can have it back.
        disks = [] if held or frame.owner else self._usable_disks()
        busy_bytes = self._staging_bytes if disks else self._unwritten_bytes
        if self.window_bytes and not (held or frame.owner) and busy_bytes >= self.window_bytes:
            return False
        # Where there is time, a slower level's free room comes before evicting from a faster one.
        if store.free_share > 0.5:
            disks.sort(key=lambda disk: disk.free_bytes < store.frame_bytes)
        for disk in disks:
            if extents := disk.reserve(frame.stored_bytes):
                room = disk, extents
                self._staging_bytes += padded(frame.stored_bytes)
                break
        if disks and not room:
            return False
        self.take_back(frame)
        frame.stage, frame.ticket = Stage.AWAY, next(self._ledger.tickets)
        self._sent[frame.ticket] = _Sent(frame, room)
        if not self._unwritten_bytes:
            self._written_at = time.monotonic()
        self._unwritten_bytes += padded(frame.stored_bytes)
        staged = (held, frame.copies[held]) if held else room
        self._link.send(
            wire.Write(
                frame.ticket,
                frame.stored_bytes,
                cached=None if held else frame.copies[store.host],
                staged=staged and wire.Spot(store.disks.index(staged[0]), staged[1]),
                xxh3=frame.xxh3,
                number=frame.number,
                contents=_NO_CONTENTS if frame.owner else contents_of(frame),
                parts=tuple(size_bytes for _, size_bytes in frame.parts),
                owner=frame.owner,
            )
        )
        return True

    def _usable_disks(self) -> list[Disk]:
        return [disk for disk in self._store.disks if not disk.is_broken]

    @property
    def disks_have_room(self) -> bool:
        return any(disk.room_bytes > self.ready_bytes for disk in self._usable_disks())

    def bury(self, frame: Frame) -> None:
        """One that is away is buried when its holder has answered."""
        if frame.stage is Stage.AWAY:
            sent = None if frame.ticket is None else self._sent[frame.ticket]
            if sent and frame.ticket is not None and not sent.is_cancelled:
                sent.is_cancelled = True
                self._link.send(wire.Cancel(frame.ticket))
            return
        if frame.stage is Stage.READY:
            self.take_back(frame)
        if frame.owner:
            self.on_guest(frame, False)
        elif frame.stage is not Stage.DURABLE:
            self._ledger.void(frame)
        elif frame.place:
            self._ledger.give_up(frame.place)
        self._store.free(frame)

    def hear(self, message: wire.FromFlusher) -> None:
        with self._store.changed:
            match message:
                case wire.Ready():
                    self.is_up = self.has_been_up = True
                    for note, _ in self._ledger.unanswered.values():
                        self._link.send(note)
                case wire.Staged(ticket, xxh3, fault) if ticket in self._sent:
                    self._hear_staged(self._sent[ticket], xxh3, fault)
                case wire.Written(tickets, size_bytes, took_s):
                    self._hear_written(tickets, size_bytes, took_s)
                case wire.Durable(answers):
                    self.fault = None
                    for ticket, place in answers:
                        if place:
                            self._hear_durable(self._end(ticket), place)
                        else:
                            self._ledger.hear_committed(ticket)
                case wire.Cancelled(ticket):
                    self._retry(self._end(ticket))
                case wire.Failed(ticket, reason, is_damaged):
                    self._hear_failed(ticket, reason, is_damaged=is_damaged)
            self._store.advance()

    def hear_end(self, fault: str | None) -> None:
        with self._store.changed:
            self.is_up = False
            self._link.unsent.clear()
            for ticket in list(self._sent):
                self._retry(self._end(ticket))
            if fault:
                self.note_fault(fault)
            self._store.advance()

    def note_fault(self, reason: str) -> None:
        fault = f"cannot write to {printable(self._directory)}: {reason}"
        if fault != self.last_fault:
            say(f"{fault}; the history stays in its cache, and tries again")
        self.fault, self.retry_at = fault, time.monotonic() + _RETRY_S
        self.faults, self.last_fault = self.faults + 1, fault

    def _hear_staged(self, sent: _Sent, xxh3: str, fault: str | None) -> None:
        assert sent.room
        (disk, extents), sent.room, sent.frame.xxh3 = sent.room, None, xxh3
        self._staging_bytes -= padded(sent.frame.stored_bytes)
        if fault:
            disk.space.give(extents)
            disk.give_up(fault)
        else:
            self._store.install(disk, sent.frame, extents)

    def _hear_written(self, tickets: list[int], size_bytes: int, took_s: float) -> None:
        self._written_at = time.monotonic()
        for ticket in tickets:
            if sent := self._sent.get(ticket):
                self._note_written(sent)
        if size_bytes:
            kept = max(0.0, 1 - size_bytes / _MEMORY_BYTES - took_s / _MEMORY_S)
            self._link_s = self._link_s * kept + took_s
            self._link_bytes = self._link_bytes * kept + size_bytes

    def _note_written(self, sent: _Sent) -> None:
        if not sent.is_written:
            sent.is_written = True
            self._unwritten_bytes -= padded(sent.frame.stored_bytes)

    def _end(self, ticket: int) -> Frame:
        sent = self._sent.pop(ticket)
        self._note_written(sent)
        if sent.room:
            sent.room[0].space.give(sent.room[1])
            self._staging_bytes -= padded(sent.frame.stored_bytes)
        sent.frame.ticket = None
        return sent.frame

    def _hear_durable(self, frame: Frame, place: wire.Place) -> None:
        frame.place, frame.xxh3 = place, place.xxh3
        self._store.secure(frame, DURABLE)
        if frame.owner:
            frame.stage = Stage.DURABLE
            self.on_guest(frame, False)
            self._store.bury_if_dead(frame)
        else:
            self._ledger.gain(place)
            self._ledger.settle(frame)

    def _hear_failed(self, ticket: int | None, reason: str, *, is_damaged: bool) -> None:
        frame = None if ticket is None else self._end(ticket)
        if frame and frame.owner:
            self.on_guest(frame, True)
            self._store.bury_if_dead(frame)
            return
        if not frame or not is_damaged:
            self.note_fault(reason)
        if not frame:
            return
        for disk in self._store.disks:
            if is_damaged and disk in frame.copies:
                disk.give_up(f"it {reason}")
                disk.remove(frame)
                frame.floor = HOST
                self._store.reconsider((frame,))
                if self._store.host not in frame.copies:
                    self._ledger.lose(frame, f"the level {printable(disk.path)} {reason}")
                    self._store.bury_if_dead(frame)
                    return
        self._retry(frame)

    def _retry(self, frame: Frame) -> None:
        self.add(frame)
        self._store.bury_if_dead(frame)
