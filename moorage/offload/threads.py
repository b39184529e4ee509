"""Threads that do blocking work, and the one thread that hands it out.

They are daemons, unlike an executor's, so that a path that hangs cannot hold up the job's exit.
"""

import asyncio
import concurrent.futures as futures
import functools
import itertools
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_WATCH_S = 60
# A signal that comes just before a wait, or goes to another thread, is handled only after it.
_LOOK_S = 0.2
# For the updates of a cancelled job to end. Its transfers may hang for ever.
_UNWIND_S = 1


class Lanes:
    """Calls begin in the order in which they came."""

    def __init__(self, name: str, count: int = 1, prepare: Callable[[], object] = tuple) -> None:
        self.count = count
        self._calls: SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]] | None]
        self._calls = SimpleQueue()
        self._unfinished: set[futures.Future[Any]] = set()
        self._ended = itertools.count(1)
        for _ in range(count):
            threading.Thread(None, self._work, f"moorage-{name}", [prepare], daemon=True).start()

    def submit(self, call: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._calls.put((future, functools.partial(call, *arguments)))
        return future

    async def run(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(call, *arguments))

    def let_pass(self) -> None:
        """Blocks until the calls so far have ended."""
        if waiting := self._unfinished.copy():
            futures.wait(waiting)

    async def drain(self) -> None:
        """A call that had begun goes on after its caller was cancelled."""
        running = map(asyncio.wrap_future, self._unfinished.copy())
        await asyncio.gather(*running, return_exceptions=True)

    def close(self, then: Callable[[], object] = tuple) -> None:
        """`then` is called once the last call has ended."""
        self._then = then
        for _ in range(self.count):
            self._calls.put(None)

    def _work(self, prepare: Callable[[], object]) -> None:
        prepare()
        while job := self._calls.get():
            _do(*job)
            del job  # Or it would keep the job's tensors alive until the next.
        if next(self._ended) == self.count:
            self._then()


def _do(future: futures.Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)


async def to_its_end(work: Awaitable[T]) -> T:
    """A cancellation waits for it: a transfer that nobody awaits would still use its slot."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


def first_of(error: Exception) -> Exception:
    return first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


class Conductor:
    """Runs one job at a time where no signal handler can break into it."""

    def __init__(self, watch: Callable[[], None]) -> None:
        """`watch` is called now and then while a job takes long."""
        self._watch = watch
        self._loop = asyncio.new_event_loop()
        self._turn = asyncio.Lock()
        threading.Thread(None, self._serve, "moorage-offload", daemon=True).start()

    def run(self, job: Callable[[], Awaitable[T]]) -> T:
        """An interruption is raised once the job is done. A second one cancels the job."""
        has_ended = threading.Event()
        future = asyncio.run_coroutine_threadsafe(self._in_turn(job, has_ended), self._loop)
        try:
            self._wait(future)
        except BaseException:
            try:
                self._wait(future)
            finally:
                if future.cancel():
                    has_ended.wait(_UNWIND_S)
            raise
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _wait(self, future: futures.Future[T]) -> None:
        for looks in itertools.count(1):
            if futures.wait([future], _LOOK_S).done:
                return
            if not looks % round(_WATCH_S / _LOOK_S):
                self._watch()

    async def _in_turn(self, job: Callable[[], Awaitable[T]], has_ended: threading.Event) -> T:
        try:
            async with self._turn:
                return await job()
        except ExceptionGroup as group:
            first = first_of(group)
        finally:
            has_ended.set()
        raise first

    def _serve(self) -> None:
        self._loop.run_forever()
        if left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(left))
        self._loop.close()
