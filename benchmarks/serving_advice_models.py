"""The sizes of the models that `serving_advice.py` judges by, under config.json's keys.

Keys that change neither memory nor speed are left out, as are some that equal their defaults.
"""

from typing import Any

Config = dict[str, Any]


def sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


def text(model_type: str, context: int, *numbers: int, **rest: Any) -> Config:
    return {"model_type": model_type, "max_position_embeddings": context, **sizes(*numbers), **rest}


def seeing(model_type: str, language: Config, layers: int, width: int, inner: int) -> Config:
    vision = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return {"model_type": model_type, "text_config": language, "vision_config": vision}


def gemma_3(*numbers: int, **rest: Any) -> Config:
    stretch = {"rope_type": "linear", "factor": 8.0}
    language = text("gemma3_text", 131_072, *numbers, 262_208, **rest)
    return seeing("gemma3", language | {"sliding_window": 1024, "rope_scaling": stretch}, *SIGLIP)


def in_8_bits(config: Config, kind: str) -> Config:
    """As RedHatAI's are: a scale for each row, and inputs of 8 bits."""
    eight = {"num_bits": 8, "type": kind}
    group = {"targets": ["Linear"], "weights": eight | {"strategy": "channel"}}
    quantisation = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group | {"input_activations": eight}},
        "ignore": ["lm_head", "re:vision_tower.*", "re:multi_modal_projector.*"],
    }
    return config | {"quantization_config": quantisation}


def yarn(factor: int) -> Config:
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}


SIGLIP = 27, 1152, 4304
TIED = {"tie_word_embeddings": True}
LLAMA_8B = text("llama", 131_072, 32, 4096, 14_336, 32, 8, 128_256)
LLAMA_70B = text("llama", 131_072, 80, 8192, 28_672, 64, 8, 128_256)
LLAMA_405B = text("llama", 131_072, 126, 16_384, 53_248, 128, 8, 128_256)
QWEN_7B = text("qwen2", 32_768, 28, 3584, 18_944, 28, 4, 152_064)
QWEN_14B = text("qwen2", 131_072, 48, 5120, 13_824, 40, 8, 152_064)
QWEN_32B = text("qwen2", 131_072, 64, 5120, 27_648, 40, 8, 152_064)
GRANITE_2B = text("granite", 131_072, 40, 2048, 8192, 32, 8, 49_155, **TIED)
GRANITE_8B = text("granite", 131_072, 40, 4096, 12_800, 32, 8, 49_155, **TIED)
MISTRAL_24B = seeing(
    "mistral3",
    text("mistral", 131_072, 40, 5120, 32_768, 32, 8, 131_072, head_dim=128, sliding_window=None),
    *(24, 1024, 4096),
)
SMALL_EXPERTS = {
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
}
DEEPSEEK_R1 = text("deepseek_v3", 163_840, 61, 7168, 18_432, 128, 128, 129_280) | {
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "rope_scaling": yarn(40),
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
GPT_OSS_20B = text("gpt_oss", 131_072, 24, 2880, 2880, 64, 8, 201_088) | {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rope_scaling": yarn(32),
    "quantization_config": {"quant_method": "mxfp4"},
}
SCOUT = text("llama4_text", 10_485_760, 48, 5120, 8192, 40, 8, 202_048) | {
    "intermediate_size_mlp": 16_384,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
}

# By their names in the measurements, less the publisher.
MODELS = {
    "DeepSeek-V2-Lite-Chat": text("deepseek_v2", 163_840, 27, 2048, 10_944, 16, 16, 102_400)
    | SMALL_EXPERTS
    | {"rope_scaling": yarn(40)},
    "Kimi-VL-A3B-Instruct": seeing(
        "kimi_vl",
        text("deepseek_v3", 131_072, 27, 2048, 11_264, 16, 16, 163_840, **SMALL_EXPERTS),
        *SIGLIP,
    ),
    "Llama-3.1-8B-Instruct": LLAMA_8B,
    "Meta-Llama-3.1-8B-Instruct-quantized.w8a8": in_8_bits(LLAMA_8B, "int"),
    "Meta-Llama-3.1-8B-Instruct-quantized.w4a16": LLAMA_8B
    | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}},
    "Llama-3.3-70B-Instruct-fp8-dynamic": in_8_bits(LLAMA_70B, "float"),
    "Llama-3.3-70B-Instruct-quantized.w8a8": in_8_bits(LLAMA_70B, "int"),
    "Llama-4-Scout-17B-16E-Instruct": seeing("llama4", SCOUT, 34, 1408, 5632),
    "Mistral-Small-3.1-24B-Instruct-2503": MISTRAL_24B,
    "Mistral-Small-3.1-24B-Instruct-2503-quantized.w8a8": in_8_bits(MISTRAL_24B, "int"),
    "Qwen1.5-MoE-A2.7B": text("qwen2_moe", 8192, 24, 2048, 5632, 16, 16, 151_936)
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632},
    "Qwen2.5-7B-Instruct": QWEN_7B,
    "Qwen2.5-7B-Instruct-fp8-dynamic": in_8_bits(QWEN_7B, "float"),
    "Qwen2.5-7B-Instruct-quantized.w8a8": in_8_bits(QWEN_7B, "int"),
    "Qwen3-30B-A3B": text("qwen3_moe", 40_960, 48, 2048, 6144, 32, 4, 151_936, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gemma-7b": text("gemma", 8192, 28, 3072, 24_576, 16, 16, 256_000),
    "gemma-2-2b-it": text("gemma2", 8192, 26, 2304, 9216, 8, 4, 256_000),
    "gemma-2-9b-it": text("gemma2", 8192, 42, 3584, 14_336, 16, 8, 256_000),
    "gemma-2-27b-it": text("gemma2", 8192, 46, 4608, 36_864, 32, 16, 256_000, head_dim=128),
    "gemma-3-4b-it": gemma_3(34, 2560, 10_240, 8, 4),
    "gemma-3-12b-it": gemma_3(48, 3840, 15_360, 16, 8),
    "gemma-3-27b-it": gemma_3(62, 5376, 21_504, 32, 16, head_dim=128),
    "gpt-oss-20b": GPT_OSS_20B,
    "granite-3.1-2b-instruct": GRANITE_2B,
    "granite-3.1-8b-instruct": GRANITE_8B,
    "granite-3.3-8b-instruct": GRANITE_8B | {"vocab_size": 49_159},
    "granite-vision-3.3-2b": seeing("llava_next", GRANITE_2B | {"vocab_size": 49_156}, *SIGLIP),
    "phi-2": text("phi", 2048, 32, 2560, 10_240, 32, 32, 51_200, partial_rotary_factor=0.4),
}
