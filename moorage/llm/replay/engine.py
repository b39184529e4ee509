"""Builds vLLM's scheduler and its requests as its engine would, around a model that never runs."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import ModelRegistry, SamplingParams, config
from vllm.platforms import current_platform
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from moorage.llm.replay.server import BLOCK_TOKENS, Server

STOP_TOKEN, ANY_TOKEN = 0, 1
# With these a token takes 128 KiB, as Llama 3 8B's does. Only a record shows it.
_LAYERS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128
_ARCHITECTURE = "MoorageReplayForCausalLM"


class _Model(torch.nn.Module):
    """Has what vLLM looks for in a model that generates. It inspects its own in a subprocess."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: object) -> None: ...
    def forward(self, input_ids: object, positions: object) -> None: ...
    def compute_logits(self, hidden_states: object) -> None: ...


ModelRegistry.register_model(_ARCHITECTURE, _Model)


def configure(server: Server, watermark: float = 0, **scheduling: Any) -> Any:
    facts = {"model_type": "llama", "architectures": [_ARCHITECTURE]}
    with (
        tempfile.TemporaryDirectory(prefix="moorage-replay-") as folder,
        # The CPU's hook readies a worker: it wants kernels, and changes the environment.
        mock.patch.object(type(current_platform), "check_and_update_config"),
    ):
        limit = {"max_position_embeddings": server.max_model_len}
        Path(folder, "config.json").write_text(json.dumps(facts | limit))
        model = config.ModelConfig(
            model=folder,
            served_model_name="replay",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enforce_eager=True,
        )
        whole = config.VllmConfig(
            model_config=model,
            cache_config=config.CacheConfig(
                block_size=BLOCK_TOKENS, enable_prefix_caching=server.prefix_caching
            ),
            scheduler_config=config.SchedulerConfig(
                max_num_seqs=server.max_num_seqs,
                max_num_batched_tokens=server.max_num_batched_tokens,
                max_model_len=server.max_model_len,
                is_encoder_decoder=False,
                watermark=watermark,
                async_scheduling=server.async_scheduling,
                **scheduling,
            ),
        )
    # vLLM keeps a block for itself.
    whole.cache_config.num_gpu_blocks = server.cache.blocks + 1
    return whole


def build(whole: Any, kind: Any = None, windows: Sequence[int] = (), **options: Any) -> Any:
    """`kind` is the scheduler's class. Each of `windows` adds a group of sliding layers."""
    groups = [_group(number, window) for number, window in enumerate([None, *windows])]
    return (kind or whole.scheduler_config.get_scheduler_cls())(
        vllm_config=whole,
        kv_cache_config=specs.KVCacheConfig(whole.cache_config.num_gpu_blocks, [], groups),
        structured_output_manager=StructuredOutputManager(whole),
        block_size=BLOCK_TOKENS,
        **options,
    )


def _group(number: int, window: int | None) -> Any:
    layers = [f"{number}.{layer}" for layer in range(_LAYERS)]
    shape = {"num_kv_heads": _KV_HEADS, "head_size": _HEAD_SIZE, "dtype": torch.bfloat16}
    sliding = {"sliding_window": window} if window else {}
    if hasattr(specs, "KVCacheGroupSpec"):
        spec = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        return specs.KVCacheGroupSpec(layers, spec(block_size=BLOCK_TOKENS, **shape, **sliding))
    # From 0.36 a spec is only a layout, and a group names its manager.
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    layouts = dict.fromkeys(layers, specs.AttentionSpec(block_size=BLOCK_TOKENS, **shape))
    policy = specs.ManagerConfig(manager, manager.Params(**sliding))
    return specs.KVCacheGroup(layouts, policy, BLOCK_TOKENS)


class Client:
    """Makes requests that, as an OpenAI client's, name no limit to their answers."""

    def __init__(self, server: Server) -> None:
        self._max_model_len = server.max_model_len
        self._hasher = None
        if server.prefix_caching:
            digest = get_hash_fn_by_name("sha256")
            kv_cache_utils.init_none_hash(digest)
            self._hasher = kv_cache_utils.get_request_block_hasher(BLOCK_TOKENS, digest)

    def request(self, number: int, prompt: list[int], priority: int = 0, **sampling: Any) -> Any:
        sampling.setdefault("max_tokens", self._max_model_len - len(prompt))
        return Request(
            str(number),
            prompt,
            SamplingParams(stop_token_ids=[STOP_TOKEN], **sampling),
            None,
            arrival_time=number,
            priority=priority,
            block_hasher=self._hasher,
        )
