"""Which releases of vLLM the scheduler works with. Their scheduler is no public interface."""

import importlib
import inspect
import logging
import re
from typing import Any

from moorage.errors import MoorageError

OLDEST, NEWEST_TRIED = (0, 28), (0, 36)
_RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST_TRIED)
_METHODS = (
    *("schedule", "update_from_output", "add_request"),
    *("_preempt_request", "_free_request", "_get_local_prefix_cache_hit"),
)

# Under vLLM's own logger, whose handler alone is set up in the engine's process.
log = logging.getLogger("vllm.moorage")


def require_vllm() -> None:
    try:
        import vllm
    except ImportError as error:
        raise MoorageError(
            f"vLLM cannot be imported ({error}); pip install vllm, or see docs/llm.md for a "
            "small install that only replays"
        ) from error
    version = getattr(vllm, "__version__", "unknown")
    numbers = re.match(r"(\d+)\.(\d+)\.\d", version)
    # A build from a checkout without tags calls itself 0.1.dev.
    release = numbers and (int(numbers[1]), int(numbers[2]))
    if fault := "it is too old" if release and release < OLDEST else _missing_hook():
        raise MoorageError(
            f"vLLM {version} is not supported: {fault}. Moorage's scheduler works with {_RANGE}"
        )
    if not release or release > NEWEST_TRIED:
        log.warning(
            "moorage: vLLM %s is not supported yet: the scheduler has been tried with %s. Its "
            "hooks are there, so it goes on, and steps aside at any error",
            *(version, _RANGE),
        )


def _missing_hook() -> str | None:
    try:
        from vllm.v1.core.kv_cache_manager import KVCacheManager
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler

        importlib.import_module("moorage.llm.scheduler.classes")
    except ImportError as error:
        return str(error)
    for name in _METHODS:
        if not hasattr(AsyncScheduler, name):
            return f"its scheduler has no {name}"
    allocate: Any = getattr(KVCacheManager, "allocate_slots", lambda: None)
    if "new_computed_blocks" not in inspect.signature(allocate).parameters:
        return "its cache has no allocate_slots that takes new_computed_blocks"
    return None
