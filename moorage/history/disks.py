"""A level in a folder: one scratch file with no name, so that it goes when the job does."""

import os
import tempfile

from moorage.checkpoint.frames.blocks import bypass_page_cache
from moorage.checkpoint.log import say
from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.errors import CheckpointError
from moorage.history.frames import LOCAL
from moorage.history.level import Level
from moorage.history.order import Order
from moorage.units import printable


class Disk(Level):
    def __init__(self, path: str, size_bytes: int | None, sharers: int, order: Order) -> None:
        """With no size, the `sharers` take half of what is free between them."""
        self.path, self.is_broken = path, False
        try:
            os.makedirs(path, exist_ok=True)
            found = os.statvfs(path)
            self.fd, name = tempfile.mkstemp(prefix=".moorage-history-", dir=path)
            os.unlink(name)
        except OSError as error:
            raise CheckpointError(
                f"cannot use the level {printable(path)}: {error.strerror}"
            ) from error
        bypass_page_cache(self.fd)
        size_bytes = size_bytes or found.f_bavail * found.f_frsize // 2 // sharers
        super().__init__(LOCAL, size_bytes - size_bytes % BLOCK_BYTES, order)
        if self.size_bytes:
            self.space.give([(0, self.size_bytes)])

    def give_up(self, fault: str) -> None:
        if not self.is_broken:
            say(f"the level {printable(self.path)} takes no more of the history: {fault}")
        self.is_broken = True

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
