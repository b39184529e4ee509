"""After a notice and its save: say how far the save is, and wait to be stopped."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from moorage.checkpoint.agreement import Call
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.ledger import MEET_S, Ledger
from moorage.checkpoint.notices import NoticeLine


def wait_to_be_stopped(ledger: Ledger, line: NoticeLine, save: Save) -> None:
    """For as long as any rank holds a notice that says so. Collective."""
    with _sigterm_seen() as terminated:
        try:
            while True:
                notice = line.notice
                votes = [
                    bool(notice and notice.wait),
                    bool(notice and notice.flush_behind),
                    save.capture_s is None,
                    bool(terminated),
                ]
                standing = ledger.review(Call.TICK, votes=votes)
                stands, behind, at_risk, stopped = standing.votes
                save.is_left_behind = bool(stands and behind and not at_risk)
                if stopped or not stands:
                    return
                if not standing.under_way:
                    line.report(waiting=True, captured=False)
                    line.wait_for_change(MEET_S)
                    continue
                line.report(captured=save.is_left_behind)
                event = save.settled if save.captured.is_set() else save.captured
                if event.is_set():
                    # Another rank is behind this one.
                    line.wait_for_change(MEET_S / 10)
                else:
                    event.wait(MEET_S)
        finally:
            line.report(waiting=False, captured=False)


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
