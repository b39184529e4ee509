"""A vLLM engine's cache and limits, in our own terms."""

import time
from typing import Any

import vllm
from vllm.v1 import kv_cache_interface as specs

from moorage.llm.record import Run
from moorage.llm.scheduler.settings import Settings
from moorage.policies.llm.cache import Group

_POLICIES = {"enforce": "predictive", "observe": "observe", "off": "stock"}


def describe(scheduler: Any, settings: Settings) -> Run:
    config, groups = scheduler.vllm_config, scheduler.kv_cache_config.kv_cache_groups
    # Layers in host memory have a pool of their own.
    groups = [group for group in groups if not getattr(group, "host_resident", False)]
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    # Context parallelism widens a block beyond its spec.
    block_tokens = {id(manager.kv_cache_spec): manager.block_size for manager in managers}
    return Run(
        started=time.time(),
        model=str(config.model_config.served_model_name),
        vllm=vllm.__version__,
        engine=config.parallel_config.data_parallel_index,
        policy=_POLICIES[settings.mode],
        modelled=settings.modelled_clock is not None,
        blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        groups=tuple(
            _group(spec, block_tokens.get(id(spec), spec.block_size))
            for spec in (group.kv_cache_spec for group in groups)
        ),
        block_bytes=max(map(_block_bytes, groups), default=0),
        max_model_len=scheduler.max_model_len,
        max_num_seqs=getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
        max_num_batched_tokens=scheduler.max_num_scheduled_tokens,
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        watermark=config.scheduler_config.watermark,
    )


def _group(spec: Any, block_tokens: int) -> Group:
    if isinstance(spec, specs.UniformTypeKVCacheSpecs):
        spec = next(iter(spec.kv_cache_specs.values()))
    if isinstance(spec, specs.FullAttentionSpec):
        # It may name a window, and keeps every token all the same.
        return Group(block_tokens)
    window = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", None)
    # The rest do not grow with the answer: recurrent states, ring buffers, cross-attention.
    return Group(block_tokens, window or 1)


def _block_bytes(group: Any) -> int:
    is_summed = isinstance(group.kv_cache_spec, specs.UniformTypeKVCacheSpecs)
    return int(group.kv_cache_spec.page_size_bytes) * (1 if is_summed else len(group.layer_names))
