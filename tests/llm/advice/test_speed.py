import numpy as np
import pytest

from benchmarks.serving_advice_models import LLAMA_8B, LLAMA_70B, MODELS, QWEN_32B
from moorage.llm.advice import load, ranking, throughput
from moorage.llm.advice.roofline import Rates
from moorage.llm.advice.sharding import Layout
from moorage.llm.traffic import Traffic
from tests.llm.advice.asking import judged, question

# A GPU at its peaks, and nothing else that takes time.
IDEAL = Rates(0, 1, 1, 1, 0, 0, 0)


def lengths(prompts, outputs, max_model_len=10**6):
    return load.summarise(Traffic("", np.array(prompts), np.array(outputs)), max_model_len)


def ideal(config, prompt, output, layout=(1, 1, 1), **options):
    asked = question(config, **options)._replace(rates=IDEAL, load=lengths([prompt], [output]))
    return ranking.judge(asked, Layout(*layout))


def test_a_running_request_is_more_likely_a_long_one():
    contexts = lengths([10, 1000], [9000, 1000]).contexts
    held = np.concatenate([np.arange(11, 9011), np.arange(1001, 2001)])
    assert np.percentile(contexts, [10, 50, 90]) == pytest.approx(
        np.percentile(held, [10, 50, 90]), rel=0.01
    )


def test_requests_beyond_the_context_are_refused_or_cut():
    summary = lengths([100, 50, 10, 10], [5, 80, 20, 20], max_model_len=100)
    assert (summary.refused, summary.cut, summary.output_tokens) == (0.25, 0.25, 30)


def test_one_request_waits_for_the_weights_that_it_uses():
    for config, used in ((LLAMA_8B, 7.5e9), (MODELS["Qwen3-30B-A3B"], 3.04e9)):
        ranked = ideal(config, 1, 100, max_num_seqs=1)
        assert ranked.pace.round_s == pytest.approx(2 * used / 3350e9, rel=0.01)
        assert ranked.bound == "bandwidth"


def test_long_prompts_wait_for_arithmetic_with_or_without_a_pipeline():
    for pp in (1, 4):
        ranked = ideal(LLAMA_8B, 20_000, 1, (1, 1, pp))
        flops = 20_000 * (2 * 6.98e9 + 32 * 4 * 4096 * 10_000)
        assert ranked.tokens_a_s == pytest.approx(pp * 989e12 / flops, rel=0.1)
        assert ranked.bound == "compute"


def test_a_pipeline_speeds_no_single_request_up():
    alone, piped = (ideal(LLAMA_8B, 1, 100, (1, 1, pp), max_num_seqs=1) for pp in (1, 4))
    assert piped.pace.round_s == pytest.approx(alone.pace.round_s, rel=0.01)


def test_concurrency_is_what_the_cache_holds_up_to_max_num_seqs():
    ranked = ideal(LLAMA_8B, 4000, 2000)
    # A running request is halfway through its answer, on average.
    assert ranked.pace.running == pytest.approx(ranked.logged[0] / 5008, rel=0.01)
    assert ideal(LLAMA_8B, 10, 10).pace.running == 1024


def test_windows_let_more_requests_run():
    gemma = MODELS["gemma-3-12b-it"]
    full = gemma | {"text_config": gemma["text_config"] | {"sliding_window": None}}
    windowed, whole = (ideal(each, 16_000, 2000, max_model_len=20_000) for each in (gemma, full))
    assert windowed.pace.running > 4 * whole.pace.running


def test_the_cache_is_the_bound_until_an_8_bit_model_frees_memory():
    options = {"preset": "reasoning", "max_model_len": 16_384}
    assert judged(QWEN_32B, **options).bound == "capacity"
    assert judged(LLAMA_8B, quantization="fp8", gpu="H200", **options).bound == "bandwidth"


def test_tensor_parallelism_over_pcie_is_bound_by_it():
    assert judged(LLAMA_70B, 8, gpu="L40S").bound == "interconnect"
    assert judged(LLAMA_70B, 8, gpu="L40S,link=450").bound != "interconnect"


def test_between_nodes_a_pipeline_beats_tensor_parallelism_and_within_one_it_does_not():
    def lead(per_node):
        one, other = (judged(LLAMA_70B, *layout, per_node=per_node) for layout in ((8, 1), (4, 2)))
        return one.tokens_a_s / other.tokens_a_s

    assert lead(4) < 1 < lead(8)


def test_more_requests_never_slow_a_replica_down():
    asked = question(MODELS["gpt-oss-20b"], count=4)
    for layout in (Layout(1, 4, 1), Layout(1, 1, 4)):
        stages = ranking.judge(asked, layout).replica.stages
        paces = [throughput.pace(asked.roofline(layout), stages, 2.0**n) for n in range(11)]
        speeds = [pace.tokens_a_s for pace in paces]
        assert speeds == sorted(speeds)
        assert all(sum(pace.shares) == pytest.approx(1) for pace in paces)
