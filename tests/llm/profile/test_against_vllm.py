"""The profile against records of vLLM's own scheduler."""

from pathlib import Path

import pytest

from moorage.llm import traffic
from moorage.llm.profile import study
from moorage.llm.profile.totals import Totals
from moorage.llm.replay.server import Policy, Server
from moorage.llm.replay.workload import prepare
from tests.llm.profile.server import read

pytestmark = pytest.mark.xdist_group("vllm")


def modelled(path):
    profile = read(path)
    study.model(profile, 20 << 30, lambda share: None)
    return profile


def test_record_of_version_1_is_still_read():
    profile = modelled(Path(__file__).with_name("version-1.jsonl"))

    assert profile.totals == Totals(
        requests=14,
        prompt_tokens=451,
        generated_tokens=361,
        preemptions=6,
        steps=75,
        prefill_tokens=451,
        decode_tokens=347,
        recomputed_tokens=215,
    )
    assert (profile.main.verdict.bound, profile.main.advice.trust) == ("cache", "good")
    assert (profile.main.digest.held, profile.notes) == (3, [])


@pytest.mark.parametrize(
    "policy", ["stock", pytest.param("predictive", marks=pytest.mark.thorough)]
)
def test_predicted_gain_of_twice_the_cache_is_what_a_replay_with_it_shows(vllm, tmp_path, policy):
    from moorage.llm.replay.run import replay

    server, policy = Server(16384), Policy.parse(policy)
    workload = prepare(traffic.load("chat", count=60), server.max_model_len, "20")
    small = replay(workload, server, policy, tmp_path / "record.jsonl.gz")
    large = replay(workload, server._replace(cache_tokens=32768), policy)

    profile = modelled(tmp_path / "record.jsonl.gz")

    totals, doubled = profile.totals, profile.main.advice.what_ifs[0]
    assert (totals.steps, totals.preemptions) == (small.steps, small.preemptions)
    assert totals.recomputed_tokens == small.recomputed_tokens
    assert totals.prompt_tokens == workload.prompt_tokens.sum()
    assert totals.generated_tokens == workload.output_tokens.sum()
    assert doubled.throughput_ratio > 1.2
    assert doubled.throughput_ratio == pytest.approx(small.seconds / large.seconds, rel=0.05)
