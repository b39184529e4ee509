import pytest

from benchmarks.serving_advice_models import DEEPSEEK_R1, LLAMA_8B, MODELS
from moorage.errors import BadInputError
from moorage.llm.advice.architecture import read
from moorage.llm.advice.sharding import Layout, matrix_bytes, objection
from tests.llm.advice.asking import judged, quantised

SPARSE = MODELS["Qwen3-30B-A3B"]


def bits(config, name, layer=0, flag=None):
    (matrix,) = (each for each in read(config, flag).layers[layer].matrices if name in each.name)
    return round(8 * matrix_bytes(matrix, 2) / matrix.parameters, 2)


def compressed(config, targets=("Linear",), ignore=(), **weights):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return quantised(config, "compressed-tensors", config_groups=groups, ignore=list(ignore))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA_8B, 16),
        (quantised(LLAMA_8B, "fp8", weight_block_size=[128, 128]), 8),
        (quantised(LLAMA_8B, "gptq", bits=4, group_size=32), 4 + 16 / 32),
        (quantised(LLAMA_8B, "gptq", bits=8, group_size=-1), 8),
        (quantised(LLAMA_8B, "awq", bits=4, group_size=128), 4 + 20 / 128),
        (quantised(LLAMA_8B, "modelopt", quant_algo="NVFP4"), 4 + 8 / 16),
        (quantised(LLAMA_8B, "bitsandbytes", load_in_4bit=True), 4 + 32 / 64),
        (compressed(LLAMA_8B, num_bits=4, type="int", group_size=64), 4 + 16 / 64),
        (compressed(LLAMA_8B, num_bits=4, type="float", group_size=32), 4 + 8 / 32),
    ],
)
def test_a_weight_takes_its_bits_and_its_share_of_a_scale(config, expected):
    assert bits(config, "q_proj") == round(expected, 2)


@pytest.mark.parametrize(
    "entry",
    [
        "model.layers.1.self_attn.q_proj",
        "language_model.model.layers.1.self_attn.qkv_proj",
        "model.layers.1",
        "model.layers.1.*",
        r"re:.*\.1\.self_attn",
    ],
)
def test_an_ignored_module_stays_whole_and_its_neighbours_do_not(entry):
    config = quantised(LLAMA_8B, "fp8", ignored_layers=[entry])
    assert [bits(config, "q_proj", layer) for layer in (0, 1, 11)] == [8, 16, 8]


def test_an_ignored_router_is_not_taken_for_a_gate_projection():
    assert bits(quantised(LLAMA_8B, "fp8", modules_to_not_convert=["mlp.gate"]), "gate_proj") == 8


@pytest.mark.parametrize(
    ("config", "flag"),
    [
        (SPARSE, "experts_int8"),
        (quantised(SPARSE, "mxfp4"), None),
        (quantised(SPARSE, "gptq", bits=4, dynamic={"-:.*attn.*": {}}), "gptq_marlin"),
        (compressed(SPARSE, ["re:.*experts.*"], num_bits=8, type="float"), None),
    ],
)
def test_some_schemes_take_only_the_experts(config, flag):
    assert bits(config, "down_proj", flag=flag) < 9 < bits(config, "q_proj", flag=flag)


def test_a_checkpoint_can_ask_for_an_8_bit_cache():
    plain = quantised(LLAMA_8B, "modelopt", quant_algo="FP8")
    asking = quantised(LLAMA_8B, "modelopt", quant_algo="FP8", kv_cache_quant_algo="FP8")
    assert judged(asking).logged[0] == pytest.approx(2 * judged(plain).logged[0], abs=16)
    only = quantised(LLAMA_8B, "compressed-tensors", kv_cache_scheme={"num_bits": 8})
    assert judged(only).logged[0] == pytest.approx(2 * judged(LLAMA_8B).logged[0], abs=16)


def test_a_split_must_leave_whole_groups():
    model = read(DEEPSEEK_R1)
    assert objection(model, Layout(1, 16, 1)) is None
    assert "576 wide, and is quantised in groups of 128" in objection(model, Layout(1, 32, 1))
    packed = read(quantised(LLAMA_8B, "bitsandbytes", load_in_4bit=True))
    assert "cannot split" in objection(packed, Layout(1, 2, 1))


def test_an_old_gpu_is_refused_what_vllm_does_not_run_on_it():
    assert "compute capability 8.0" in judged(MODELS["gpt-oss-20b"], gpu="T4").reason


@pytest.mark.parametrize(
    ("config", "flag", "cause"),
    [
        (LLAMA_8B, "awq", "not quantised"),
        (DEEPSEEK_R1, "awq", "this checkpoint is fp8"),
        (quantised(LLAMA_8B, "compressed-tensors"), None, "names none of the matrices"),
        (compressed(LLAMA_8B, ["NovelLinear"], num_bits=4), None, "names none of the matrices"),
        (quantised(LLAMA_8B, "fp8", ignore=["re:("]), None, "bad pattern"),
    ],
)
def test_a_quantisation_that_is_wrong_or_not_understood_is_refused(config, flag, cause):
    with pytest.raises(BadInputError, match=cause):
        read(config, flag)
