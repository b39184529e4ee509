"""A vLLM engine's cache and limits, in our own terms."""

import time
from typing import Any

import vllm
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from moorage.llm.record import Run
from moorage.llm.scheduler.settings import Settings
from moorage.policies.llm.cache import Group

_POLICIES = {"enforce": "predictive", "observe": "observe", "off": "stock"}


def describe(scheduler: Any, settings: Settings) -> Run:
    config, managers = scheduler.vllm_config, scheduler.kv_cache_manager.coordinator
    pairs = zip(
        scheduler.kv_cache_config.kv_cache_groups, managers.single_type_managers, strict=True
    )
    # Layers in host memory have a pool of their own.
    pooled = [pair for pair in pairs if not getattr(pair[0], "host_resident", False)]
    return Run(
        started=time.time(),
        model=str(config.model_config.served_model_name),
        vllm=vllm.__version__,
        engine=config.parallel_config.data_parallel_index,
        policy=_POLICIES[settings.mode],
        modelled=settings.modelled_clock is not None,
        blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        groups=tuple(Group(manager.block_size, _window(manager)) for _, manager in pooled),
        block_bytes=max((_block_bytes(group) for group, _ in pooled), default=0),
        max_model_len=scheduler.max_model_len,
        max_num_seqs=getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
        max_num_batched_tokens=scheduler.max_num_scheduled_tokens,
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        watermark=config.scheduler_config.watermark,
    )


def _window(manager: Any) -> int | None:
    if isinstance(manager, FullAttentionManager):
        return None
    # From 0.36 a manager keeps its settings apart.
    params = manager.manager_config.params if hasattr(manager, "manager_config") else manager
    window = getattr(params, "sliding_window", 0) or getattr(params, "attention_chunk_size", 0)
    # The rest do not grow with the answer: recurrent states, ring buffers, cross-attention.
    return window or 1


def _block_bytes(group: Any) -> int:
    # A spec for each layer, from 0.36 and wherever they differ; or else one for all.
    holder = getattr(group, "kv_cache_spec", group)
    if hasattr(holder, "kv_cache_specs"):
        return sum(spec.page_size_bytes for spec in holder.kv_cache_specs.values())
    return int(holder.page_size_bytes) * len(group.layer_names)
