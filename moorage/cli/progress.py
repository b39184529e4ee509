"""Shows how far a long command has come, on standard error. A short one shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

_QUIET_S = 0.5
# Without a terminal, as in a batch job's log, there is a line this often.
_LINE_EVERY_S = 30


@contextmanager
def progress(doing: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share that is done."""
    terminal = sys.stderr.isatty()
    columns = (doing, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(doing, total=1)
    due = time.monotonic() + (_QUIET_S if terminal else _LINE_EVERY_S)

    def tell(share: float) -> None:
        nonlocal due
        bar.update(task, completed=share)
        if time.monotonic() < due:
            return
        if terminal:
            bar.start()
        else:
            print(f"moorage: {doing.lower()}: {share:.0%}", file=sys.stderr, flush=True)
            due = time.monotonic() + _LINE_EVERY_S

    try:
        yield tell
    finally:
        if bar.live.is_started:
            bar.stop()
