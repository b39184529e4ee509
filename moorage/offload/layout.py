"""Cut the state into subgroups: runs of parameters' elements, with a page for each tensor."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moorage.offload.cache import Page

MOMENT, SQUARE, PEAK, MASTER = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master"
NAMES = MOMENT, SQUARE, PEAK, MASTER
# The CPU's kernel rounds the elements after its last whole vector in another way.
VECTOR = 16


class Kind(NamedTuple):
    """What the parameters of one subgroup have in common."""

    device: torch.device
    dtype: torch.dtype
    names: tuple[str, ...]


def kind_of(weights: torch.Tensor, *, amsgrad: bool) -> Kind:
    names = (MOMENT, SQUARE) + (PEAK,) * amsgrad + (MASTER,) * (weights.dtype != torch.float32)
    return Kind(weights.device, weights.dtype, names)


@dataclass(eq=False)
class Subgroup:
    number: int
    kind: Kind
    pages: dict[str, Page]
    filled: int = 0
    tenants: int = 0


class Segment(NamedTuple):
    # In the parameter, by C order.
    start: int
    size: int
    subgroup: Subgroup
    offset: int


@dataclass(eq=False)
class Home:
    """Where one parameter's state lies."""

    kind: Kind
    shape: tuple[int, ...]
    segments: list[Segment] = field(default_factory=list)
    is_vacated: bool = False
    # What its weights were like after the last step, if they are on a device.
    fingerprint: bytes | None = None

    def ranges(self, name: str, start: int, size_bytes: int) -> Iterator[tuple[Page, slice]]:
        """Where a range of one tensor's bytes lies."""
        at = bisect.bisect_right(self.segments, start, key=lambda segment: 4 * segment.start) - 1
        while size_bytes:
            segment = self.segments[at]
            skip = start - 4 * segment.start
            first, count = 4 * segment.offset + skip, min(size_bytes, 4 * segment.size - skip)
            yield segment.subgroup.pages[name], slice(first, first + count)
            start, size_bytes, at = start + count, size_bytes - count, at + 1


class Layout:
    """No room is used twice, so a new home holds zeros."""

    def __init__(self, page_bytes: int) -> None:
        self.capacity = page_bytes // 4
        self.pages = self._subgroups = 0
        self._open: dict[Kind, Subgroup] = {}

    def settle(self, kind: Kind, shape: torch.Size) -> Home:
        home, start, count = Home(kind, tuple(shape)), 0, shape.numel()
        while start < count:
            subgroup = self._open.get(kind)
            if subgroup is None or subgroup.filled == self.capacity:
                pages = {name: Page() for name in kind.names}
                subgroup = self._open[kind] = Subgroup(self._subgroups, kind, pages)
                self._subgroups += 1
                self.pages += len(pages)
            size = min(count - start, self.capacity - subgroup.filled)
            home.segments.append(Segment(start, size, subgroup, subgroup.filled))
            subgroup.filled += in_vectors(size)
            subgroup.tenants += 1
            start += size
        return home

    def vacate(self, home: Home) -> list[Page]:
        """Returns the pages that nobody needs any more."""
        home.is_vacated, unused = True, []
        for _, _, subgroup, _ in home.segments:
            subgroup.tenants -= 1
            if not subgroup.tenants:
                unused += [*subgroup.pages.values()]
                if self._open.get(home.kind) is subgroup:
                    del self._open[home.kind]
        self.pages -= len(unused)
        home.segments = []
        return unused


def in_vectors(size: int) -> int:
    return size + -size % VECTOR
