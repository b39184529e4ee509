"""Follows one engine's scheduler, and passes what it sees to the gate and the record."""

from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from moorage.llm.record import Gap, Held, Hold
from moorage.llm.scheduler.gate import Gate
from moorage.llm.scheduler.ledger import Ledger
from moorage.llm.scheduler.settings import Settings
from moorage.llm.scheduler.shape import describe
from moorage.llm.scheduler.support import log
from moorage.llm.scheduler.writer import Writer

_NEW_TOKENS = attrgetter("new_token_ids")


class Watch:
    def __init__(self, scheduler: Any, settings: Settings) -> None:
        self._scheduler, self._run = scheduler, describe(scheduler, settings)
        self._pool = scheduler.kv_cache_manager.block_pool
        self._ledger = Ledger(settings.clock)
        # An encoder has no cache to overflow.
        is_gated = settings.mode != "off" and self._run.groups and self._run.blocks
        self.gate = Gate(scheduler, self._run) if is_gated else None
        self._enforces = settings.mode == "enforce"
        self._writer = Writer(settings.record, self._run) if settings.record else None
        self._began_s = 0.0
        self._hold: Hold = ""
        log.info(
            "moorage: predictive admission: %s; record: %s",
            *(settings.mode if is_gated else "off", self._writer.path if self._writer else "none"),
        )

    def arrive(self, request: Any) -> None:
        self._ledger.arrive(request)

    def before_scheduling(self) -> None:
        self._began_s, self._hold = self._ledger.now_s(), ""

    def holds(self, request: Any, hits: Any) -> bool:
        if self.gate is None:
            return False
        was_held = self.gate.is_held(request)
        verdict = self.gate.objection(request, hits)
        if verdict is None:
            return False
        if self._writer and not was_held:
            risk, gain_s, recompute_s = (round(number, 6) for number in verdict)
            self._writer.write(Held(self._began_s, request.num_tokens, risk, gain_s, recompute_s))
        if self._enforces:
            self._hold = "prediction"
        return self._enforces

    def refuse(self) -> None:
        self._hold = "cache"

    def admit(self, request: Any, found_tokens: int) -> None:
        """`found_tokens` of it need no computing."""
        self._ledger.admit(request)
        if self.gate:
            self.gate.admit(request)
            lost_tokens = 0 if request.num_computed_tokens else self._ledger.reached_tokens(request)
            self.gate.forecast.losses.admit(lost_tokens, found_tokens)

    def preempt(self, request: Any) -> None:
        self._hold = "cache"
        self._ledger.preempt(request)
        if self.gate:
            self.gate.preempt(request)

    def scheduled(self, batch: Any) -> None:
        running, waiting = self._scheduler.get_request_counts()
        # A streaming session that awaits its client is not waiting for the server.
        waiting -= self._scheduler.num_waiting_for_streaming_input
        hold = self._hold or self._other_limit(batch, running) if waiting else ""
        step = self._ledger.begin(batch, self._began_s, hold)
        step.running, step.waiting = running, waiting
        step.blocks = self._run.blocks - self._pool.get_num_free_blocks()
        if self.gate:
            self.gate.steps += 1
        if self._writer:
            before = sum(batch.scheduled_cached_reqs.num_computed_tokens)
            before += sum(new.num_computed_tokens for new in batch.scheduled_new_reqs)
            step.context_tokens = before + batch.total_num_scheduled_tokens

    def stepped(self, batch: Any, outputs: dict[int, Any]) -> None:
        if (step := self._ledger.end(batch)) is None:
            return
        if self.gate and (step.prefills or step.decodes):
            self.gate.forecast.step(step)
        if self._writer:
            for client in outputs.values():
                step.generated_tokens += sum(map(len, map(_NEW_TOKENS, client.outputs)))
            self._writer.write(step)
            self._save_if_idle(self._writer)

    def leave(self, request: Any) -> None:
        finished = self._ledger.leave(request)
        if self.gate:
            # A stop string is found outside the engine, and reaches it as an abort.
            self.gate.leave(request, request.status != RequestStatus.FINISHED_LENGTH_CAPPED)
        if self._writer:
            self._writer.write(finished)
            self._save_if_idle(self._writer)

    def abandon(self) -> None:
        """The record is marked as short."""
        if self._writer:
            self._writer.write(Gap(1))
        self.close()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _save_if_idle(self, writer: Writer) -> None:
        """A server is often stopped right after its last answer, and vLLM then kills the engine."""
        if not any(self._scheduler.get_request_counts()):
            writer.hurry()

    def _other_limit(self, batch: Any, running: int) -> Hold:
        if running >= self._run.max_num_seqs:
            return "seqs"
        is_spent = batch.total_num_scheduled_tokens >= self._run.max_num_batched_tokens
        return "tokens" if is_spent else "other"
