"""The flusher's bounded shared memory, lent to its clients a slot at a time."""

import fcntl
import mmap
import os
import resource
import threading
from collections import Counter

# Chunks begin on such boundaries in the pool and in their files, as O_DIRECT needs.
BLOCK_BYTES = 4096
SMALLEST_POOL_BYTES = 16 * BLOCK_BYTES
# Large enough that two packets a slot cost little beside its copy.
_SLOT_BYTES = 4 << 20


def slot_bytes_for(pool_bytes: int) -> int:
    """At least four slots, so that capture and flush overlap."""
    return max(BLOCK_BYTES, min(_SLOT_BYTES, pool_bytes // 4 // BLOCK_BYTES * BLOCK_BYTES))


class Pool:
    def __init__(self, size_bytes: int) -> None:
        # `ulimit -f` applies to a memfd too.
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if file_limit != resource.RLIM_INFINITY:
            size_bytes = min(size_bytes, file_limit)
        self.slot_bytes = slot_bytes_for(size_bytes)
        self.size_bytes = max(1, size_bytes // self.slot_bytes) * self.slot_bytes
        self.fd = os.memfd_create("moorage-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, self.size_bytes)
        # Were a client to shrink it, everyone else would die of SIGBUS.
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self._map = mmap.mmap(self.fd, self.size_bytes)
        self.memory = memoryview(self._map)
        self._changed = threading.Condition()
        # A stack of offsets: the slot used last is the warmest.
        self._free = list(reversed(range(0, self.size_bytes, self.slot_bytes)))
        self._backed_bytes: dict[int, int] = {}
        self._last_holder: dict[int, int] = {}
        self._held: Counter[int] = Counter()

    def take(self, holder: int, size_bytes: int, most_slots: int, *, wait: bool) -> int | None:
        """The offset of a slot whose first `size_bytes` are real memory, or None if none is free.

        Raises OSError if the kernel has no memory for it and `holder` has no slot to wait for.
        """
        with self._changed:
            while True:
                if self._free and self._held[holder] < most_slots:
                    offset = self._free[-1]
                    try:
                        self._back(offset, size_bytes)
                    except OSError:
                        if not self._held[holder]:
                            raise
                    else:
                        self._held[holder] += 1
                        self._last_holder[offset] = holder
                        return self._free.pop()
                if not wait:
                    return None
                self._changed.wait()

    def _back(self, offset: int, size_bytes: int) -> None:
        """Allocate now, where a lack of memory is an error; at the job's write it is SIGBUS."""
        if self._backed_bytes.get(offset, 0) < size_bytes:
            os.posix_fallocate(self.fd, offset, size_bytes)
            self._backed_bytes[offset] = size_bytes

    def give_back(self, offset: int) -> None:
        with self._changed:
            self._held[self._last_holder[offset]] -= 1
            self._free.append(offset)
            self._changed.notify_all()

    def forget(self, holder: int) -> None:
        """Return to the kernel the memory that a departed client was the last to use."""
        with self._changed:
            del self._held[holder]
            for offset in self._free:
                if self._last_holder.get(offset) == holder:
                    self._map.madvise(mmap.MADV_REMOVE, offset, self.slot_bytes)
                    del self._last_holder[offset], self._backed_bytes[offset]
            self._free.sort(key=self._backed_bytes.__contains__)
