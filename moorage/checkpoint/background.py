"""A thread that does tasks in turn.

It is started ahead of need: starting a thread hands it the GIL, and the caller then waits.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Background:
    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"moorage-{name}", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        """The task must not raise."""
        self._tasks.put(task)

    def drain(self, timeout_s: float | None = None) -> bool:
        """Wait for the tasks so far. False if the time ran out."""
        if not self._thread.is_alive():
            return True
        done = threading.Event()
        self.submit(done.set)
        return done.wait(timeout_s)

    def close(self, timeout_s: float) -> None:
        self._tasks.put(None)
        self._thread.join(timeout_s)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # Or it would keep the job's tensors alive until the next.
