"""vLLM's schedulers, with hooks. All that the hooks can change is when a request starts."""

from collections.abc import Callable
from typing import Any

import vllm
from vllm.v1.core.sched.async_scheduler import AsyncScheduler as StockAsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.request import RequestStatus

from moorage.errors import MoorageError
from moorage.llm.scheduler.settings import Settings
from moorage.llm.scheduler.support import log
from moorage.llm.scheduler.watch import Watch

# It may be read for every request of every step, and an enum's members are slow to get.
_RUNNING = RequestStatus.RUNNING


class Scheduler(StockScheduler):  # type: ignore[misc]
    """For `--scheduler-cls moorage.llm.Scheduler`; asynchronous where vLLM's own would be."""

    def __new__(cls, vllm_config: Any, *_: Any, **__: Any) -> "Scheduler":
        is_async = cls is Scheduler and vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncScheduler if is_async else cls)

    def __init__(
        self, vllm_config: Any, *args: Any, _settings: Settings | None = None, **options: Any
    ) -> None:
        if getattr(vllm_config, "diffusion_config", None) is not None:
            raise MoorageError("a diffusion model needs vLLM's own scheduler: drop --scheduler-cls")
        settings = _settings or Settings.from_environment()
        super().__init__(vllm_config, *args, **options)
        self._watch: Watch | None = None
        try:
            self._watch = Watch(self, settings)
        except MoorageError:
            raise
        except Exception:
            self._step_aside()
        # vLLM has no hook for admission, but takes a refused allocation as "wait".
        self._stock_allocate = self.kv_cache_manager.allocate_slots
        # Only a connector or a streaming session starts a request without a look at the prefixes.
        self._starts_with_lookup = self.connector is None

    def add_request(self, request: Any) -> None:
        if request.resumable:
            self._starts_with_lookup = False
        self._tell(Watch.arrive, request)
        super().add_request(request)

    def schedule(self, *args: Any, **options: Any) -> Any:
        self._tell(Watch.before_scheduling)
        # The running requests come first, and need not pay for the gate.
        self.kv_cache_manager.allocate_slots = (
            self._stock_allocate if self._starts_with_lookup else self._gated_allocate
        )
        batch = super().schedule(*args, **options)
        self._tell(Watch.scheduled, batch)
        return batch

    def update_from_output(self, scheduler_output: Any, *args: Any, **options: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, *args, **options)
        self._tell(Watch.stepped, scheduler_output, outputs)
        return outputs

    def shutdown(self) -> None:
        self._tell(Watch.close)
        super().shutdown()

    def _get_local_prefix_cache_hit(self, *args: Any, **options: Any) -> Any:
        self.kv_cache_manager.allocate_slots = self._gated_allocate
        return super()._get_local_prefix_cache_hit(*args, **options)

    def _preempt_request(self, request: Any, *args: Any, **options: Any) -> Any:
        self._tell(Watch.preempt, request)
        return super()._preempt_request(request, *args, **options)

    def _free_request(self, request: Any, *args: Any, **options: Any) -> Any:
        self._tell(Watch.leave, request)
        return super()._free_request(request, *args, **options)

    def _gated_allocate(self, request: Any, *args: Any, **options: Any) -> Any:
        if request.status is _RUNNING:
            return self._stock_allocate(request, *args, **options)
        if self._tell(Watch.holds, request, options.get("new_computed_blocks")):
            return None
        blocks = self._stock_allocate(request, *args, **options)
        if blocks is None:
            self._tell(Watch.refuse)
        else:
            found = "num_new_computed_tokens", "num_external_computed_tokens"
            self._tell(Watch.admit, request, sum(options.get(name, 0) for name in found))
        return blocks

    def _tell(self, event: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._watch and event(self._watch, *args)
        except Exception:
            self._step_aside()
            return None

    def _step_aside(self) -> None:
        log.exception("moorage: the scheduler failed; that of vLLM %s goes on", vllm.__version__)
        watch, self._watch = self._watch, None
        if watch:
            watch.abandon()


class _AsyncScheduler(Scheduler, StockAsyncScheduler):  # type: ignore[misc]
    pass
