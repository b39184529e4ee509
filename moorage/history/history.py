"""`History`: the calls that a job makes."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, ClassVar, Literal, Self

from moorage.checkpoint.attempt import FLUSH_WAIT_S
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError, MoorageError
from moorage.history import arguments, calls
from moorage.history.engine import Engine, Methods
from moorage.history.team import Team

Path = str | os.PathLike[str]


class History:
    """Numbered snapshots, written and read back through a cache that flushes and prefetches.

    directory: where they become durable. A history that is there already is opened.
    cache: the host memory to use, such as "256M".
    levels: faster folders in front of `directory`, fastest first; each a path, or (path, size).
    device_cache: the GPU memory to use for tensors that are on one; 0 for none.
    compress: whether data is compressed, losslessly, where that saves time.
    comm: an mpi4py communicator. Each rank has a history of its own, and all open and close it.
    borrow: how ranks plan the use of each other's spare cache; False for not at all.
    readonly: whether to leave the folder as it is, so that any number of processes can read it.
    """

    _methods: ClassVar[Methods] = Methods()

    def __init__(
        self,
        directory: Path,
        cache: str | int = "256M",
        *,
        levels: Sequence[Path | tuple[Path, str | int]] | None = None,
        device_cache: str | int | None = None,
        compress: bool = True,
        comm: Any = None,
        borrow: Literal["flow", "greedy"] | bool = "flow",
        readonly: bool = False,
    ) -> None:
        team = Team(arguments.checked_comm(comm))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(team.close)
            with team.meeting():
                options = arguments.Options(
                    arguments.checked_path("directory", directory),
                    arguments.checked_cache(cache),
                    arguments.checked_levels(levels),
                    arguments.checked_device_cache(device_cache),
                    arguments.checked_flag("compress", compress),
                    arguments.checked_borrow(borrow),
                    arguments.checked_flag("readonly", readonly),
                )
                options = options._replace(directory=team.folder_in(options.directory))
            with team.meeting():
                self._engine = engine = Engine(options, self._methods, team.sharers)
                on_failure.callback(engine.close, is_whole=False)
            team.start_lending(engine, options.plan)
            on_failure.pop_all()
        self._team, self._pid = team, os.getpid()
        self._turn = threading.RLock()
        self._is_busy = False
        self._finalizer = weakref.finalize(self, _let_go, self._pid, engine, team)

    def put(self, index: int, value: Any) -> None:
        """Keep a copy of `value`, in place of any that has this index."""
        with self._turn:
            engine = self._begin()
            try:
                calls.put(engine, arguments.checked_index(index), value)
            finally:
                self._is_busy = False

    def get(self, index: int, out: Any = None, *, drop: bool = False) -> Any:
        """A copy of the snapshot, in `out` if that is given. With `drop`, for the last time."""
        with self._turn:
            engine = self._begin()
            try:
                value = calls.get(engine, index := arguments.checked_index(index), out)
                if drop:
                    calls.drop(engine, index)
                return value
            finally:
                self._is_busy = False

    def hint(self, order: Iterable[int]) -> None:
        """Say which snapshots will be read from now on, in order. It replaces the last hint."""
        keys = arguments.checked_order(order)
        with self._call() as engine:
            calls.hint(engine, keys)

    def drop(self, index: int) -> None:
        """Forget a snapshot. If it has not been flushed yet, it need not be."""
        with self._call() as engine:
            calls.drop(engine, arguments.checked_index(index))

    def flush(self) -> None:
        """Wait until every put and drop so far is durable. Not collective."""
        with self._call() as engine:
            calls.flush(engine)

    @property
    def last_durable(self) -> int | None:
        """The index of the last put that, with all before it, would outlast this node."""
        return self._engine.ledger.last_durable

    def __len__(self) -> int:
        return len(self._engine.store.entries)

    def __bool__(self) -> bool:
        """Or `if history:` would pass an empty one over."""
        return True

    def __contains__(self, index: object) -> bool:
        return index in self._engine.store.entries

    def __iter__(self) -> Iterator[int]:
        """The indices, ascending."""
        return iter(sorted(self._engine.store.entries))

    def __reversed__(self) -> Iterator[int]:
        return iter(sorted(self._engine.store.entries, reverse=True))

    def close(self) -> None:
        """Flush, and let go of the cache and the folder.

        If the flush fails, a history without `comm` stays open, so that it can be tried again.
        """
        if not self._finalizer.alive or os.getpid() != self._pid:
            return
        with self._call() as engine:
            try:
                calls.flush(engine)
            except BaseException:
                if self._team.size > 1:
                    self._finalizer.detach()
                    _abandon(engine, self._team)
                raise
            self._finalizer.detach()
            is_whole = False
            try:
                is_whole = self._team.stop_lending(with_all=True)
            finally:
                engine.close(is_whole=is_whole)
                self._team.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._finalizer()
            return
        try:
            self.close()
        except BaseException:
            if self._finalizer.detach():
                _abandon(self._engine, self._team)
            raise

    def _begin(self) -> Engine:
        if not self._finalizer.alive:
            raise CheckpointError("this History is closed")
        if os.getpid() != self._pid:
            raise CheckpointError(
                "this History belongs to the process that made it; "
                "in another, open one with readonly=True"
            )
        if self._is_busy:
            raise CheckpointError(
                "this History is in the middle of a call; in a signal handler, set a flag, "
                "and act on it from the loop"
            )
        self._is_busy = True
        return self._engine

    @contextlib.contextmanager
    def _call(self) -> Iterator[Engine]:
        """`put` and `get` spell this out, which saves them a tenth of a small snapshot's time."""
        with self._turn:
            engine = self._begin()
            try:
                yield engine
            finally:
                self._is_busy = False


def _let_go(pid: int, engine: Engine, team: Team) -> None:
    """For a job that raised, or never closed its History."""
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("moorage-"):
        # The garbage collector ran in a thread that closing waits for.
        threading.Thread(target=_let_go, args=(pid, engine, team)).start()
        return
    try:
        calls.flush(engine, FLUSH_WAIT_S)
    except MoorageError as error:
        say(f"{error}; the history is durable up to snapshot {engine.ledger.last_durable}")
    finally:
        _abandon(engine, team)


def _abandon(engine: Engine, team: Team) -> None:
    try:
        team.stop_lending(with_all=False)
    finally:
        engine.close(is_whole=False)
