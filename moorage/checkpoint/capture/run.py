"""One capture: what must be copied at the call is, and the rest follows in the background."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from moorage.checkpoint import replicas
from moorage.checkpoint.capture import fence, mover
from moorage.checkpoint.capture.link import FlusherLink
from moorage.checkpoint.capture.lull import wait_for_lull
from moorage.checkpoint.capture.patience import DroppedError, Patience, Wait
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.capture.slots import StarvedError
from moorage.checkpoint.layout import Layout, Part, split_aliases
from moorage.checkpoint.log import say
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.frozen import FrozenBlock
from moorage.checkpoint.ranks import Ranks
from moorage.checkpoint.snapshot import Snapshot
from moorage.errors import CheckpointError, MoorageError
from moorage.protocol.flusher import Begin, Chunk, End, Filled
from moorage.units import printable

if TYPE_CHECKING:
    from moorage.checkpoint.capture.deferral import Deferred

Mode = Literal["lazy", "eager", "audit"]

# Up to this much that cannot wait is copied aside, which is quicker than laying out the files.
_MOST_FROZEN_BYTES = 16 << 20
# Batches double up to this: the flush starts at once, and few calls need the GIL.
_MOST_IN_A_BATCH = 32
_ADVICE = "call ckpt.fence() before such a write, or pass lazy=False"


@dataclass
class Setting:
    """What stays the same from one capture to the next."""

    mode: Mode
    ranks: Ranks
    pool_bytes: int
    patience: Patience = field(default_factory=Patience)
    restless: set[str] = field(default_factory=set)


class Capture:
    def __init__(self, snapshot: Snapshot, setting: Setting) -> None:
        """Make it in the job's thread. It touches neither the flusher nor the other ranks."""
        self._snapshot, self._setting = snapshot, setting
        self._deferred: dict[Block, Deferred] = {}
        self._modules: list[Any] = []
        self._device: mover.Device | None = None
        self._audited: dict[Block, bytes] = {}
        self._is_copied, self._is_judged = threading.Event(), threading.Event()
        self._changed: list[Block] = []
        self._judging = threading.Lock()
        self._job = threading.current_thread()
        self._is_frozen = self._has_begun = False
        self._late: list[tuple[int, int, int]] | None = None
        if "torch" in sys.modules:
            self._sort_tensors()

    def _sort_tensors(self) -> None:
        from moorage.checkpoint.capture import cuda, deferral

        snapshot, setting = self._snapshot, self._setting
        if setting.mode != "eager":
            self._deferred, self._modules = deferral.deferrable(snapshot, setting.restless)
        if setting.mode == "lazy" and self._deferred:
            urgent = {
                n: block for n, block in snapshot.blocks.items() if block not in self._deferred
            }
            most_bytes = min(_MOST_FROZEN_BYTES, setting.pool_bytes // 16)
            if sum(block.size_bytes for block in urgent.values()) <= most_bytes:
                snapshot.blocks |= _frozen(urgent, cuda.frozen)
                self._is_frozen = True
        self._device = cuda.copies_for(snapshot.blocks.values())
        if setting.mode == "audit":
            self._audited = {block: self._digest(block) for block in self._deferred}

    def start(
        self, save: Save, link: FlusherLink, begin: Begin, *, optional: bool
    ) -> Callable[[], None] | None:
        """Do what cannot wait, and return the rest for another thread. Collective.

        An `optional` save is given up if a stalled disk would hold the job up for long.
        """
        self._save, self._link, self._begin, self._optional = save, link, begin, optional
        self._wait = Wait(self._setting.patience, save.step, optional=optional)
        if self._deferred:
            fence.raise_for(self, self._modules, self._audit if self._audited else None)
            save.fence = self.pass_fence
        is_lazy = self._deferred and self._setting.mode == "lazy"
        if not (is_lazy and self._is_frozen and self._setting.ranks.is_threaded):
            with self._wait.holding_job():
                self._attempt(self._start_copy, *(() if is_lazy else (self._finish,)))
        if save.captured.is_set():
            return None
        return lambda: self._attempt(self._start_copy, self._finish)

    def pass_fence(self) -> None:
        if not self._is_copied.is_set():
            with self._wait.holding_job():
                self._is_copied.wait()
        self._judge()
        self._audit()
        self._audited = {}
        self._let_go()

    def _judge(self) -> None:
        """Once, after the copy and before the next update: what has torch seen written to?"""
        with self._judging:
            if not self._is_judged.is_set():
                deferred = self._deferred.items()
                self._changed = [b for b, was in deferred if was.owned._version != was.version]
                self._is_judged.set()

    def _audit(self) -> None:
        if self._audited and self._device:
            self._device.follow_job()
        if changed := [b for b, was in self._audited.items() if self._digest(b) != was]:
            self._audited = {}
            raise CheckpointError(
                f"audit: {self._named(changed)} changed after the save of step {self._save.step} "
                f"and before any fence, so a lazy save would have been torn; {_ADVICE}"
            )

    def give_up(self, reason: str) -> None:
        self._wait.give_up(reason)

    def _attempt(self, *stages: Callable[[], None]) -> None:
        try:
            for stage in stages:
                stage()
        except BaseException as error:
            save, link = self._save, self._link
            reason = printable(str(error) if isinstance(error, MoorageError) else repr(error), 500)
            save.is_dropped = isinstance(error, DroppedError)
            save.is_reported = not isinstance(error, Exception)
            save.fail(reason)
            self._is_copied.set()
            # Even one that never began is announced, so that the other ranks' flushers stop.
            with contextlib.suppress(CheckpointError):
                if not self._has_begun:
                    link.begin(save, self._begin)
                link.send(End(reason))
            save.end_capture(whole=False, outlives_job=False)
            self._let_go()
            if not isinstance(error, Exception):
                # It may have come between a slot's being taken and its being handed on.
                link.hang_up()
                raise

    def _start_copy(self) -> None:
        """Lay the files out, and copy each chunk that holds something which cannot wait."""
        if self._late is not None:
            return
        blocks, self._aliases = split_aliases(self._snapshot.blocks)
        ranks, chunk_bytes = self._setting.ranks, self._link.slots.chunk_bytes
        shared = replicas.share_out(blocks, ranks, self._digest)
        self._layout = Layout(blocks, ranks.rank, shared, self._deferred)
        parts = self._layout.parts
        self._begin.files.extend((part.name, part.size_bytes) for part in parts)
        self._has_begun = True
        self._link.begin(self._save, self._begin)
        chunks = [c for n, part in enumerate(parts) for c in _chunks_of(n, part, chunk_bytes)]
        waits = [
            self._is_frozen
            or (bool(self._deferred) and self._can_wait(parts[number].spans(start, size_bytes)))
            for number, start, size_bytes in chunks
        ]
        self._late = [chunk for chunk, late in zip(chunks, waits, strict=True) if late]
        self._copy(parts, [chunk for chunk, late in zip(chunks, waits, strict=True) if not late])

    def _can_wait(self, spans: Iterable[mover.Span]) -> bool:
        return all(block in self._deferred for block, _, _ in spans)

    def _finish(self) -> None:
        parts = self._layout.parts
        self._copy(parts, self._late or [])
        self._is_copied.set()
        if threading.current_thread() is not self._job:
            wait_for_lull(self._job, self._is_judged)
        self._refuse_if_torn()
        # Only now, while the flusher is busy with the bulk.
        text = self._layout.contents(self._snapshot.tree, self._aliases)
        contents = Part("contents")
        contents.append(FrozenBlock.of_bytes(text), 0, len(text))
        self._copy(
            [*parts, contents], _chunks_of(len(parts), contents, self._link.slots.chunk_bytes)
        )
        self._link.send(End())
        self._save.end_capture(whole=True, outlives_job=self._link.outlives_job)
        self._let_go()

    def _refuse_if_torn(self) -> None:
        self._judge()
        if not self._changed:
            return
        self._setting.restless.update(self._deferred[block].name for block in self._changed)
        fault = f"{self._named(self._changed)} changed during the copy; {_ADVICE}"
        if self._optional:
            say(f"gave up the periodic save of step {self._save.step}: {fault}")
        raise (DroppedError if self._optional else CheckpointError)(fault)

    def _copy(self, parts: list[Part], chunks: list[tuple[int, int, int]]) -> None:
        try:
            self._copy_in_batches(parts, chunks)
        finally:
            self._link.slots.end_copy()

    def _copy_in_batches(self, parts: list[Part], chunks: list[tuple[int, int, int]]) -> None:
        slots, done, batch = self._link.slots, 0, 1
        is_job = threading.current_thread() is self._job
        while done < len(chunks):
            offsets = slots.take(batch, len(chunks) - done, self._wait.check)
            filled = [Chunk(*chunks[done + n], offset) for n, offset in enumerate(offsets)]
            loads = ((c.pool_offset, parts[c.part].spans(c.start, c.size_bytes)) for c in filled)
            try:
                mover.fill(slots, loads, self._device, is_job)
            except StarvedError:
                # The flusher finds out how much memory there is, and the save streams through it.
                slots.put_back(offsets)
                self._link.give_back(slots.surrender_bare())
                continue
            except Exception:
                slots.put_back(offsets)
                raise
            self._link.send(Filled(filled))
            self._wait.note_progress()
            done, batch = done + len(offsets), min(2 * batch, _MOST_IN_A_BATCH)

    def _digest(self, block: Block) -> bytes:
        if self._device and self._device.holds(block):
            return self._device.digest(block)
        return replicas.digest(block)

    def _named(self, blocks: list[Block]) -> str:
        more = f" and {len(blocks) - 1} more" if blocks[1:] else ""
        return printable(self._deferred[blocks[0]].name) + more

    def _let_go(self) -> None:
        """A Save may be kept for long, and must not keep the job's tensors alive."""
        if self._save.captured.is_set() and not self._audited:
            self._save.fence = None
            self._deferred, self._modules, self._changed = {}, [], []
            vars(self).pop("_snapshot", None)
            vars(self).pop("_layout", None)


def _frozen(blocks: dict[str, Block], freeze: Callable[[Block], Block]) -> dict[str, Block]:
    copies: dict[object, Block] = {}
    for name, block in blocks.items():
        key = block.memory_identity(), block.saved_region
        if key not in copies:
            copies[key] = freeze(block)
        blocks[name] = copies[key]
    return blocks


def _chunks_of(number: int, part: Part, chunk_bytes: int) -> list[tuple[int, int, int]]:
    starts = range(0, part.size_bytes, chunk_bytes)
    return [(number, start, min(chunk_bytes, part.size_bytes - start)) for start in starts]
