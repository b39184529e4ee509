"""The slots of the pool that the flusher has lent to this process."""

import errno
import threading
import weakref
from collections.abc import Callable

from moorage.checkpoint.capture.toucher import Toucher
from moorage.checkpoint.pages import Pages
from moorage.checkpoint.pool import fill_bytes_for
from moorage.errors import CheckpointError
from moorage.protocol.flusher import Grant

_POLL_S = 0.1
# How the kernel says that a store would be SIGBUS.
_NO_PAGES = (errno.EFAULT, errno.ENOSPC)


class StarvedError(Exception):
    """The kernel has no memory for a bare slot."""


class Slots:
    def __init__(self, pages: Pages, chunk_bytes: int, *, may_allocate: bool) -> None:
        self.pages, self.chunk_bytes = pages, chunk_bytes
        self.memory, self.address = pages.memory, pages.address
        # Not sooner: a capture that outlasts closing would write to whatever took the number.
        weakref.finalize(self, pages.close).atexit = False
        # Whoever first writes to a page is charged for it.
        self.may_allocate = may_allocate
        # By offset, how to unpin it. The flusher may free a slot's pages once it has it back, and
        # a device would go on writing to the old ones.
        self.pinned: dict[int, Callable[[], object]] = {}
        self._idle: list[int] = []
        self._bare: set[int] = set()
        self._more_will_come = False
        self._changed = threading.Condition(lock := threading.RLock())
        self._toucher = Toucher(pages, lock, self._changed)
        self._fault: str | None = None

    @property
    def fill_bytes(self) -> int:
        return self._toucher.fill_bytes

    @property
    def are_all_touched(self) -> bool:
        return not self._toucher.due and not self._more_will_come

    def expect(self, size_bytes: int) -> None:
        """A save of this size is coming."""
        with self._changed:
            self._toucher.fill_bytes = fill_bytes_for(size_bytes, self.chunk_bytes)
            self._toucher.due.clear()
            self._toucher.add(self._idle)

    def receive(self, grant: Grant) -> list[int]:
        """Returns the slots that are declined, and must go back."""
        self._forget(grant.fresh)
        with self._changed:
            declined = []
            if not grant.is_bare:
                self._bare.difference_update(grant.offsets)
            elif self.may_allocate:
                self._bare.update(grant.offsets)
            else:
                declined = grant.offsets
            self._more_will_come = grant.more_will_come or bool(declined)
            if not declined:
                self.put_back(grant.offsets)
        return declined

    def take(self, most: int, wanted: int, while_waiting: Callable[[], None]) -> list[int]:
        """At least one, of `wanted` in all. Call `end_copy` after the last.

        `while_waiting` is called now and then, and may raise.
        """
        while True:
            with self._changed:
                if not (offsets := self._choose(most, wanted)) and not self._fault:
                    self._changed.wait(_POLL_S)
                    offsets = self._choose(most, wanted)
                if offsets:
                    return self._remove(offsets)
                if self._fault:
                    fault, self._fault = self._fault, None
                    raise CheckpointError(fault)
            while_waiting()

    def _choose(self, most: int, wanted: int) -> list[int]:
        """Among the oldest, so that the newest save stays in memory for as long as it can."""
        toucher, oldest = self._toucher, self._idle[:wanted]
        toucher.focus_on(oldest if len(oldest) == wanted else None)
        if not toucher.due and toucher.current is None:
            return oldest[:most]
        free = [offset for offset in oldest if offset != toucher.current]
        touched = [offset for offset in free if offset not in toucher.due]
        if self._more_will_come and toucher.is_at_work:
            # A write through the descriptor takes the lock that the flusher allocates under.
            return touched[:most]
        untouched = [offset for offset in free if offset in toucher.due]
        if untouched and (skipped := toucher.slots_to_skip(len(oldest), len(touched))):
            # Those that the toucher would reach last.
            return untouched[-min(most, skipped) :]
        return touched[:most]

    def end_copy(self) -> None:
        with self._changed:
            self._toucher.focus_on(None)

    def is_touched(self, offset: int, size_bytes: int) -> bool:
        return self._toucher.touched_bytes.get(offset, 0) >= size_bytes

    def touch(self, offset: int, size_bytes: int) -> None:
        """Make a slot that has been taken safe to store to."""
        try:
            self.pages.touch(offset, size_bytes := max(size_bytes, self.fill_bytes))
        except OSError as error:
            if offset in self._bare:
                self._toucher.touched_bytes.pop(offset, None)
                raise StarvedError from error
            if error.errno in _NO_PAGES:
                raise CheckpointError("no shared memory for the pool") from error
        self._toucher.touched_bytes[offset] = size_bytes

    def put_back(self, offsets: list[int]) -> None:
        with self._changed:
            self._idle += offsets
            self._toucher.add(offsets)
            self._changed.notify_all()

    def surrender(self, most: int) -> list[int]:
        with self._changed:
            offsets = self._remove(self._idle[:most])
        self._forget(offsets)
        return offsets

    def surrender_bare(self) -> list[int]:
        """Leave allocating to the flusher from now on."""
        with self._changed:
            self.may_allocate = False
            offsets = self._remove([at for at in self._toucher.due if at in self._bare])
        self._forget(offsets)
        return offsets

    def stop_touching(self) -> None:
        with self._changed:
            self._toucher.stop()

    def unpin(self, offsets: list[int]) -> None:
        for offset in offsets:
            if unpin := self.pinned.pop(offset, None):
                unpin()

    def fail(self, reason: str) -> None:
        with self._changed:
            self._fault = reason
            self._changed.notify_all()

    def _remove(self, offsets: list[int]) -> list[int]:
        for offset in offsets:
            self._idle.remove(offset)
        self._toucher.withdraw(offsets)
        return offsets

    def _forget(self, offsets: list[int]) -> None:
        for offset in offsets:
            self._toucher.touched_bytes.pop(offset, None)
        self.unpin(offsets)
