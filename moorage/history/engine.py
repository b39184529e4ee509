"""One rank's open history: its parts put together, kept moving, and taken apart."""

import contextlib
import errno
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from moorage.checkpoint.attempt import Attempt
from moorage.checkpoint.background import Background
from moorage.checkpoint.folder import Folder, make_durably
from moorage.checkpoint.launch import current_umask
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.history import journal, splitting
from moorage.history.arguments import Options
from moorage.history.disks import Disk
from moorage.history.filling import Filling
from moorage.history.frames import Form
from moorage.history.host import Host
from moorage.history.ledger import Ledger
from moorage.history.level import Level
from moorage.history.link import Link
from moorage.history.outflow import Outflow
from moorage.history.packing import Chooser, Packing
from moorage.history.prefetch import Prefetch
from moorage.history.reading import Reading
from moorage.history.sources import Sources
from moorage.history.store import Store
from moorage.policies.history import batching
from moorage.protocol import history as wire
from moorage.units import format_size, printable

if TYPE_CHECKING:
    from moorage.history.device import Cuda


_ADVICE = "close its History, use another folder, or pass readonly=True"
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT)
_TIDY_S = 10.0


def _cuda_for(form: Form) -> "Cuda | None":
    if not form.device.startswith("cuda"):
        return None
    from moorage.history.device import Cuda

    return Cuda(form.device)


class Methods(NamedTuple):
    """What benchmarks swap for their peers, and tests for a device's stand-in."""

    choose: Chooser = batching.choose
    batches: bool = True
    touch: Callable[[Host, Callable[[], bool]], None] = Host.touch_all
    driver_for: "Callable[[Form], Cuda | None]" = _cuda_for


class Engine:
    def __init__(self, options: Options, methods: Methods, sharers: int) -> None:
        """`sharers` is how many ranks are on this node."""
        self._options, self._methods = options, methods
        self.directory = directory = options.directory
        self.unwritable = "it was opened with readonly=True" if options.readonly else None
        self.attempt = 0
        self._is_clerks_turn = False
        self._devices_tried = {""} if options.device_bytes != 0 else None
        # Raises if whoever the job is waiting for will never answer.
        self.check_lenders: Callable[[], None] = lambda: None
        with contextlib.ExitStack() as self._stack:
            try:
                stored = self._open_folder()
                store = self.store = Store(options.cache_bytes, stored.entries)
            except OSError as error:
                raise CheckpointError(
                    f"cannot use {printable(directory)}: {error.strerror}"
                ) from error
            self._stack.callback(store.close)
            for path, size_bytes in options.levels:
                store.disks.append(Disk(path, size_bytes, sharers, store.order))
                self._stack.callback(store.disks[-1].close)
                if store.disks[-1].size_bytes < store.frame_bytes:
                    store.disks[-1].give_up(f"it is under {format_size(store.frame_bytes)}")
            self._assemble(stored)
            self._start_threads()
            self._stack = self._stack.pop_all()

    def _open_folder(self) -> journal.Stored:
        directory, readonly = self.directory, self._options.readonly
        if not readonly:
            make_durably(directory)
        folder = self.folder = Folder.at(directory)
        self._stack.callback(folder.close)
        if readonly and not journal.newest_index(folder):
            raise CheckpointError(f"{printable(directory)} holds no history")
        try:
            if not readonly:
                attempt = Attempt(folder, say, _ADVICE, after=journal.newest_index(folder))
                self._stack.callback(attempt.release)
                self.attempt = attempt.number
        except CheckpointError as error:
            raise CheckpointError(f"cannot write to {printable(directory)}: {error}") from error
        except OSError as error:
            if error.errno not in _READ_ONLY or not journal.newest_index(folder):
                raise
            self.unwritable = error.strerror
        return journal.read(folder, directory, salvage=not self.attempt)

    def _assemble(self, stored: journal.Stored) -> None:
        store, folder, options, methods = self.store, self.folder, self._options, self._methods
        self.ledger = Ledger(store, stored.frames)
        # Written in the background: the first put need not wait for the file system.
        base = journal.base_of(stored) if self.attempt else b""
        self._link = Link(
            wire.OpenHistory(wire.VERSION, self.attempt or 1, current_umask(), options.cache_bytes),
            [folder.fd, store.host.pages.fd, *(disk.fd for disk in store.disks)],
            functools.partial(journal.begin, folder, self.attempt, base, set(self.ledger.files)),
        )
        self._codec = Background("codec")
        self._stack.callback(self._codec.close, _TIDY_S)
        self.outflow = Outflow(store, self.ledger, self._link, options.directory)
        choose = methods.choose if options.compress else None
        self.packing = Packing(store, self.outflow, self._codec, choose)
        self.filling = Filling(store, self.ledger, self.packing, stored, batches=methods.batches)
        self.outflow.has_drafts = lambda: bool(self.filling.drafts)
        self.sources = Sources(store, folder)
        self._stack.callback(self.sources.close)
        split = functools.partial(splitting.split, store, self.ledger)
        self.prefetch = Prefetch(store, self.sources, self._codec, split)
        self._stack.callback(self.prefetch.close, _TIDY_S)
        self.reading = Reading(store, self.sources, self.prefetch)
        parts = self.filling, self.packing, self.outflow, self.prefetch
        store.movers = [*(part.advance for part in parts), self._wind_clock]
        store.undertakers = [self.packing.bury, self.outflow.bury]

    def _start_threads(self) -> None:
        store = self.store
        touch = functools.partial(self._methods.touch, store.host, lambda: store.is_closed)
        toucher = threading.Thread(target=store.guarded(touch), name="moorage-toucher", daemon=True)
        toucher.start()
        self._stack.callback(toucher.join, _TIDY_S)
        store.clerk.start(self._move_on, store.guarded)
        self._stack.callback(store.clerk.stop, _TIDY_S)
        self._stack.callback(setattr, store, "is_closed", True)
        if self.attempt:
            self._link.start(self.outflow, store.guarded)

    def _wind_clock(self) -> None:
        if self._needs_clock and not self._is_clerks_turn:
            self.store.clerk.ring_later()

    @property
    def _needs_clock(self) -> bool:
        """For what only time brings about: a batch's end, a retry, and a note of the drops."""
        is_stuck = self.outflow.fault or self._link.unsent or self.store.job_waits
        return bool(self.filling.drafts or self.ledger.has_notes or is_stuck)

    def _move_on(self, is_due: bool) -> bool:
        with self.store.lock:
            self._is_clerks_turn = True
            self.store.advance()
            self._is_clerks_turn = False
            if is_due:
                self.outflow.send_notes()
            return self._needs_clock

    def close(self, *, is_whole: bool) -> None:
        """`is_whole` if all is durable, and no lender will write here again."""
        store = self.store
        with self._stack:
            with store.lock:
                # The flusher finishes alone what it is given.
                self.packing.stop_packing()
                self.outflow.window_bytes, store.job_waits = None, True
                store.guarded(store.advance)()
                store.is_closed = True
            if store.device:
                self._stack.callback(store.device.close, _TIDY_S)
            if self._link.close(_TIDY_S) and is_whole and self.attempt:
                self._tidy()

    def _tidy(self) -> None:
        if journal.newest_index(self.folder) != self.attempt:
            return
        journal.remove_segments_but(self.folder, self.ledger.files)
        if not self.store.entries:
            with contextlib.suppress(OSError):
                journal.begin(
                    self.folder, self.attempt, journal.base_of(journal.Stored({}, [])), ()
                )

    def level_for(self, form: Form) -> Level:
        """The first device that is met gets the level."""
        store, tried = self.store, self._devices_tried
        if tried is not None and not store.device and form.device not in tried:
            tried.add(form.device)
            self._add_device(form)
        return store.device if store.device and store.device.name == form.device else store.host

    def _add_device(self, form: Form) -> None:
        from moorage.history.device import Device

        store, size_bytes = self.store, self._options.device_bytes
        try:
            if not (driver := self._methods.driver_for(form)):
                return
            callbacks = self.packing.add, self.outflow.note_fault
            device = Device(store, form.device, size_bytes, driver, *callbacks)
        except (RuntimeError, AssertionError) as error:
            say(f"the history has no cache on {form.device}: {printable(str(error))}")
            return
        with store.lock:
            store.device = device
            store.movers.insert(1, device.advance)
            store.undertakers.insert(0, device.bury)
