"""Wait until the job's thread has left the call that it is in.

Torch counts an in-place write only when its kernel has ended, so one that is still running when a
copy ends does not show in the version counters yet.
"""

import sys
import threading
import time
from pathlib import Path

_POLL_S = 0.002
# No kernel takes this long over one tensor. A thread that waits for a device may spin for longer.
_LONGEST_S = 5.0
# A thread may nap at an OpenMP barrier.
_NAPS = 3


def wait_for_lull(thread: threading.Thread, at_fence: threading.Event) -> None:
    first, give_up, naps = _place(thread), time.monotonic() + _LONGEST_S, 0
    while naps < _NAPS and time.monotonic() < give_up and not at_fence.wait(_POLL_S):
        if _place(thread) != first:
            return
        naps = 0 if _is_working(thread) else naps + 1


def _place(thread: threading.Thread) -> tuple[int, int] | None:
    frame = sys._current_frames().get(thread.ident or 0)
    return (id(frame), frame.f_lasti) if frame else None


def _is_working(thread: threading.Thread) -> bool:
    try:
        stat = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return stat.rpartition(b")")[2].split()[0] in (b"R", b"D")
