"""Finds out where the daemons, the flushers and each task of each job really ran."""

import contextlib
from collections import Counter

import psutil

from moorage.demo.jobs.place import ON_HOST, place_of
from moorage.demo.queue import Queue
from moorage.demo.report import Check
from moorage.sandbox.cluster import Sandbox


class Whereabouts:
    def __init__(self) -> None:
        # What each process is, and its place.
        self._seen: dict[object, tuple[str, str]] = {}
        # An image shows only by a difference, since the demo itself may run in a container.
        self._ours = place_of("self")

    def look_at_daemons(self, sandbox: Sandbox) -> None:
        nodes = (f"node.{node}" for node in sandbox.layout.nodes)
        for name in ("planner", *nodes):
            with contextlib.suppress(psutil.Error, OSError):
                daemon = psutil.Process(sandbox.daemon_pid(name))
                self._see(daemon, "planner" if name == "planner" else "node daemon")
                for child in daemon.children():
                    if "moorage.checkpoint.flusher" in child.cmdline():
                        self._see(child, "flusher")

    def read_jobs(self, queue: Queue) -> None:
        """Tasks may be too brief to be looked at, so each has written its place down."""
        for entry in queue.entries.values():
            for number, place in enumerate(queue.places(entry.task) or [ON_HOST]):
                self._seen[queue.folder, entry.task.name, number] = "task", place

    def counts(self) -> dict[str, int]:
        return Counter(role for role, place in self._seen.values() if self._is_image(place))

    def check(self) -> Check:
        seen, inside = Counter(role for role, _ in self._seen.values()), self.counts()
        roles = ("planner", "node daemon", "flusher", "task")
        passed = all(0 < seen[role] == inside[role] for role in roles)
        tally = ", ".join(f"{inside[role]} of {seen[role]} {role}s" for role in roles)
        return Check("in_images", passed, f"in images ran {tally}")

    def _see(self, process: psutil.Process, role: str) -> None:
        if process not in self._seen:
            place = place_of(process.pid)
            # One that has just ended has no root.
            if process.status() != psutil.STATUS_ZOMBIE:
                self._seen[process] = role, place

    def _is_image(self, place: str) -> bool:
        return place not in (ON_HOST, self._ours)
