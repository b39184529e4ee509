"""Decides, when vLLM is about to start a request, whether it had better wait."""

from dataclasses import dataclass
from typing import Any

from moorage.llm.record import Run
from moorage.llm.scheduler.forecast import Forecast
from moorage.policies.llm.admission import Futures, Verdict

# Until a request leaves, the outlook changes slowly.
_HOLD_STEPS = 16
# Futures are sampled anew once that share of the batch has come or gone, and in a small
# batch at each change.
_STALE_SHARE = 1 / 5
# Until that share has gone, a request that is held starts only if it runs no risk.
_SLIGHT_SHARE = 1 / 64
# Priorities can let others pass a request that is held. After so many it is held no more.
_MOST_PASSES = 8


@dataclass(slots=True)
class _Hold:
    verdict: Verdict
    # The counts at its first verdict, and at its latest.
    admissions: int
    departures: int = 0
    steps: int = 0


class Gate:
    def __init__(self, scheduler: Any, run: Run) -> None:
        self.forecast = Forecast(run, run.prefix_caching or scheduler.connector is not None)
        self._scheduler, self._cache = scheduler, run.cache
        self._has_priorities = scheduler.scheduler_config.policy == "priority"
        self._holds: dict[str, _Hold] = {}
        self._owing: dict[str, Any] = {}
        self._admissions = self._departures = self.steps = 0
        self._futures: Futures | None = None
        self._stale_at_steps = self._stale_at_changes = 0
        self._room_needed: dict[int, float] = {}
        self._most_growth = sum(1 / group.block_tokens for group in run.groups)

    def is_held(self, request: Any) -> bool:
        return request.request_id in self._holds

    def objection(self, request: Any, hits: Any) -> Verdict | None:
        """`hits` are its blocks that the prefix cache has."""
        hold, running = self._holds.get(request.request_id), self._scheduler.running
        is_exempt = (
            not running
            # It holds blocks already, which others may be waiting for.
            or request.num_computed_tokens
            or (hold and self._admissions - hold.admissions >= _MOST_PASSES)
            or (self._has_priorities and any(request.priority < r.priority for r in running))
        )
        recent = hold if hold and self.steps < hold.steps + _HOLD_STEPS else None
        if recent and not is_exempt and recent.departures == self._departures:
            return recent.verdict
        groups = hits.blocks if hits else ()
        users = [block.ref_cnt for group in groups for block in group if not block.is_null]
        unused_blocks = users.count(0)
        shared_blocks = len(users) - unused_blocks
        self.forecast.note(request, shared_blocks)
        free_blocks = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        needed_blocks = self._cache.blocks_of(request.num_tokens) - shared_blocks
        if is_exempt or needed_blocks > free_blocks:
            return None
        free_blocks -= self._owed_blocks()
        futures = self._current_futures()
        if free_blocks - needed_blocks >= self._riskless_blocks(request, futures):
            return None
        if recent and self._departures - recent.departures <= _SLIGHT_SHARE * len(running):
            return recent.verdict
        left_blocks = unused_blocks if request.num_preemptions else 0
        verdict = self.forecast.judge(request, futures, free_blocks, left_blocks)
        if verdict.admits:
            return None
        admissions = hold.admissions if hold else self._admissions
        self._holds[request.request_id] = _Hold(verdict, admissions, self._departures, self.steps)
        return verdict

    def admit(self, request: Any) -> None:
        self._holds.pop(request.request_id, None)
        self._owing[request.request_id] = request
        self._admissions += 1

    def preempt(self, request: Any) -> None:
        self._owing.pop(request.request_id, None)
        self._departures += 1

    def leave(self, request: Any, has_ended: bool) -> None:
        self._holds.pop(request.request_id, None)
        self._owing.pop(request.request_id, None)
        self._departures += 1
        self.forecast.leave(request, has_ended)

    def _current_futures(self) -> Futures:
        running, changes = self._scheduler.running, self._admissions + self._departures
        is_stale = self.steps >= self._stale_at_steps or changes > self._stale_at_changes
        if self._futures is None or is_stale:
            self._futures = self.forecast.futures(running)
            self._room_needed.clear()
            slack = max(int(_STALE_SHARE * len(running)) - 2, 0)
            self._stale_at_steps = self.steps + max(slack, _HOLD_STEPS)
            self._stale_at_changes = changes + slack
        return self._futures

    def _riskless_blocks(self, request: Any, futures: Futures) -> float:
        """Most requests have room to spare, and this finds it without NumPy's slow calls."""
        doublings = self.forecast.longest_answer(request, futures).bit_length()
        if doublings not in self._room_needed:
            self._room_needed[doublings] = futures.room_needed(self._most_growth, 1 << doublings)
        return self._room_needed[doublings]

    def _owed_blocks(self) -> int:
        """A prompt that is computed in chunks takes its blocks in chunks."""
        total = 0
        for name, request in list(self._owing.items()):
            held = sum(map(len, self._scheduler.kv_cache_manager.get_blocks(name).blocks))
            # A running request's latest token has no block yet.
            if (owed := self._cache.blocks_of(request.num_tokens - 1) - held) > 0:
                total += owed
            else:
                del self._owing[name]
        return total
