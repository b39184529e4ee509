"""What the advice assumes of vLLM, against vLLM's own code."""

import json
import shlex

import pytest

from benchmarks.serving_advice_models import LLAMA_8B, LLAMA_405B, MODELS, QWEN_7B, yarn
from moorage.llm import traffic
from moorage.llm.advice import answer, capacity, engine
from moorage.llm.advice.architecture import read
from moorage.llm.replay.server import Server
from tests.llm.advice.asking import judged

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("vllm")]
LATER = {"version": (0, 32), "max_model_len": 65_536}


@pytest.mark.parametrize(
    ("config", "gpus", "flags"),
    [
        (MODELS["gemma-2-2b-it"], 1, engine.Flags(dtype="bfloat16", max_num_seqs=64)),
        (LLAMA_8B, 4, engine.Flags(-1, quantization="fp8", max_num_batched_tokens=4096)),
        (LLAMA_405B, 16, engine.Flags(32_000, 0.95, kv_cache_dtype="fp8")),
    ],
)
def test_vllm_parses_each_printed_flag_into_its_own_setting(vllm, tmp_path, config, gpus, flags):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    (tmp_path / "config.json").write_text(json.dumps(config))
    advice = answer.advise(str(tmp_path), "H100", gpus, 8, traffic.load("reasoning"), flags)
    words = shlex.split(advice.vllm)[3:]
    parser = vllm.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed, best = parser.parse_args(words), advice.layouts[0]

    assert (best.dp, best.tp, best.pp) == (
        parsed.data_parallel_size,
        parsed.tensor_parallel_size,
        parsed.pipeline_parallel_size,
    )
    for flag, value in zip(words[::2], words[1::2], strict=True):
        taken = getattr(parsed, flag[2:].replace("-", "_"))
        assert str(taken) == ("-1" if value == "auto" else value)


@pytest.mark.parametrize("name", ["gemma-3-27b-it", "gemma-3-4b-it", "gpt-oss-20b"])
@pytest.mark.parametrize("pp", [1, 3, 4])
def test_vllm_builds_and_logs_the_same_cache_in_the_same_memory(vllm, monkeypatch, name, pp):
    import torch
    from vllm.distributed.utils import get_pp_indices
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import kv_cache_utils

    from moorage.llm.replay.engine import configure

    model, ours = read(MODELS[name]), judged(MODELS[name], pp=pp, gpu="H200", **LATER)
    whole = configure(Server(cache_tokens=LATER["max_model_len"], async_scheduling=True))
    # As on a GPU.
    monkeypatch.setattr(type(whole), "use_v2_model_runner", True)
    whole.parallel_config.pipeline_parallel_size = pp
    whole.cache_config.kv_cache_layout = "LBNHC"
    shape = {
        "block_size": capacity.BLOCK_TOKENS,
        "num_kv_heads": model.attention.kv_heads,
        "head_size": model.attention.key_size,
        "dtype": torch.bfloat16,
    }
    layers = [
        specs.SlidingWindowSpec(**shape, sliding_window=layer.window)
        if layer.window
        else specs.FullAttentionSpec(**shape)
        for layer in model.layers
    ]
    stages = [
        {f"layers.{at}": layers[at] for at in range(*get_pp_indices(len(layers), stage, pp))}
        for stage in range(pp)
    ]
    spare_bytes = [int(budget.cache) for budget in ours.replica.budgets]
    theirs, *_ = kv_cache_utils.get_kv_cache_configs(whole, stages, spare_bytes)

    assert theirs.num_blocks == ours.replica.cache.blocks + 1
    assert kv_cache_utils.get_kv_cache_capacity(whole, theirs) == pytest.approx(ours.logged)


@pytest.mark.parametrize(
    "config",
    [
        QWEN_7B | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        QWEN_7B | {"rope_scaling": yarn(32)},
        MODELS["gemma-3-4b-it"]["text_config"],
        MODELS["gpt-oss-20b"] | {"quantization_config": None},
        MODELS["DeepSeek-V2-Lite-Chat"],
        MODELS["phi-2"],
    ],
)
def test_vllm_reads_the_same_length_and_cached_values_from_a_config(vllm, tmp_path, config):
    from moorage.llm.replay.engine import configure

    # The replay's empty model, since vLLM inspects its own in a subprocess.
    classes = configure(Server()).model_config.architectures
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": classes}))
    theirs = vllm.config.ModelConfig(model=str(tmp_path), skip_tokenizer_init=True)
    ours = read(config)

    assert ours.default_tokens == theirs.max_model_len
    assert (ours.attention.latent_size or ours.attention.key_size) == theirs.get_head_size()
