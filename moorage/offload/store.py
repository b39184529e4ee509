"""One optimizer's state: puts the parts together, and knows whether the state is still whole."""

import contextlib
import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import torch

from moorage.errors import MoorageError, OffloadError
from moorage.offload import device
from moorage.offload.cache import Cache, Job, page_bytes_for
from moorage.offload.host import Host
from moorage.offload.interleaver import Interleaver
from moorage.offload.layout import Home, Kind, Layout
from moorage.offload.paths import Paths
from moorage.offload.settings import Settings
from moorage.offload.threads import Conductor, first_of, to_its_end
from moorage.offload.work import Part, Planes, Task, Update, in_rounds, tasks_for

T = TypeVar("T")

_REMEDY = "restore the model and the optimizer from a checkpoint"


class Store:
    def __init__(self, settings: Settings) -> None:
        self._share, self._pid = settings.device_share, os.getpid()
        page_bytes = page_bytes_for(settings.cache_bytes)
        self._closers: list[Callable[[], None]] = []
        self._finalizer = weakref.finalize(self, _close, self._pid, self._closers)
        self._finalizer.atexit = False
        self._paths = Paths(settings.folders(), page_bytes)
        self._closers.append(self._paths.close)
        with torch.inference_mode(False):
            self._cache = Cache(settings.cache_bytes, self._paths)
        self._layout = Layout(page_bytes)
        self._host = Host(self._layout.capacity)
        self._conductor = Conductor(self._paths.name_the_stalled)
        self._closers += self._cache.close, self._host.lanes.close, self._conductor.close
        self.interleavers: dict[torch.device, Interleaver | None] = {}
        self._is_reversed = False
        # Why the state can no longer be used. It never comes back: a restore makes a new Store.
        self.fault = ""
        self.changes = 0

    def check(self) -> None:
        """Waits for a step that a signal handler has broken into."""

        async def nothing() -> None:
            pass

        self._run(nothing)

    def settle(self, wanted: list[tuple[Kind, torch.Size]]) -> list[Home]:
        """With room set aside for all of them, or else for none."""

        async def settle() -> list[Home]:
            homes = [self._layout.settle(kind, shape) for kind, shape in wanted]
            try:
                await self._reserve()
            except BaseException:
                self._vacate(homes)
                raise
            return homes

        return self._run(settle) if wanted else []

    def vacate(self, homes: list[Home]) -> None:
        async def vacate() -> None:
            self._vacate(homes)

        if homes and not self.fault:
            self._run(vacate)

    def read(self, home: Home, name: str, start: int, room: memoryview) -> None:
        async def read() -> None:
            _check_is_live(home)
            done = 0
            for page, where in home.ranges(name, start, len(room)):
                data = (await to_its_end(self._cache.visit(page)))[where]
                room[done : done + len(data)] = data
                done += len(data)

        self._run(read)

    def write(self, home: Home, name: str, start: int, data: memoryview) -> None:
        async def write() -> None:
            _check_is_live(home)
            home.fingerprint = None
            with self._changing("a write to the optimizer's state"):
                done = 0
                for page, where in home.ranges(name, start, len(data)):
                    size = where.stop - where.start
                    is_whole = size == 4 * self._layout.capacity
                    room = await self._cache.visit(page, to_overwrite=is_whole)
                    self._cache.changed(page)
                    room[where] = data[done : done + size]
                    done += size

        self._run(write)

    def step(self, updates: list[Update], commit: Callable[[], None]) -> None:
        """Either nothing changes, or all does and `commit` is called, or the state is lost."""
        self.check()
        on_devices: dict[Interleaver, list[Update]] = {}
        for update in updates:
            if interleaver := self._interleaver_at(update.home.kind.device):
                on_devices.setdefault(interleaver, []).append(update)
        for interleaver, its_own in on_devices.items():
            interleaver.begin(its_own)
        rounds = in_rounds(updates)
        if len(rounds) > 1:
            for update in updates:
                update.may_have_changed = True

        async def step() -> None:
            try:
                await self._reserve()
                with self._changing("a step"):
                    for each in rounds:
                        await self._cache.sweep(self._jobs_for(each))
                    commit()
                self._paths.end_step()
            finally:
                # Nothing may write to the weights once the caller has them back.
                await self._host.lanes.drain()
                for interleaver in on_devices:
                    await interleaver.end()

        self._run(step)
        for interleaver, its_own in on_devices.items():
            # Weights that two parameters share are already ahead of the first one's masters.
            interleaver.finish(its_own if len(rounds) == 1 else [])

    def placement(self) -> dict[str, int]:
        async def count() -> dict[str, int]:
            return {"host_cache": self._cache.cached_bytes} | self._paths.stored_bytes

        return self._run(count)

    def close(self, reason: str) -> None:
        with contextlib.suppress(OffloadError):
            self.check()
        self.fault = self.fault or reason
        if self._finalizer.alive and os.getpid() == self._pid:
            self._finalizer()
            self.interleavers.clear()
            self._paths.wait_until_closed()

    def _run(self, job: Callable[[], Awaitable[T]]) -> T:
        async def if_whole() -> T:
            if self.fault:
                raise OffloadError(self.fault)
            return await job()

        if os.getpid() != self._pid:
            raise OffloadError("an offloaded optimizer belongs to the process that made it")
        if not self._finalizer.alive:
            raise OffloadError(self.fault)
        return self._conductor.run(if_whole)

    @contextlib.contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        """Unless the block ends well, the state is lost."""
        self.changes += 1
        try:
            yield
        except Exception as raised:
            error = first_of(raised)
            cause = str(error) if isinstance(error, MoorageError) else repr(error)
            self.fault = f"{what} stopped half-way ({cause}); {_REMEDY}"
            raise OffloadError(self.fault) from error
        except BaseException:
            self.fault = f"{what} stopped half-way (it was interrupted twice); {_REMEDY}"
            raise

    async def _reserve(self) -> None:
        await to_its_end(self._cache.reserve(self._layout.pages))

    def _vacate(self, homes: list[Home]) -> None:
        for home in homes:
            for page in self._layout.vacate(home):
                self._cache.discard(page)

    def _interleaver_at(self, place: torch.device) -> Interleaver | None:
        if place not in self.interleavers:
            self.interleavers[place] = None
            if found := device.device_at(place):
                made = Interleaver(found, self._host, self._layout.capacity, self._share)
                self.interleavers[place] = made
                self._closers.append(made.close)
        return self.interleavers[place]

    def _jobs_for(self, updates: list[Update]) -> list[Job]:
        """Each sweep runs the other way, and so begins with what the last left in the cache."""
        tasks = tasks_for(updates)[:: -1 if self._is_reversed else 1]
        self._is_reversed = not self._is_reversed
        tasks.sort(key=self._missing_share)
        updaters = dict.fromkeys((task.subgroup for task in tasks), self._update_in_place)
        for place, interleaver in self.interleavers.items():
            own = [task for task in tasks if task.subgroup.kind.device == place]
            if interleaver and own:
                for task, is_remote in zip(own, interleaver.assign(own), strict=True):
                    updaters[task.subgroup] = (
                        interleaver.update_on_device if is_remote else interleaver.update_on_host
                    )

        async def update(task: Task) -> None:
            planes = {name: self._cache.numbers_of(p) for name, p in task.subgroup.pages.items()}
            await updaters[task.subgroup](task.parts, planes)

        return [([*t.subgroup.pages.values()], functools.partial(update, t)) for t in tasks]

    def _missing_share(self, task: Task) -> float:
        return self._cache.missing(task.subgroup.pages.values()) / len(task.subgroup.pages)

    async def _update_in_place(self, parts: list[Part], planes: Planes) -> None:
        await self._host.lanes.run(self._host.update, parts, planes)


def _check_is_live(home: Home) -> None:
    if home.is_vacated:
        raise OffloadError(
            "this tensor showed an optimizer's state that has since been replaced; clone() what "
            "you want to keep"
        )


def _close(pid: int, closers: list[Callable[[], None]]) -> None:
    while closers and os.getpid() == pid:
        closers.pop()()
