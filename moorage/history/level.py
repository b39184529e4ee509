"""One level of the cache. The same room holds frames on their way out and on their way back."""

import heapq
import itertools
from collections.abc import Iterator

from moorage.checkpoint.frames.blocks import padded, within
from moorage.checkpoint.providers.contract import Block
from moorage.history.frames import Frame
from moorage.history.order import Order
from moorage.history.space import Space
from moorage.policies.history import eviction
from moorage.policies.history.eviction import Standing
from moorage.protocol.history import Extents

# Comes before every frame's next use.
AT_ANY_COST = eviction.NOW - 1

_Item = tuple[Standing, int, Frame]


class Level:
    """Used under the store's lock, but for `write` and `read`."""

    def __init__(self, depth: int, size_bytes: int, order: Order) -> None:
        self.depth, self.size_bytes, self._order = depth, size_bytes, order
        self.space = Space()
        # The frames that could go at once. The heap also has outdated items, which are skipped.
        self._clean: dict[Frame, _Item] = {}
        self._heap: list[_Item] = []
        self._ties = itertools.count()
        self.clean_bytes = 0

    @property
    def free_bytes(self) -> int:
        return self.space.free_bytes

    @property
    def room_bytes(self) -> int:
        """What a write could have without waiting."""
        return self.free_bytes + self.clean_bytes

    def write(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        """A range of the block to a place in a frame. Only levels in memory have it."""
        raise NotImplementedError

    def read(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        raise NotImplementedError

    def reserve(self, size_bytes: int, wanted_at: int = AT_ANY_COST) -> Extents | None:
        size_bytes = padded(size_bytes)
        while (extents := self._take(size_bytes)) is None:
            # Where there is enough in pieces that are too small, one more frame goes.
            if not self._evict(max(1, size_bytes - self.free_bytes), wanted_at):
                return None
        return extents

    def _take(self, size_bytes: int) -> Extents | None:
        return self.space.take(size_bytes)

    def _evict(self, need_bytes: int, wanted_at: int) -> bool:
        if need_bytes > self.clean_bytes:
            return False
        popped: list[_Item] = []

        def in_order() -> Iterator[Standing]:
            while self._heap:
                item = heapq.heappop(self._heap)
                if self._clean.get(item[2]) is item:
                    popped.append(item)
                    yield item[0]

        chosen = eviction.victims(in_order(), need_bytes, wanted_at)
        for place in chosen or ():
            self.remove(popped[place][2])
        for item in popped:
            if item[2] in self._clean:
                heapq.heappush(self._heap, item)
        return chosen is not None

    def remove(self, frame: Frame) -> None:
        self.space.give(self.hand_over(frame))
        self._order.note_missing(frame)

    def hand_over(self, frame: Frame) -> Extents:
        """Its room, which stays taken."""
        self._forget(frame)
        return frame.copies.pop(self)

    def trim(self, frame: Frame, size_bytes: int) -> None:
        """Give back what lies beyond that size."""
        extents, size_bytes = frame.copies[self], padded(size_bytes)
        self.space.give(within(extents, size_bytes, self.size_bytes))
        frame.copies[self] = within(extents, 0, size_bytes)

    def reconsider(self, frame: Frame) -> None:
        """After any change to what decides whether, and how soon, its copy here may go."""
        self._forget(frame)
        if frame.pins or frame.floor <= self.depth:
            return
        size_bytes = sum(size for _, size in frame.copies[self])
        standing = eviction.standing(self._order.next_use(frame), frame.used_at, size_bytes)
        item = self._clean[frame] = standing, next(self._ties), frame
        self.clean_bytes += size_bytes
        heapq.heappush(self._heap, item)
        if len(self._heap) > 2 * len(self._clean) + 64:
            self._heap = sorted(self._clean.values())

    def _forget(self, frame: Frame) -> None:
        if item := self._clean.pop(frame, None):
            self.clean_bytes -= item[0].size_bytes
