import pytest

from benchmarks.serving_advice_models import DEEPSEEK_R1, LLAMA_8B, LLAMA_70B, MODELS, QWEN_7B
from moorage.errors import BadInputError
from moorage.llm.advice import capacity, engine, sharding
from moorage.llm.advice.architecture import read
from moorage.llm.advice.sharding import Layout
from tests.llm.advice.asking import GIB, judged, question

GEMMA = MODELS["gemma-3-27b-it"]


def bytes_a_token(ranked):
    return round(ranked.replica.budget.cache / ranked.logged[0], -2)


def test_kv_heads_are_divided_until_each_gpu_has_one():
    whole = 32 * 8 * 2 * 128 * 2
    taken = [bytes_a_token(judged(LLAMA_8B, tp, per_node=16)) for tp in (1, 2, 8, 16)]
    assert taken == [round(whole / parts, -2) for parts in (1, 2, 8, 8)]


def test_a_latent_cache_is_whole_on_every_gpu_and_only_a_pipeline_divides_it():
    taken = [bytes_a_token(judged(DEEPSEEK_R1, tp, pp, "H200")) for tp, pp in ((8, 1), (4, 2))]
    # The second stage has a layer less, but more of its layers have experts.
    assert taken == [round(layers * 576 * 2, -2) for layers in (61, 30)]


def test_spare_layers_go_to_the_stages_before_the_last():
    stages = sharding.stages(read(LLAMA_8B), Layout(1, 1, 5))
    assert [len(stage.places) for stage in stages] == [6, 6, 7, 7, 6]


def test_a_tied_embedding_is_held_once_and_by_both_ends_of_a_pipeline():
    tied = LLAMA_8B | {"tie_word_embeddings": True}

    def saved(pp):
        both = (judged(config, pp=pp).replica.budgets for config in (LLAMA_8B, tied))
        return [one.weights - other.weights for one, other in zip(*both, strict=True)]

    assert (saved(1), saved(2)) == ([128_256 * 4096 * 2], [0, 0])


def test_windowed_layers_form_groups_and_later_releases_log_what_that_saves():
    old = judged(GEMMA, 2, max_model_len=65_536)
    new = judged(GEMMA, 2, max_model_len=65_536, gpu_memory_utilization=0.9, version=(0, 32))
    assert sorted(group.window or 0 for group in old.replica.cache.groups) == [0] + [1024] * 6
    assert old.logged[0] == (old.replica.cache.blocks + 1) // 7 * 16
    blocks_a_request = 4096 + 6 * (-(-(1023 + 2 * 8192) // 16) + 1)
    assert new.logged[0] == int((new.replica.cache.blocks + 1) / blocks_a_request * 65_536)
    lost = old.replica.budget.cache - new.replica.budget.cache
    assert lost == pytest.approx(old.replica.budget.graphs) and lost > GIB


@pytest.mark.parametrize(
    ("config", "tp", "pp", "reason"),
    [
        (QWEN_7B, 8, 1, "28 attention heads do not divide by 8"),
        (QWEN_7B, 7, 1, "4 KV heads do not divide by 7"),
        (QWEN_7B, 1, 29, "only 28 layers"),
        (QWEN_7B | {"intermediate_size": 18_946}, 4, 1, "18,946 of mlp.gate_proj"),
        (LLAMA_70B, 1, 1, "131.4 GiB of weights"),
        (LLAMA_70B, 2, 1, "and not one of 131,072"),
    ],
)
def test_a_layout_that_vllm_would_not_start_has_its_reason(config, tp, pp, reason):
    assert reason in judged(config, tp, pp).reason


def test_auto_is_the_longest_request_that_fits():
    ranked = judged(LLAMA_70B, 2, max_model_len=-1)
    longest = ranked.engine.max_model_len
    assert longest == ranked.replica.cache.blocks * capacity.BLOCK_TOKENS
    assert judged(LLAMA_70B, 2, max_model_len=longest).logged == ranked.logged
    assert judged(LLAMA_70B, 2, max_model_len=longest + 1).longest_tokens == longest


@pytest.mark.parametrize(
    ("text", "count"),
    [("8192", 8192), ("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("auto", -1)],
)
def test_lengths_are_spelt_as_for_vllm(text, count):
    assert engine.parse_count("--max-model-len", text) == count


@pytest.mark.parametrize(("gpu", "limits"), [("H100", (1024, 8192)), ("A100", (256, 2048))])
def test_batches_have_vllms_defaults_for_the_gpu(gpu, limits):
    settled = question(LLAMA_8B, gpu).engine
    assert (settled.max_num_seqs, settled.max_num_batched_tokens) == limits


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 131_073}, "longest context is 131072"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "at most 1"),
        ({"max_num_seqs": 9000}, "at most --max-num-batched-tokens"),
        ({"dtype": "half"}, "vLLM refuses it"),
        ({"dtype": "bfloat16", "gpu": "T4"}, "has none"),
        ({"kv_cache_dtype": "int3"}, "write auto, fp8"),
    ],
)
def test_flags_that_vllm_would_refuse_are_refused(options, cause):
    with pytest.raises(BadInputError, match=cause):
        question(GEMMA, **options)
