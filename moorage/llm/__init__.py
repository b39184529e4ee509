"""Tools for jobs that serve language models with vLLM."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moorage.llm.scheduler.classes import Scheduler

__all__ = ["Scheduler"]


def __getattr__(name: str) -> object:
    # Only the scheduler needs vLLM.
    if name != "Scheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moorage.llm.scheduler.support import require_vllm

    require_vllm()
    from moorage.llm.scheduler.classes import Scheduler

    return Scheduler
