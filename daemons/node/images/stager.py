"""Stages an image for a task that starts, or for an urgent job while its victims save."""

import asyncio
import os
import pwd
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from moorage.daemons import audit
from moorage.daemons.node.images.cache import Cache
from moorage.daemons.node.images.source import Source, StagingError, User
from moorage.daemons.site import Site
from moorage.protocol.cluster import ImageOrder

# Each is a thread and a process, which a hung file system may hold for good.
_MAX_READERS_PER_USER = 4


@dataclass(frozen=True)
class Copy:
    path: Path
    # Of the user's file.
    size_bytes: int
    modified_ns: int


@dataclass
class Staging:
    outcome: "asyncio.Future[Copy | None]"
    read_bytes: int = 0


@dataclass
class Stager:
    site: Site
    node: str
    _cache: Cache | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _under_way: dict[tuple[int, bytes], Staging] = field(default_factory=dict)
    _prepared: frozenset[ImageOrder] = frozenset()

    def stage(self, user: User, path: bytes, why: str, job: str | None = None) -> Staging | None:
        """Joins the user's staging of that path, if one is under way."""
        key = (user.uid, path)
        if self.site.config.containers.staging == "off":
            return None
        readers = Counter(uid for uid, _ in self._under_way)[user.uid]
        if key not in self._under_way and readers < _MAX_READERS_PER_USER:
            outcome: Future[Copy | None] = Future()
            staging = self._under_way[key] = Staging(asyncio.wrap_future(outcome))
            staging.outcome.add_done_callback(lambda _: self._under_way.pop(key))

            def work() -> None:
                copy = None
                try:
                    copy = self._try(user, path, staging, why, job)
                finally:
                    outcome.set_result(copy)
                if copy:
                    self._open_cache().make_durable(copy.path)

            threading.Thread(target=work, daemon=True).start()
        return self._under_way.get(key)

    def prepare(self, orders: Iterable[ImageOrder]) -> None:
        """Act on those of the planner's orders that are new."""
        earlier, self._prepared = self._prepared, frozenset(orders)
        loop = asyncio.get_running_loop()
        for order in self._prepared - earlier:
            # A slow directory service must not hold up the victims' notices.
            threading.Thread(target=self._look_up, args=(order, loop), daemon=True).start()

    def _look_up(self, order: ImageOrder, loop: asyncio.AbstractEventLoop) -> None:
        try:
            entry = pwd.getpwuid(order.uid)
        except KeyError:
            return
        user = User(order.uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))
        path = entry.pw_dir + order.path[1:] if order.path.startswith("~/") else order.path
        why = "an urgent job is coming"
        loop.call_soon_threadsafe(self.stage, user, os.fsencode(path), why, order.job)

    def _try(
        self, user: User, path: bytes, staging: Staging, why: str, job: str | None
    ) -> Copy | None:
        started = time.monotonic()

        def record(outcome: audit.Outcome, **facts: audit.Fact) -> None:
            image = path.decode(errors="replace")
            fold = outcome != "done"
            audit.record(
                "stage-image",
                why,
                outcome=outcome,
                fold=fold,
                job=job,
                uid=user.uid,
                image=image,
                **facts,
            )

        try:
            with Source(user, path) as source:
                if self.site.config.containers.staging == "observe":
                    record("observed", bytes=source.size_bytes)
                    return None
                if not (staged := self._open_cache().find(user.uid, source.identity)):
                    staged, copied = self._bring(user.uid, source, staging)
                    seconds = time.monotonic() - started
                    record(
                        "done",
                        digest=staged.stem,
                        bytes=source.size_bytes,
                        copied=copied,
                        seconds=seconds,
                    )
                return Copy(staged, source.size_bytes, source.modified_ns)
        except (StagingError, OSError) as error:
            record("failed", error=str(error))
            return None

    def _open_cache(self) -> Cache:
        """Not at start, so that a bad folder costs nothing but staging."""
        with self._lock:
            folder = self.site.config.containers.cache_dir.replace("%n", self.node)
            self._cache = self._cache or Cache(Path(folder))
            return self._cache

    def _bring(self, uid: int, source: Source, staging: Staging) -> tuple[Path, bool]:
        """The staged image, and whether it had to be copied."""
        cache = self._open_cache()

        def count(block: memoryview) -> None:
            staging.read_bytes += len(block)

        # It is most likely here already, under another path or for another user.
        if cache.has_size(source.size_bytes) and (
            shared := cache.share(source.digest(count), uid, source.identity)
        ):
            return shared, False
        with cache.draft(uid, source.size_bytes, self.site.config.containers) as draft:

            def copy(block: memoryview) -> None:
                count(block)
                draft.write(block)

            digest = source.digest(copy)
            return cache.publish(draft, digest, uid, source.identity), True
