"""`Checkpointer`: the calls that a job makes, and the order in which its ranks meet for them."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Literal, Self

from moorage.checkpoint import arguments
from moorage.checkpoint.agreement import Agreement, Call
from moorage.checkpoint.answer import wait_to_be_stopped
from moorage.checkpoint.capture import fence
from moorage.checkpoint.capture.run import Capture, Setting
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.collector import collecting_rarely
from moorage.checkpoint.folder import CheckpointId
from moorage.checkpoint.launch import default_pool_bytes
from moorage.checkpoint.layout import split_aliases
from moorage.checkpoint.ledger import Ledger
from moorage.checkpoint.levels.ladder import Ladder
from moorage.checkpoint.levels.rescue import Rescue
from moorage.checkpoint.log import say
from moorage.checkpoint.notices import NoticeLine
from moorage.checkpoint.ranks import ranks_for
from moorage.checkpoint.restore import newest_checkpoint, restore_newest
from moorage.checkpoint.schedule import Schedule
from moorage.checkpoint.snapshot import Snapshot, check_root
from moorage.checkpoint.writer import Writer
from moorage.errors import CheckpointError
from moorage.protocol.flusher import VERSION, Open
from moorage.protocol.job import SOCKET_VARIABLE, Notice
from moorage.units import printable


class Checkpointer:
    """Saves and restores a job's state. With several ranks, all must make the same calls.

    directory: where checkpoints go; by default the job's --ckpt-dir.
    every: seconds between the saves that `tick` makes unasked; by default, what wastes least.
    keep: how many checkpoints to keep.
    comm: an mpi4py communicator, or "self" for a task that is on its own; by default torch's
        default group if there is one, else one process.
    pool: the most shared memory to hold, such as "256M".
    lazy: whether what an optimizer owns is copied after `save` has returned; "audit" copies at
        once, and raises if a lazy copy would have been torn.
    local: a folder on each node's own disk, for a nearer copy.
    partner: whether each node's copy is also sent to another node's `local`.
    mtbf: the seconds that the job can expect between failures, for the default `every`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: float | None = None,
        keep: int = 2,
        comm: Any = None,
        pool: str | int | None = None,
        lazy: bool | Literal["audit"] = True,
        local: str | os.PathLike[str] | None = None,
        partner: bool = False,
        mtbf: float = 86400,
    ) -> None:
        ranks = ranks_for(comm)
        self._agreement = agreement = Agreement(ranks)
        with contextlib.ExitStack() as on_failure:
            with agreement.meeting(Call.OPEN) as ballot:
                self._schedule = Schedule(
                    arguments.checked_every(every), arguments.checked_mtbf(mtbf)
                )
                request = Open(
                    VERSION,
                    rank=ranks.rank,
                    ranks=ranks.size,
                    keep=arguments.checked_keep(keep),
                    pool_bytes=arguments.checked_pool(pool),
                )
                mode = arguments.checked_lazy(lazy)
                local = arguments.checked_local(local, partner, is_threaded=ranks.is_threaded)
                ballot.votes = [local is not None, partner]
                path = arguments.checked_directory(directory)
                self._line = NoticeLine(os.environ.get(SOCKET_VARIABLE))
                on_failure.callback(self._line.close, finished=False)
                self._ledger = Ledger(agreement)
                on_durable = functools.partial(_report_durable, self._line, self._ledger)
                self._writer = Writer(path, request, on_durable)
                on_failure.callback(self._writer.close, for_good=True)
            self._setting = Setting(mode, ranks.twin(), request.pool_bytes or default_pool_bytes())
            any_local, any_partner = map(bool, ballot.votes)
            self._writer.ladder = Ladder(
                ranks.twin() if any_local else None, local, partner=any_partner
            )
            on_failure.pop_all()
        ranks.before_shutdown(self._writer.finish_talking)
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(
            self, _let_go, self._pid, self._writer, self._ledger, self._line
        )
        self._started = self._restored = False
        self._is_moving_state = False
        self._has_ticked = False
        self._has_daemon = bool(os.environ.get(SOCKET_VARIABLE))
        self._answered_id = -1
        self._restored_from: dict[str, int] = {}
        self._watch_optimizers()
        # Its start would take a core from a restore.
        if not self._has_daemon and not self._writer.has_checkpoints():
            self._writer.start_own_flusher()

    @property
    def notice(self) -> Notice | None:
        """The notice that stands on this rank's node, with its `reason` and `deadline`."""
        return self._line.notice

    @property
    def every(self) -> float:
        """The seconds between periodic saves, as they are now."""
        return self._schedule.every_s(self._ledger.save_s)

    @property
    def restored_from(self) -> dict[str, int]:
        """The bytes that this rank's last `restore` read from each level."""
        return dict(self._restored_from)

    def restore(self, state: Any) -> int:
        """Fill `state` in place from the newest whole checkpoint. Returns its step, or 0."""
        self._restored = True
        self._start(Call.RESTORE)
        with self._agreement.meeting(Call.RESTORE):
            check_root(state)
            self._writer.fence()
        self._ledger.wait(Call.RESTORE)
        writer = self._writer
        with self._moving_state():
            rescue = self._rescue_local_saves()
            step, writer.damaged, self._restored_from = restore_newest(
                writer.folder,
                writer.directory,
                self._agreement,
                state,
                budget_bytes=self._setting.pool_bytes,
                nearer=functools.partial(writer.ladder.nearer, writer.link),
                mend=rescue.mend if rescue else lambda _: False,
            )
        if writer.attempt and not self._has_daemon:
            writer.start_own_flusher()
        self._schedule.saved_at = self._schedule.ticked_at = time.monotonic()
        return step

    def save(self, step: int, state: Any) -> Save:
        """Begin to save `state` as it is now. Waits if two earlier saves are not yet durable."""
        step = arguments.checked_step(step)
        self._start(Call.SAVE)
        return self._save(step, state, optional=False)

    def fence(self) -> None:
        """Wait until the last save has been copied, so that anything may change. Not collective."""
        if os.getpid() == self._pid:
            self._refuse_nested_call()
            self._writer.fence()

    def tick(self, step: int, state: Any) -> None:
        """Call after every step. Saves when due; after a notice, saves and may wait."""
        step = arguments.checked_step(step)
        if (tick_s := self._schedule.new_step_time()) is not None:
            self._line.report(tick_s=tick_s)
        self._start(Call.TICK)
        if not self._has_ticked:
            self._has_ticked = True
            self._prepare_for(step, state)
        notice = self._line.notice
        if notice and not notice.wait and notice.id <= self._answered_id:
            notice = None
        votes = [
            self._schedule.is_due(self._ledger.save_s),
            self._agreement.badge if notice else 0,
            notice.id if notice else 0,
            bool(notice and notice.wait),
        ]
        standing = self._ledger.review(Call.TICK, step, votes)
        due, noticed_by, notice_id, must_wait = standing.votes
        if noticed_by:
            text = self._agreement.hear(noticed_by, notice.text if notice else "")
            if self._agreement.rank == 0 and notice_id != self._answered_id:
                say(printable(text, 1000))
            self._answered_id = notice_id
            save = self._save(step, state, optional=False)
            if must_wait:
                wait_to_be_stopped(self._ledger, self._line, save)
        elif due and not standing.under_way:
            self._save(step, state, optional=True)
        self._schedule.ticked_at = time.monotonic()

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

    def _save(self, step: int, state: Any, *, optional: bool) -> Save:
        writer, ledger = self._writer, self._ledger
        with self._moving_state():
            ledger.wait(Call.SAVE, most_under_way=1)
            began_at = time.time()
            with self._agreement.meeting(Call.SAVE, step):
                writer.fence()
                link = writer.connect()
                capture = Capture(Snapshot(state), self._setting)
            save = writer.new_save(step, began_at)
            save.notice = self._answered_id if self._answered_id >= 0 else None
            ledger.saves.append(save)
            self._schedule.saved_at = time.monotonic()
            writer.capture(link, save, capture, ledger.saves[0], optional=optional)
        if self._agreement.size == 1 and save.failure is not None:
            ledger.review(Call.SAVE)
        return save

    def _rescue_local_saves(self) -> Rescue | None:
        writer, ladder = self._writer, self._writer.ladder
        if not ladder.ranks or not writer.attempt:
            return None
        ladder.finish_sending()
        committed = newest_checkpoint(writer.folder, self._agreement)
        rescue = Rescue(ladder.ranks, ladder.local, writer.folder, writer.attempt)
        rescue.commit_newest(committed or CheckpointId(0, 0))
        return rescue

    def _prepare_for(self, step: int, state: Any) -> None:
        """Or a preemption would be the first to find a cold pool, or an unsavable state."""
        with self._agreement.meeting(Call.TICK, step):
            blocks, _ = split_aliases(Snapshot(state).blocks)
            if not self._has_daemon:
                self._writer.connect_early()
        self._schedule.size_bytes = sum(block.size_bytes for block in blocks.values())
        if (link := self._writer.link) and not link.slots.fill_bytes:
            # The least that this rank will write: what all ranks hold, they share.
            own_bytes = sum(block.size_bytes for block in blocks.values() if block.saved_region)
            link.warm(own_bytes + (self._schedule.size_bytes - own_bytes) // self._agreement.size)

    def _watch_optimizers(self) -> None:
        if self._setting.mode != "eager":
            fence.watch(self._writer)

    def _close(self, *, finished: bool) -> None:
        self._refuse_nested_call()
        if self._writer.must_leave:
            self._finalizer()
        if os.getpid() != self._pid or not self._finalizer.detach():
            return
        durable = False
        try:
            self._ledger.wait(Call.CLOSE)
            with self._agreement.meeting(Call.CLOSE):
                self._writer.fence()
                self._writer.ladder.finish_sending()
                # No rank goes on to open the folder again before all have let go of it.
                self._writer.close(for_good=True)
            durable = True
        finally:
            self._writer.close(for_good=True)
            self._line.close(finished=finished and durable)
            if not self._agreement.is_broken:
                self._setting.ranks.close()
                if ranks := self._writer.ladder.ranks:
                    ranks.close()
            self._agreement.close()

    def _start(self, call: Call) -> None:
        """Claim the folder, and get the node daemon's flusher now, ahead of any notice."""
        if not self._finalizer.alive:
            raise CheckpointError("this Checkpointer is closed")
        if os.getpid() != self._pid:
            raise CheckpointError("this Checkpointer belongs to the process that made it")
        self._refuse_nested_call()
        self._watch_optimizers()
        if self._started:
            return
        with self._agreement.meeting(call) as ballot:
            claims = self._agreement.rank == 0
            ballot.votes = [self._writer.claim(to_read=call is Call.RESTORE) if claims else 0]
        (self._writer.attempt,) = ballot.votes
        if not self._writer.attempt:
            return
        if self._writer.ladder.ranks:
            with self._agreement.meeting(call):
                identity = self._writer.identity() if claims else ""
            self._writer.ladder.open(self._agreement.hear(self._agreement.size, identity))
        with self._agreement.meeting(call):
            self._writer.check_shared()
            if claims and not self._restored and self._writer.folder.checkpoints():
                say(
                    f"{printable(self._writer.directory)} holds checkpoints that were not "
                    "restored, and new saves will replace them; call restore first to resume"
                )
            # It may hold a copy to restore from.
            if self._has_daemon:
                self._writer.connect_early()
        self._started = True

    @contextlib.contextmanager
    def _moving_state(self) -> Iterator[None]:
        self._is_moving_state = True
        try:
            with collecting_rarely():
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


def _report_durable(line: NoticeLine, ledger: Ledger, save: Save) -> None:
    save_s = ledger.note_durable(save)
    line.report(
        durable_at=save.began_at, save_s=save_s, capture_s=save.capture_s, answered=save.notice
    )


def _let_go(pid: int, writer: Writer, ledger: Ledger, line: NoticeLine) -> None:
    """For a job that raised, or never closed its Checkpointer."""
    if os.getpid() != pid:
        return
    if threading.current_thread().name.startswith("moorage-"):
        # The garbage collector ran in a thread that closing waits for.
        threading.Thread(target=_let_go, args=(pid, writer, ledger, line)).start()
        return
    try:
        writer.close(for_good=False)
        ledger.say_untold_failures()
    finally:
        line.close(finished=False)
