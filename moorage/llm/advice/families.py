"""The architectures that can be modelled, and what their config.json may leave unsaid."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    # Its names under `architectures`, less ForCausalLM.
    classes: str
    # Those of its class in transformers, where they are not Llama's.
    defaults: Mapping[str, Any] = {}
    # Three matrices in the feed-forward part, or else two.
    gated: bool = True
    learned_positions: bool = False
    # With no `layer_types`, every so-manyth layer sees all tokens, and the others a window.
    full_every: int = 0
    # The feed-forward part's name in a checkpoint, where it is of experts.
    block: str | None = None
    ends_on_every_stage: bool = False
    allows_float16: bool = True


_TIED = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 4096}
_HEAD_128 = {"head_dim": 128}
_KV_8 = {"num_key_value_heads": 8}
_GEMMA = {**_TIED, "head_dim": 256, "max_position_embeddings": 8192}
_GEMMA_2 = {**_GEMMA, **_WINDOW, "num_key_value_heads": 4}
_MISTRAL = {**_KV_8, **_WINDOW, "max_position_embeddings": 131_072}
_QWEN = {
    **_WINDOW,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "max_position_embeddings": 32_768,
}
_GLM = {**_HEAD_128, "num_key_value_heads": 2, "max_position_embeddings": 131_072}
_LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_DEEPSEEK_3 = {**_LATENT, "n_shared_experts": 1, "first_k_dense_replace": 3}
_LLAMA_4 = {**_KV_8, **_HEAD_128, "attention_chunk_size": 8192, "max_position_embeddings": 131_072}
_GPT_OSS = {**_KV_8, "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131_072}


def _older(classes: str, defaults: Mapping[str, Any] = {}, **rest: Any) -> Family:
    return Family(classes, defaults, ends_on_every_stage=True, **rest)


# By `model_type`. vLLM can run each of them in a pipeline.
FAMILIES = {
    "apertus": Family("Apertus", gated=False),
    "arcee": Family("Arcee", gated=False),
    "bloom": _older("Bloom", _TIED, gated=False),
    "chatglm": _older("ChatGLMModel ChatGLMForConditionalGeneration"),
    "cohere": _older("Cohere", _TIED),
    "cohere2": _older("Cohere2", _TIED | _WINDOW, full_every=4),
    "deepseek": Family("Deepseek", block="mlp"),
    "deepseek_v2": Family("DeepseekV2", _LATENT | {"n_shared_experts": 2}, block="mlp"),
    "deepseek_v3": Family("DeepseekV3", _DEEPSEEK_3, block="mlp"),
    "ernie4_5": Family("Ernie4_5 Ernie4_5_", _TIED | _HEAD_128),
    "exaone": Family("Exaone"),
    "exaone4": Family("Exaone4", _WINDOW, full_every=4),
    "falcon": _older("Falcon", _TIED | {"multi_query": True}, gated=False),
    "gemma": _older("Gemma", _GEMMA),
    "gemma2": _older("Gemma2", _GEMMA_2, full_every=2, allows_float16=False),
    "gemma3_text": _older(
        "Gemma3",
        _GEMMA_2 | {"max_position_embeddings": 131_072},
        full_every=6,
        allows_float16=False,
    ),
    "glm": Family("Glm", _GLM),
    "glm4": Family("Glm4", _GLM, allows_float16=False),
    "glm4_moe": Family(
        "Glm4Moe", _KV_8 | {"n_shared_experts": 1, "first_k_dense_replace": 1}, block="mlp"
    ),
    "glm4_moe_lite": Family("Glm4MoeLite", _DEEPSEEK_3 | {"first_k_dense_replace": 1}, block="mlp"),
    "gpt2": _older("GPT2LMHeadModel", _TIED, gated=False, learned_positions=True),
    "gpt_bigcode": _older(
        "GPTBigCode", _TIED | {"multi_query": True}, gated=False, learned_positions=True
    ),
    "gpt_neox": _older("GPTNeoX", gated=False),
    "gpt_oss": _older("GptOss", _GPT_OSS, full_every=2, block="mlp"),
    "gptj": _older("GPTJ", gated=False),
    "granite": Family("Granite"),
    "granitemoe": _older("GraniteMoe", block="block_sparse_moe"),
    "hunyuan_v1_dense": Family("HunYuanDenseV1"),
    "internlm2": _older("InternLM2"),
    "internlm3": Family("InternLM3"),
    "kimi_k2": Family("", _DEEPSEEK_3, block="mlp"),
    "llama": Family("Llama LLaMA"),
    "llama4_text": Family("Llama4", _LLAMA_4, full_every=4, block="feed_forward"),
    "minimax_m2": Family("MiniMaxM2", _KV_8 | _HEAD_128, block="block_sparse_moe"),
    "ministral": Family("Ministral", _MISTRAL),
    "ministral3": Family("Ministral3", _KV_8 | _HEAD_128),
    "mistral": Family("Mistral", _MISTRAL),
    "mixtral": _older("Mixtral", _MISTRAL | {"sliding_window": None}, block="block_sparse_moe"),
    "nemotron": Family("Nemotron", gated=False),
    "olmo": _older("Olmo OLMo"),
    "olmo2": _older("Olmo2"),
    "olmo3": _older("Olmo3", _WINDOW, full_every=4),
    "olmoe": _older("Olmoe", block="mlp"),
    "opt": _older("OPT", _TIED, gated=False, learned_positions=True),
    "phi": _older("Phi", gated=False),
    "phi3": Family("Phi3", {"max_position_embeddings": 4096}),
    "phimoe": _older("PhiMoE Phimoe", _KV_8, block="block_sparse_moe"),
    "qwen2": Family("Qwen2", _QWEN),
    "qwen2_moe": _older("Qwen2Moe", _QWEN, block="mlp"),
    "qwen3": Family("Qwen3", _QWEN | _HEAD_128),
    "qwen3_moe": _older("Qwen3Moe", _QWEN | {"num_key_value_heads": 4}, block="mlp"),
    "seed_oss": Family("SeedOss", _KV_8 | _HEAD_128),
    "smollm3": Family("SmolLM3", _TIED | {"num_key_value_heads": 4, "use_sliding_window": False}),
    "stablelm": _older("StableLm"),
    "starcoder2": _older("Starcoder2", _TIED | {"num_key_value_heads": 2}, gated=False),
}


class Multimodal(NamedTuple):
    """A language model behind an encoder of images."""

    # Its name under `architectures`, less ForConditionalGeneration.
    name: str
    # The language model's family, unless `text_config` names another.
    text: str


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3", "gemma3_text"),
    "kimi_k25": Multimodal("KimiK25", "kimi_k2"),
    "kimi_vl": Multimodal("KimiVL", "deepseek_v3"),
    "llama4": Multimodal("Llama4", "llama4_text"),
    "llava": Multimodal("Llava", "llama"),
    "llava_next": Multimodal("LlavaNext", "llama"),
    "mistral3": Multimodal("Mistral3", "mistral"),
    "qwen2_vl": Multimodal("Qwen2VL", "qwen2"),
    "qwen2_5_vl": Multimodal("Qwen2_5_VL", "qwen2"),
    "qwen3_vl": Multimodal("Qwen3VL", "qwen3"),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoe", "qwen3_moe"),
}


def _sizes(layers: int, hidden: int, inner: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


# A `text_config` is saved without the sizes that equal its class's. A whole config has them all.
NESTED_SIZES = {
    "gemma3_text": _sizes(26, 2304, 9216, 8, 262_208),
    "granite": _sizes(32, 4096, 11_008, 32, 32_000),
    "llama": _sizes(32, 4096, 11_008, 32, 32_000),
    "mistral": _sizes(32, 4096, 14_336, 32, 32_000),
    "qwen2": _sizes(32, 4096, 22_016, 32, 151_936),
}

BY_CLASS = {
    **{
        spelling: kind
        for kind, family in FAMILIES.items()
        for name in family.classes.split()
        for spelling in (
            (name,) if name.endswith(("Model", "Generation")) else (f"{name}ForCausalLM",)
        )
    },
    **{f"{each.name}ForConditionalGeneration": kind for kind, each in MULTIMODAL.items()},
}
