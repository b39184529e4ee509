"""All the paths together: room is set aside before a step, and pages go by the paths' rates."""

import asyncio
import contextlib
import math
import os
from typing import NamedTuple

from moorage.checkpoint.direct import NO_SPACE, aligned_room
from moorage.checkpoint.log import say
from moorage.errors import BadInputError, OffloadError
from moorage.offload.scratch import LANES, Scratch
from moorage.policies.offload import striping
from moorage.units import format_size, format_time, printable

_PROBE_BYTES = 1 << 20
_PROBE_ROUNDS = 2
# A path that takes longer is left out until its probe has ended.
_PROBE_S = 2
_UNKNOWN_RATE = 1.0
# Steps after which a path that was full, failing or too slow to use is tried again.
_RETRY_STEPS = 16
_STALLED_S = 30
_CLOSE_S = 5


class Path:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.name = scratch, printable(scratch.folder)
        self.rate = _UNKNOWN_RATE
        self.probe: asyncio.Task[None] | None = None
        self.measured_in: int | None = None
        # The most places that it may have, and why. With 0 it takes no writes, but is still read.
        self.limit = math.inf
        self.fault = self.told = ""

    @property
    def is_probing(self) -> bool:
        return self.probe is not None and not self.probe.done()

    def refuse(self, error: OSError, limit: int) -> None:
        self.limit, self.fault = limit, error.strerror or str(error)


class Copy(NamedTuple):
    """Where a page's bytes lie."""

    path: Path
    place: int
    checksum: int


class Paths:
    """Once it is made, only the conductor calls it."""

    def __init__(self, folders: list[str], page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._paths: list[Path] = []
        for folder in folders:
            try:
                os.makedirs(folder, exist_ok=True)
                self._paths.append(Path(Scratch(folder, page_bytes)))
            except OSError as error:
                self.close()
                cause = "it is no folder" if isinstance(error, FileExistsError) else error.strerror
                raise BadInputError(
                    f"paths: cannot write in {printable(folder)}: {cause}"
                ) from None
        self._given = [0] * len(self._paths)
        self._steps = 0

    async def reserve(self, pages: int) -> None:
        """See that there are places for this many in all, or raise."""
        if pages:
            await self._measure_the_unused()
        before = [path.scratch.places for path in self._paths]
        if not await self._grow(pages):
            self._forgive()
            if not await self._grow(pages):
                refusal = self._refusal(f"no room for {self._size(pages)} of the optimizer's state")
                await self._shrink(before)
                raise refusal
        self._tell_faults()
        # A margin, so that noise in the rates does not cut and grow the files at every step.
        await self._shrink([share and share * 5 // 4 + LANES for share in self._allot(pages)])

    async def put(self, data: memoryview) -> Copy:
        """What one path refuses goes to another."""
        copy = await self._put(data)
        if not copy:
            # The refusals may be old, or may have been a moment's.
            self._forgive()
            copy = await self._put(data)
        if not copy:
            raise self._refusal("no path takes the optimizer's state")
        return copy

    async def _put(self, data: memoryview) -> Copy | None:
        paths = self._paths
        while allowed := [at for at, path in enumerate(paths) if path.scratch.used < path.limit]:
            self._tell_faults()
            at = striping.next_path(self._given, [path.rate for path in paths], allowed)
            self._given[at] += 1
            path, place = paths[at], paths[at].scratch.take()
            try:
                return Copy(path, place, await path.scratch.write(place, data))
            except OSError as error:
                path.scratch.give_back(place)
                path.refuse(error, 0)
        return None

    async def get(self, copy: Copy, room: memoryview) -> None:
        try:
            await copy.path.scratch.read(copy.place, room, copy.checksum)
        except OSError as error:
            raise OffloadError(
                f"cannot read the optimizer's state back from {copy.path.name}: {error.strerror}"
            ) from error

    def drop(self, copy: Copy) -> None:
        copy.path.scratch.give_back(copy.place)

    def end_step(self) -> None:
        self._steps += 1
        self._given = [0] * len(self._paths)
        for path in self._paths:
            if not path.is_probing:
                self._learn(path)
        if not self._steps % _RETRY_STEPS:
            self._forgive()

    def name_the_stalled(self) -> None:
        for path in self._paths:
            if (stalled_s := path.scratch.meter.stalled_s) > _STALLED_S:
                say(f"{path.name} has not answered the optimizer for {format_time(stalled_s)}")

    @property
    def stored_bytes(self) -> dict[str, int]:
        return {p.scratch.folder: p.scratch.used * self._page_bytes for p in self._paths}

    def close(self) -> None:
        for path in self._paths:
            path.scratch.close()

    def wait_until_closed(self) -> None:
        for path in self._paths:
            path.scratch.closed.wait(_CLOSE_S)

    def _allot(self, pages: int) -> list[int]:
        return striping.allot(pages, [p.rate for p in self._paths], [p.limit for p in self._paths])

    async def _grow(self, pages: int) -> bool:
        async def grow(path: Path, places: int) -> None:
            try:
                if path.probe:
                    await asyncio.shield(path.probe)
                await path.scratch.grow(max(places, path.scratch.places))
            except OSError as error:
                path.refuse(error, path.scratch.places if error.errno in NO_SPACE else 0)

        while sum(shares := self._allot(pages)) == pages:
            pairs = zip(self._paths, shares, strict=True)
            if not (short := [grow(path, n) for path, n in pairs if path.scratch.places < n]):
                return True
            await asyncio.gather(*short)
        return False

    async def _shrink(self, most: list[int]) -> None:
        for path, places in zip(self._paths, most, strict=True):
            if path.scratch.places > places and not path.is_probing:
                with contextlib.suppress(OSError):
                    await path.scratch.shrink(places)

    async def _measure_the_unused(self) -> None:
        if len(self._paths) == 1:
            return
        first = []
        for path in self._paths:
            is_due = path.measured_in is None or self._steps - path.measured_in >= _RETRY_STEPS
            if is_due and not path.is_probing:
                is_first, path.measured_in = path.probe is None, self._steps
                path.probe = asyncio.create_task(self._probe(path))
                first += [path.probe] * is_first
        if first:
            await asyncio.wait(first, timeout=_PROBE_S)

    async def _probe(self, path: Path) -> None:
        scratch = path.scratch

        async def there_and_back() -> None:
            # Random, since a file system may compress.
            data = aligned_room(min(_PROBE_BYTES, self._page_bytes))
            data[:] = os.urandom(len(data))
            place = scratch.take()
            try:
                for _ in range(_PROBE_ROUNDS):
                    await scratch.read(place, data, await scratch.write(place, data))
            except OSError as error:
                path.refuse(error, 0)
            finally:
                scratch.give_back(place)

        await asyncio.gather(*(there_and_back() for _ in range(LANES)))
        self._learn(path)

    def _learn(self, path: Path) -> None:
        if rate := path.scratch.meter.take_rate():
            path.rate, path.measured_in = striping.revised(path.rate, rate), self._steps

    def _forgive(self) -> None:
        for path in self._paths:
            path.limit = math.inf

    def _tell_faults(self) -> None:
        for path in self._paths:
            if path.limit < math.inf and path.fault != path.told:
                path.told = path.fault
                say(f"{self._fault_of(path)}; the optimizer's other paths take the rest")

    def _refusal(self, what: str) -> OffloadError:
        faults = "; ".join(self._fault_of(path) for path in self._paths if path.fault)
        return OffloadError(f"{what}: {faults}; make room, add a path, or raise host_cache")

    def _fault_of(self, path: Path) -> str:
        took = f" after {self._size(int(path.limit))}" * bool(path.limit)
        return f"{path.name}: {path.fault}{took}"

    def _size(self, pages: int) -> str:
        return format_size(pages * self._page_bytes)
