import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.serving_advice_models import DEEPSEEK_R1, LLAMA_8B, LLAMA_405B, MODELS, QWEN_7B
from moorage.errors import BadInputError
from moorage.llm.advice import ranking
from moorage.llm.advice.architecture import read
from moorage.llm.advice.families import FAMILIES, MULTIMODAL
from tests.llm.advice.asking import quantised, question

GPT_2 = {
    "architectures": ["GPT2LMHeadModel"],
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}


@pytest.mark.parametrize(
    ("config", "millions"),
    [
        (GPT_2, 124.4),
        (LLAMA_8B, 8030),
        (LLAMA_405B, 405_850),
        (DEEPSEEK_R1, 671_030),
        (MODELS["Qwen3-30B-A3B"], 30_530),
        (MODELS["Llama-4-Scout-17B-16E-Instruct"], 108_640),
        (MODELS["gemma-3-27b-it"], 27_430),
    ],
)
def test_parameters_are_those_of_the_checkpoint(config, millions):
    assert read(config).parameters / 1e6 == pytest.approx(millions, rel=0.002)


def test_a_nested_config_may_hold_the_quantisation_and_go_by_another_name():
    text = DEEPSEEK_R1 | {"model_type": "kimi_k2"}
    model = read({"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text})
    assert model.layers == read(DEEPSEEK_R1).layers and model.tower.split > 4e8


def test_a_nested_config_has_its_classes_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    model = read(
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": text | {"model_type": "gemma3_text", "sliding_window": 1024},
        }
    )
    assert model.attention[:3] == (8, 4, 256)
    assert (model.vocabulary, model.tied, model.default_tokens) == (262_208, True, 131_072)
    assert [layer.window for layer in model.layers[:7]] == [1024] * 5 + [None, 1024]


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "mistral"}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "mistral", "sliding_window": [None, 99]}, [None, 99]),
        ({"sliding_window": 99}, [None, None]),
        ({"sliding_window": 99, "use_sliding_window": True, "max_window_layers": 1}, [None, 99]),
        (
            {"model_type": "gemma2", "layer_types": ["full_attention", "sliding_attention"]},
            [None, 4096],
        ),
    ],
)
def test_windows_follow_each_familys_own_keys(fields, windows):
    model = read(QWEN_7B | {"num_hidden_layers": 2} | fields)
    assert [layer.window for layer in model.layers] == windows


@pytest.mark.parametrize(
    ("rope", "default", "longest"),
    [
        ({"rope_type": "llama3", "factor": 8}, 32_768, 32_768),
        ({"type": "linear", "factor": 2}, 65_536, 65_536),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768}, 2**15, 2**17),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, 2**14, 2**15),
        ({"type": "longrope"}, 4096, 32_768),
    ],
)
def test_the_context_is_stretched_as_vllm_does(rope, default, longest):
    model = read(QWEN_7B | {"rope_scaling": rope, "original_max_position_embeddings": 4096})
    assert (model.default_tokens, model.longest_tokens) == (default, longest)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["JambaForCausalLM"], "mamba_d_state": 16}, "Jamba.*state-space"),
        ({"layer_types": ["linear_attention"]}, "linear-attention"),
        (
            {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
            "T5.*encoder-",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a generating model"),
        ({"architectures": ["NovelForCausalLM"]}, "NovelForCausalLM .* none of the known"),
        ({"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}, "sparse attention"),
        ({"model_type": "llava", "text_config": {"model_type": "novel"}}, "around novel cannot"),
        ({"model_type": None, "base_model_name_or_path": "a/b"}, "adapter's config; give its base"),
        ({"num_hidden_layers": None}, "it has no num_hidden_layers"),
        ({"hidden_size": "big"}, 'hidden_size is "big"'),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"num_key_value_heads": 5}, "cannot share 5 KV heads"),
        ({"num_hidden_layers": 10**6}, "at most 1,000"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm, cannot be modelled"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(fields, cause):
    with pytest.raises(BadInputError, match=cause):
        read(LLAMA_8B | fields)


SPOILABLE = [
    DEEPSEEK_R1 | {"num_hidden_layers": 4},
    quantised(MODELS["gemma-3-4b-it"], "gptq", bits=4, group_size=128, dynamic={"-:x": {}}),
    MODELS["Qwen2.5-7B-Instruct-fp8-dynamic"],
]
ODD = st.sampled_from([None, 0, -1, 1, 7, 2**30, 1e-9, float("nan"), "", "x", True, [], [0], {}])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SPOILABLE), st.data(), ODD)
def test_any_one_spoilt_value_gives_an_answer_or_a_message(config, data, value):
    holder = config = json.loads(json.dumps(config))
    key = data.draw(st.sampled_from(sorted(holder)))
    while isinstance(holder[key], dict) and holder[key] and data.draw(st.booleans()):
        holder = holder[key]
        key = data.draw(st.sampled_from(sorted(holder)))
    holder[key] = value
    try:
        ranked, rejected = ranking.rank(question(config, count=2))
    except BadInputError as error:
        assert "\n" not in str(error)
    else:
        assert len(ranked) + len(rejected) == 3
        assert all(0 < each.tokens_a_s < 1e9 for each in ranked)


# Those that bring their own code.
NOT_IN_TRANSFORMERS = {"chatglm", "deepseek", "exaone", "internlm2", "internlm3"}
NOT_IN_TRANSFORMERS |= {"kimi_k2", "kimi_k25", "kimi_vl"}
SAID = {
    "bloom": {"hidden_size": 1024},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "ministral": {"head_dim": 128},
    "mistral3": {"tie_word_embeddings": False},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_vl_moe": {"text_config": {"tie_word_embeddings": False, "hidden_size": 3584}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", sorted({*FAMILIES, *MULTIMODAL} - NOT_IN_TRANSFORMERS))
def test_each_family_has_the_parameters_of_its_class_in_transformers(kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SAID.get(kind, {}))
    auto = "AutoModelForImageTextToText" if kind in MULTIMODAL else "AutoModelForCausalLM"
    with torch.device("meta"):
        built = getattr(transformers, auto).from_config(config)
    saved = json.loads(config.to_json_string()) | {"architectures": [type(built).__name__]}
    model = read(saved)
    assert model.parameters == pytest.approx(built.num_parameters(), rel=0.002)
    # What an older config.json leaves out.
    unsaid = "tie_word_embeddings", "head_dim", "sliding_window", "layer_types", "kv_lora_rank"
    shorter = read({key: value for key, value in saved.items() if key not in unsaid})
    assert (shorter.layers, shorter.tied) == (model.layers, model.tied)
