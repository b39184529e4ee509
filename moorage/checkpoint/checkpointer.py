"""`Checkpointer`: when to save, and what to do about a notice."""

import contextlib
import functools
import numbers
import operator
import os
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from moorage.checkpoint.agreement import Agreement, Ballot, Call
from moorage.checkpoint.capture import Save
from moorage.checkpoint.folder import folder_path
from moorage.checkpoint.layout import Layout, split_aliases
from moorage.checkpoint.log import say
from moorage.checkpoint.notices import NoticeLine
from moorage.checkpoint.pool import SMALLEST_POOL_BYTES
from moorage.checkpoint.ranks import ranks_for
from moorage.checkpoint.replicas import digest, share_out
from moorage.checkpoint.restore import restore_newest
from moorage.checkpoint.snapshot import Snapshot, check_root
from moorage.checkpoint.writer import Writer
from moorage.errors import BadInputError, CheckpointError
from moorage.protocol.job import DIRECTORY_VARIABLE, SOCKET_VARIABLE, Notice
from moorage.units import parse_size_bytes, printable

# How often waiting ranks compare notes. A rank's own news cuts its pause short.
_MEET_S = 0.05
# The daemon hears of a new step time once it is off by this factor and by this much.
_TICK_FACTOR, _TICK_SLACK_S = 1.5, 0.05


class Checkpointer:
    """Saves and restores a job's state. With several ranks, all must make the same calls.

    directory: where checkpoints go; by default the job's --ckpt-dir.
    every: seconds between the saves that `tick` makes unasked; None for none.
    keep: how many checkpoints to keep.
    comm: an mpi4py communicator, or "self" for a task that is on its own; by default torch's
        default group if there is one, else one process.
    pool: the most shared memory to hold, such as "256M".
    lazy: accepted; the copy is always eager.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: float | None = None,
        keep: int = 2,
        comm: Any = None,
        pool: str | int | None = None,
        lazy: bool = True,
    ) -> None:
        self._agreement = agreement = Agreement(ranks_for(comm))
        with contextlib.ExitStack() as on_failure:
            with agreement.meeting(Call.OPEN):
                self._every_s = _checked_every(every)
                settings = _checked_keep(keep), _checked_pool(pool)
                path = _checked_directory(directory)
                self._line = NoticeLine(os.environ.get(SOCKET_VARIABLE))
                on_failure.callback(self._line.close, finished=False)
                on_durable = functools.partial(_report_durable, self._line)
                self._writer = Writer(path, agreement.rank, agreement.size, *settings, on_durable)
                on_failure.callback(self._writer.close)
            on_failure.pop_all()
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(self, _let_go, self._pid, self._writer, self._line)
        self._started = self._restored = False
        self._is_moving_state = False
        self._has_ticked = False
        self._saved_at = time.monotonic()
        self._ticked_at: float | None = None
        self._tick_s: float | None = None
        self._reported_tick_s: float | None = None
        self._answered_id = -1

    @property
    def notice(self) -> Notice | None:
        """The notice that stands on this rank's node, with its `reason` and `deadline`."""
        return self._line.notice

    def restore(self, state: Any) -> int:
        """Fill `state` in place from the newest whole checkpoint. Returns its step, or 0."""
        self._restored = True
        self._start(Call.RESTORE)
        with self._agreement.meeting(Call.RESTORE):
            check_root(state)
        self._settle(Call.RESTORE)
        writer = self._writer
        with self._moving_state():
            step, writer.damaged, _ = restore_newest(
                writer.folder,
                writer.directory,
                self._agreement,
                state,
                budget_bytes=1 << 30,
                nearer=lambda _: [],
                mend=lambda _: False,
            )
        self._saved_at = self._ticked_at = time.monotonic()
        return step

    def save(self, step: int, state: Any) -> Save:
        """Capture `state`, which may change again on return. Waits for the previous save first."""
        step = _checked_step(step)
        self._start(Call.SAVE)
        with self._moving_state():
            save = self._writer.new_save(step)
            save.notice = self._answered_id if self._answered_id >= 0 else None
            self._settle(Call.SAVE)
            with self._agreement.meeting(Call.SAVE, step):
                snapshot = Snapshot(state)
                link = self._writer.connect()
            blocks, aliases = split_aliases(snapshot.blocks)
            layout = Layout(
                blocks, self._agreement.rank, share_out(blocks, self._agreement._ranks, digest)
            )
            with self._meeting_over_save(Call.SAVE, step):
                self._writer.capture(link, save, layout, layout.contents(snapshot.tree, aliases))
        self._saved_at = time.monotonic()
        return save

    def tick(self, step: int, state: Any) -> None:
        """Call after every step. Saves when due; after a notice, saves and may wait."""
        step = _checked_step(step)
        self._time_step()
        self._start(Call.TICK)
        if not self._has_ticked:
            self._has_ticked = True
            # Otherwise a state that cannot be saved would first be noticed at a preemption.
            with self._agreement.meeting(Call.TICK, step):
                Snapshot(state)
        notice = self._line.notice
        if notice and not notice.wait and notice.id <= self._answered_id:
            notice = None
        with self._meeting_over_save(Call.TICK, step) as ballot:
            ballot.votes = [
                self._writer.is_busy(),
                self._every_s is not None and time.monotonic() - self._saved_at >= self._every_s,
                self._agreement.badge if notice else 0,
                notice.id if notice else 0,
                bool(notice and notice.wait),
            ]
        busy, due, noticed_by, notice_id, must_wait = ballot.votes
        if noticed_by:
            text = self._agreement.hear(noticed_by, notice.text if notice else "")
            if self._agreement.rank == 0 and notice_id != self._answered_id:
                say(printable(text, 1000))
            self._answered_id = notice_id
            save = self.save(step, state)
            if must_wait:
                with self._agreement.meeting(Call.TICK) as ballot:
                    ballot.votes = [save.capture_s is None, bool(notice and notice.flush_behind)]
                behind = ballot.votes == [0, 1]
                if behind:
                    self._line.report(captured=True)
                try:
                    self._settle(Call.TICK)
                except BaseException:
                    self._line.report(captured=False)
                    raise
                self._sit_out_notice()
        elif due and not busy:
            self.save(step, state)
        self._ticked_at = time.monotonic()

    def close(self) -> None:
        """Wait until the last save is durable, and let go of the folder."""
        self._close(finished=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self._close(finished=True)
        elif self._finalizer.alive and os.getpid() == self._pid:
            try:
                self._agreement.leave()
            finally:
                self._finalizer()

    def _close(self, *, finished: bool) -> None:
        self._refuse_nested_call()
        if os.getpid() != self._pid or not self._finalizer.detach():
            return
        durable = False
        try:
            self._settle(Call.CLOSE)
            self._writer.close()
            # No rank goes on to open the folder again before all have let go of it.
            with self._agreement.meeting(Call.CLOSE):
                durable = True
        finally:
            self._writer.close()
            self._line.close(finished=finished and durable)
            self._agreement.close()

    def _start(self, call: Call) -> None:
        """Claim the folder, and get a flusher now so that a notice need not wait for one."""
        if not self._finalizer.alive:
            raise CheckpointError("this Checkpointer is closed")
        if os.getpid() != self._pid:
            raise CheckpointError("this Checkpointer belongs to the process that made it")
        self._refuse_nested_call()
        if self._started:
            return
        with self._agreement.meeting(call) as ballot:
            claims = self._agreement.rank == 0
            ballot.votes = [self._writer.claim(to_read=call is Call.RESTORE) if claims else 0]
        (self._writer.attempt,) = ballot.votes
        if not self._writer.attempt:
            return
        with self._agreement.meeting(call):
            self._writer.check_shared()
            if claims and not self._restored and self._writer.folder.checkpoints():
                say(
                    f"{printable(self._writer.directory)} holds checkpoints that were not "
                    "restored, and new saves will replace them; call restore first to resume"
                )
            try:
                self._writer.connect()
            except CheckpointError as error:
                say(f"{error}; trying again at the first save")
        self._started = True

    @contextlib.contextmanager
    def _meeting_over_save(self, call: Call, step: int = 0) -> Iterator[Ballot]:
        """A meeting at which a rank may bring word that the last save has failed."""
        try:
            with self._agreement.meeting(call, step) as ballot:
                yield ballot
        except CheckpointError:
            # A rank that has left says nothing about the save: its flusher goes on without it.
            if not self._agreement.is_broken:
                self._writer.give_up_last()
            raise

    @contextlib.contextmanager
    def _moving_state(self) -> Iterator[None]:
        self._is_moving_state = True
        try:
            yield
        finally:
            self._is_moving_state = False

    def _refuse_nested_call(self) -> None:
        """It would wait for ever for the capture that it interrupted, or save half a restore."""
        if self._is_moving_state:
            raise CheckpointError(
                "this Checkpointer is in the middle of a save or a restore; in a signal handler "
                "or another thread, set a flag, and save from the loop"
            )

    def _settle(self, call: Call) -> None:
        """Wait until the last save is durable on every rank; raise on all if it has failed."""
        while True:
            with self._meeting_over_save(call) as ballot:
                if self._writer.last:
                    self._writer.last.settled.wait(_MEET_S)
                ballot.votes = [self._writer.is_busy()]
            if not ballot.votes[0]:
                return

    def _sit_out_notice(self) -> None:
        """Wait to be stopped, for as long as any rank holds a notice that says so."""
        waiting = False
        try:
            with _sigterm_seen() as terminated:
                while True:
                    with self._agreement.meeting(Call.TICK) as ballot:
                        notice = self._line.notice
                        ballot.votes = [bool(notice and notice.wait), bool(terminated)]
                    stands, stopped = ballot.votes
                    if stopped or not stands:
                        return
                    if not waiting:
                        waiting = True
                        self._line.report(waiting=True, captured=False)
                    self._line.wait_for_change(_MEET_S)
        finally:
            self._line.report(waiting=False, captured=False)

    def _time_step(self) -> None:
        """From the end of one tick to the start of the next, so that saves and waits stay out."""
        if self._ticked_at is None:
            return
        took_s = time.monotonic() - self._ticked_at
        # Up at once and down slowly: a notice may arrive in the longest step.
        self._tick_s = now_s = max(took_s, 0.95 * (self._tick_s or 0))
        told_s = self._reported_tick_s
        if told_s is None or max(now_s, told_s) > _TICK_FACTOR * min(now_s, told_s) + _TICK_SLACK_S:
            self._reported_tick_s = now_s
            self._line.report(tick_s=now_s)


def _report_durable(line: NoticeLine, save: Save) -> None:
    save_s = max(0.0, time.time() - save.began_at)
    line.report(
        durable_at=save.began_at, save_s=save_s, capture_s=save.capture_s, answered=save.notice
    )


def _let_go(pid: int, writer: Writer, line: NoticeLine) -> None:
    if os.getpid() == pid:
        try:
            writer.close()
        finally:
            line.close(finished=False)


@contextlib.contextmanager
def _sigterm_seen() -> Iterator[list[int]]:
    """Note SIGTERM where the job's own handler would only set a flag and leave us waiting."""
    seen: list[int] = []
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield seen
        return

    def note(number: int, frame: Any) -> None:
        seen.append(number)
        handler(number, frame)

    signal.signal(signal.SIGTERM, note)
    try:
        yield seen
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, handler)


def _checked_directory(directory: str | os.PathLike[str] | None) -> str:
    path = os.environ.get(DIRECTORY_VARIABLE) if directory is None else os.fspath(directory)
    if not path:
        raise CheckpointError(
            "no checkpoint directory; pass one to Checkpointer, or submit with --ckpt-dir=DIR"
        )
    return folder_path(path)


def _checked_every(every: Any) -> float | None:
    if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
        raise BadInputError(f"every={every!r}: not a number of seconds; write 600 or None")
    return None if every is None else float(every)


def _checked_keep(keep: Any) -> int:
    if not isinstance(keep, numbers.Integral) or int(keep) < 1:
        raise BadInputError(f"keep={keep!r}: at least one checkpoint must be kept")
    return int(keep)


def _checked_pool(pool: Any) -> int | None:
    size = parse_size_bytes(pool) if isinstance(pool, str) else pool
    if size is None:
        return None
    if not isinstance(size, numbers.Integral) or int(size) < SMALLEST_POOL_BYTES:
        least = f"{SMALLEST_POOL_BYTES >> 10}K"
        raise BadInputError(f'pool={pool!r}: not a size of at least {least}; write "256M"')
    return int(size)


def _checked_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise BadInputError(f"step={printable(repr(step))}: not a whole number from 0 up")
