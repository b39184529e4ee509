"""The flusher's bounded shared memory, lent to its clients in fair shares of slots."""

import mmap
import os
import resource
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

from moorage.checkpoint.pages import new_shared
from moorage.protocol.flusher import MOST_IN_A_PACKET, Grant, NoRoom, Reclaim
from moorage.protocol.packets import ProtocolError

# Chunks begin on such boundaries in the pool and in their files, as O_DIRECT needs.
BLOCK_BYTES = 4096
SMALLEST_POOL_BYTES = 16 * BLOCK_BYTES
# Large enough that a slot's bookkeeping costs little beside its copy.
_SLOT_BYTES = 4 << 20
# For the manifest's part, and a second file's last chunk.
_SPARE_SLOTS = 2


def slot_bytes_for(pool_bytes: int) -> int:
    """At least four slots, so that capture and flush overlap."""
    return max(BLOCK_BYTES, min(_SLOT_BYTES, pool_bytes // 4 // BLOCK_BYTES * BLOCK_BYTES))


def fill_bytes_for(save_bytes: int, chunk_bytes: int) -> int:
    """How much of each slot must be real memory: a small state does not fill one."""
    return min(chunk_bytes, max(BLOCK_BYTES, save_bytes + -save_bytes % BLOCK_BYTES))


@dataclass(eq=False)
class Loan:
    """One client's slots: `lent` are with the client, and `filled` wait to be written."""

    chunk_bytes: int
    most_slots: int
    lent: set[int] = field(default_factory=set)
    filled: set[int] = field(default_factory=set)
    wanted: int = 0
    fill_bytes: int = 0
    # The client allocates the pages itself, as it writes to them.
    takes_bare: bool = True
    is_capturing: bool = False
    share: int = 0
    is_reclaiming: bool = False
    is_closed: bool = False

    @property
    def held(self) -> int:
        return len(self.lent) + len(self.filled)


class Pool:
    def __init__(self, size_bytes: int) -> None:
        # `ulimit -f` applies to a memfd too.
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if file_limit != resource.RLIM_INFINITY:
            size_bytes = min(size_bytes, file_limit)
        self.slot_bytes = slot_bytes_for(size_bytes)
        self.size_bytes = max(1, size_bytes // self.slot_bytes) * self.slot_bytes
        self.fd = new_shared(self.size_bytes)
        self._map = mmap.mmap(self.fd, self.size_bytes)
        self.memory = memoryview(self._map)
        self._changed = threading.Condition()
        # A stack of offsets: the slot used last is the warmest.
        self._free = list(reversed(range(0, self.size_bytes, self.slot_bytes)))
        self._backed_bytes: dict[int, int] = {}
        self._last_holder: dict[int, Loan] = {}
        self._checksums: dict[int, str] = {}
        self._loans: list[Loan] = []
        self._aside_bytes = 0

    def set_aside(self, size_bytes: int) -> bool:
        """Count a history's cache against the bound, if that leaves saves half of it.

        A negative size gives it back.
        """
        with self._changed:
            if self._aside_bytes + size_bytes > self.size_bytes // 2:
                return False
            self._aside_bytes += size_bytes
            self._divide()
        return True

    def open_loan(self, bound_bytes: int | None) -> Loan:
        bound_bytes = min(bound_bytes or self.size_bytes, self.size_bytes)
        chunk_bytes = min(self.slot_bytes, slot_bytes_for(bound_bytes))
        loan = Loan(chunk_bytes, max(1, bound_bytes // chunk_bytes))
        with self._changed:
            self._loans.append(loan)
        return loan

    def want(self, loan: Loan, size_bytes: int, *, capturing: bool) -> None:
        """Room for a save of that size, beside what earlier saves still take."""
        with self._changed:
            slots = -(-size_bytes // loan.chunk_bytes) + _SPARE_SLOTS + len(loan.filled)
            loan.wanted, loan.is_capturing = min(slots, loan.most_slots), capturing
            loan.fill_bytes = fill_bytes_for(size_bytes, loan.chunk_bytes)
            self._divide()

    def end_capture(self, loan: Loan) -> None:
        with self._changed:
            loan.is_capturing = False
            self._divide()

    def _divide(self) -> None:
        """Max-min fair shares. A capture under way always gets a slot, if only by turns."""
        left = (self.size_bytes - self._aside_bytes) // self.slot_bytes
        for done, loan in enumerate(sorted(self._loans, key=lambda loan: loan.wanted)):
            loan.share = min(loan.wanted, left // (len(self._loans) - done))
            left -= loan.share
            loan.share, loan.is_reclaiming = max(loan.share, loan.is_capturing), False
        self._changed.notify_all()

    def next_offer(self, loan: Loan) -> Grant | Reclaim | NoRoom | None:
        """Wait until there is something to tell the client. None once the loan is closed."""
        while True:
            with self._changed:
                while not self._can_lend(loan):
                    if loan.is_closed:
                        return None
                    if loan.held > loan.share and loan.lent and not loan.is_reclaiming:
                        loan.is_reclaiming = True
                        return Reclaim(loan.held - loan.share)
                    self._changed.wait()
                offsets, fresh = self._lend(loan)
                fill_bytes, more_will_come = loan.fill_bytes, self._can_lend(loan)
                if loan.takes_bare:
                    is_bare = any(self._backed_bytes.get(at, 0) < fill_bytes for at in offsets)
                    return Grant(offsets, fresh, is_bare, more_will_come)
            try:
                self._back(offsets[-1], fill_bytes)
            except OSError as error:
                with self._changed:
                    self._release(loan.lent, offsets)
                    for offset in fresh:
                        del self._last_holder[offset]
                    loan.wanted, was_capturing = loan.held, loan.is_capturing
                    # What it holds may be bare slots on their way back, and no use to it.
                    loan.is_capturing = was_capturing and loan.held > 0
                    has_none = was_capturing and not loan.held
                    self._divide()
                if has_none:
                    return NoRoom(f"no shared memory for the pool: {error.strerror}")
            else:
                return Grant(offsets, fresh, more_will_come=more_will_come)

    def _can_lend(self, loan: Loan) -> bool:
        return loan.held < loan.share and bool(self._free)

    def _lend(self, loan: Loan) -> tuple[list[int], list[int]]:
        """Only the last may need allocating: that is slow, and the client can use each at once."""
        offsets: list[int] = []
        fresh = []
        while self._can_lend(loan) and len(offsets) < MOST_IN_A_PACKET:
            offsets.append(offset := self._free.pop())
            loan.lent.add(offset)
            if self._last_holder.get(offset) is not loan:
                fresh.append(offset)
            self._last_holder[offset] = loan
            if not loan.takes_bare and self._backed_bytes.get(offset, 0) < loan.fill_bytes:
                break
        return offsets, fresh

    def _back(self, offset: int, size_bytes: int) -> None:
        """Allocate now, where a lack of memory is an error; at the job's write it is SIGBUS."""
        if self._backed_bytes.get(offset, 0) < size_bytes:
            os.posix_fallocate(self.fd, offset, size_bytes)
            self._backed_bytes[offset] = size_bytes

    def note_filled(self, loan: Loan, offset: int) -> None:
        with self._changed:
            if offset not in loan.lent:
                raise ProtocolError("a slot that was not lent")
            loan.lent.remove(offset)
            loan.filled.add(offset)
            # It has pages now, though if it was bare we do not know how many.
            self._backed_bytes.setdefault(offset, 0)
            self._checksums.pop(offset, None)

    def note_written(self, loan: Loan, offset: int, checksum: str | None) -> None:
        with self._changed:
            if checksum:
                self._checksums[offset] = checksum
            self._release(loan.filled, [offset])

    def note_returned(self, loan: Loan, offsets: Iterable[int]) -> None:
        with self._changed:
            loan.takes_bare = False
            self._release(loan.lent, offsets)
            self._free.sort(key=self._backed_bytes.__contains__)

    def _release(self, held: set[int], offsets: Iterable[int]) -> None:
        for offset in held.intersection(offsets):
            held.remove(offset)
            self._free.append(offset)
        self._changed.notify_all()

    def locate(self, checksums: list[str]) -> list[int | None]:
        with self._changed:
            offsets = {checksum: offset for offset, checksum in self._checksums.items()}
        return [offsets.get(checksum) for checksum in checksums]

    def close_loan(self, loan: Loan) -> None:
        """Lend it no more. What it has filled is still to be written."""
        with self._changed:
            self._loans.remove(loan)
            loan.is_closed, loan.share = True, 0
            self._divide()

    def forget(self, loan: Loan) -> None:
        """Return to the kernel the memory that a departed client was the last to use."""
        with self._changed:
            for offset in self._free:
                if self._last_holder.get(offset) is loan:
                    self._map.madvise(mmap.MADV_REMOVE, offset, self.slot_bytes)
                    for known in (self._last_holder, self._backed_bytes, self._checksums):
                        known.pop(offset, None)
            self._free.sort(key=self._backed_bytes.__contains__)
