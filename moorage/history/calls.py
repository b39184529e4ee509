"""What each of a job's calls does to an engine, in the job's own thread."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from moorage.checkpoint import providers
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.errors import CheckpointError, MissingSnapshotError
from moorage.history import values
from moorage.history.engine import Engine
from moorage.history.frames import Entry
from moorage.units import printable

# A fault that comes sooner in a wait may be from before the job made room.
_STALE_S = 0.3


def put(engine: Engine, key: int, value: Any) -> None:
    _refuse_if_unwritable(engine)
    engine.prefetch.is_paused = True
    is_plain = type(value) is np.ndarray and not providers.has_users_providers()
    if is_plain and engine.filling.put_like_last(key, value):
        return
    engine.store.raise_if_crashed()
    try:
        form, part = values.take_apart(value)
    except CheckpointError as error:
        where = str(error).replace("cannot save state['snapshot']", "value", 1)
        raise CheckpointError(f"cannot put snapshot {key}: {where}") from error
    try:
        engine.filling.put(key, form, part, engine.level_for(form), partial(_wait_for, engine))
    except OSError as error:
        raise CheckpointError(f"no memory for the history's cache: {error.strerror}") from error


def get(engine: Engine, key: int, out: Any) -> Any:
    entry = _entry(engine, key)
    form = entry.form
    if (array := engine.reading.read_beside_last(entry, out)) is not None:
        return array
    try:
        room = values.new_room(form) if out is None else out
        block = providers.block_for(room) if out is None else values.checked_out(form, out)
        if not block or block.size_bytes != form.size_bytes:
            raise CheckpointError(
                f"cannot read snapshot {key}: the index is damaged, and gives it "
                f"{form.size_bytes} bytes for {printable(form.dtype)} of {form.shape}"
            )
        engine.level_for(form)
        engine.reading.read(entry, block)
        return values.finished(form, room)
    except UnsupportedError as error:
        raise CheckpointError(f"cannot read snapshot {key}: {error}") from error


def drop(engine: Engine, key: int) -> None:
    _refuse_if_unwritable(engine)
    entry, store = _entry(engine, key), engine.store
    with store.lock:
        del store.entries[key]
        engine.ledger.drop(key, engine.filling.last_serial)
        store.release(entry)
    store.clerk.ring() if store.has_dead else store.clerk.ring_later()


def hint(engine: Engine, keys: list[int]) -> None:
    store = engine.store
    with store.lock:
        store.reconsider(store.order.replace(keys))
        engine.prefetch.is_paused = False
    store.clerk.ring()


def flush(engine: Engine, timeout_s: float | None = None) -> None:
    ledger, give_up = engine.ledger, time.monotonic() + (timeout_s or 0)

    def is_settled() -> bool:
        if timeout_s is not None and time.monotonic() > give_up:
            raise CheckpointError(f"gave up on the flush after {timeout_s:g} s")
        is_owed = engine.filling.drafts or ledger.has_notes or ledger.unanswered
        return ledger.has_all_frames and not (is_owed or engine.store.has_dead)

    with engine.store.lock:
        engine.prefetch.is_paused = False
        _wait_for(engine, is_settled)
        for frame in ledger.lost:
            key = min((row.entry.key for row in frame.rows if row.entry.rows), default=None)
            raise CheckpointError(
                f"snapshot {key} is lost, so no later one is durable: {frame.fault}; "
                "drop it to go on"
            )


def _wait_for(engine: Engine, is_done: Callable[[], bool]) -> None:
    """With the lock. A write that has failed is tried once more before the job hears of it."""
    store, outflow, fresh_at = engine.store, engine.outflow, time.monotonic() + _STALE_S
    try:
        faults, outflow.retry_at, store.job_waits = outflow.faults, 0, True
        store.clerk.ring()
        while not is_done():
            if outflow.faults != faults and time.monotonic() > fresh_at:
                raise CheckpointError(outflow.last_fault)
            faults, outflow.retry_at = outflow.faults, min(outflow.retry_at, fresh_at)
            engine.check_lenders()
            store.wait()
    finally:
        store.job_waits = False


def _entry(engine: Engine, key: int) -> Entry:
    if not (entry := engine.store.entries.get(key)):
        raise MissingSnapshotError(
            f"{printable(engine.directory)} has no snapshot {key}: it was never put, "
            "was dropped, or was not durable when an earlier run ended"
        )
    return entry


def _refuse_if_unwritable(engine: Engine) -> None:
    if engine.unwritable:
        directory = printable(engine.directory)
        raise CheckpointError(f"cannot write to {directory}: {engine.unwritable}")
