import pytest

from moorage.llm.profile import stretch, wording
from moorage.llm.record import Finished, Step
from moorage.policies.llm.cost import StepCost
from tests.llm.profile import server
from tests.llm.profile.server import profile_of, requests, run_with, serve

AMPLE = 5000


def what_ifs(found):
    return {each.change.name: each for each in found.advice.what_ifs}


def helpful(found):
    return {name for name, each in what_ifs(found).items() if each.helps}


@pytest.mark.parametrize(
    ("settings", "traffic", "cost", "bound", "helps"),
    [
        ({}, requests(60), server.COST, "cache", {"cache_x2", "cache_x4"}),
        ({"blocks": AMPLE, "max_num_seqs": 8}, requests(60), server.COST, "seqs", {"seqs_x2"}),
        (
            {"blocks": AMPLE, "max_num_batched_tokens": 64},
            requests(60, prompts=(500, 900), outputs=(2, 20)),
            server.COST,
            "tokens",
            {"tokens_x2"},
        ),
        (
            {"blocks": AMPLE},
            requests(60, prompts=(500, 900), outputs=(2, 20)),
            StepCost(7e-3, 1e-3),
            "compute",
            set(),
        ),
        ({"blocks": AMPLE}, requests(40, per_s=1), server.COST, "load", set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verdict_names_the_limit_and_only_lifting_it_helps(
    tmp_path, settings, traffic, cost, bound, helps
):
    found = profile_of(tmp_path, serve(traffic, run_with(**settings), cost, noise=0.03)).main

    assert found.verdict.bound == bound
    assert found.advice.trust == "good"
    assert helpful(found) == helps


def test_two_limits_that_meet_are_lifted_together(tmp_path):
    traffic = requests(64, prompts=(295, 300), outputs=(15, 20))

    found = profile_of(tmp_path, serve(traffic, run_with(blocks=85, max_num_seqs=4))).main

    assert helpful(found) == {"cache_seqs_x2"}


def test_full_cache_of_a_busy_minute_is_not_hidden_by_an_idle_hour(tmp_path):
    found = profile_of(tmp_path, serve([*requests(60), (3600, 10, 10)])).main

    assert found.verdict.bound == "cache"
    assert found.verdict.working_share < 0.01


@pytest.mark.parametrize("clients", [None, 30])
def test_predicted_gain_of_more_cache_is_what_a_server_with_it_shows(tmp_path, clients):
    traffic, run = requests(100), run_with(prefix_caching=True)
    small = serve(traffic, run, clients=clients, noise=0.05)
    large = serve(traffic, run_with(prefix_caching=True, blocks=401), clients=clients, noise=0.05)

    found = profile_of(tmp_path, small).main

    doubled = what_ifs(found)["cache_x2"]
    assert found.advice.check.load.clients == clients
    assert doubled.change.flags == f"--kv-cache-memory-bytes {402 << 20}"
    assert doubled.throughput_ratio > 1.3
    assert doubled.throughput_ratio == pytest.approx(
        server.span_s(small) / server.span_s(large), rel=0.03
    )
    assert doubled.latency_ratio == pytest.approx(
        server.latency_s(large) / server.latency_s(small), rel=0.03
    )


def test_server_paced_by_arrivals_is_promised_latency_and_no_throughput(tmp_path):
    bursts = [(20.0 * (at // 40), *each[1:]) for at, each in enumerate(requests(120))]

    found = profile_of(tmp_path, serve(bursts, run_with(blocks=150))).main

    assert (found.verdict.bound, found.advice.check.pace) == ("cache", "arrivals")
    assert {each.throughput_ratio for each in found.advice.what_ifs} == {None}
    assert what_ifs(found)["cache_x2"].helps
    assert "throughput" not in str(wording.answers(found.advice))


def test_requests_that_came_at_one_instant_are_not_modelled_shortest_first(tmp_path):
    lines = serve(requests(24, prompts=(5, 20), outputs=(50, 900)))

    check = profile_of(tmp_path, lines).main.advice.check

    assert abs(check.error_of("latency_s")) < 0.1


def test_swapping_helps_where_tokens_are_dear_and_the_link_is_fast(tmp_path):
    lines = serve(requests(40, outputs=(150, 300)), cost=StepCost(7e-3, 1e-3))

    assert "swap" in helpful(profile_of(tmp_path, lines).main)
    assert "swap" not in helpful(profile_of(tmp_path, lines, swap_bytes_s=1 << 25).main)


def test_blocks_of_a_shared_prefix_count_once(tmp_path):
    traffic = requests(80, prompts=(820, 1000))
    lines = serve(traffic, run_with(prefix_caching=True), shared_tokens=800)

    advice = profile_of(tmp_path, lines).main.advice

    assert advice.check.load.sharing > 0.9
    assert advice.trust == "good"


def test_advice_is_flagged_and_then_withheld_as_the_model_misses_more(tmp_path):
    def advised(watermark):
        # The server keeps a reserve that its record does not mention.
        lines = serve(requests(60), run_with(watermark=watermark))
        found = profile_of(tmp_path, [server.RUN, *lines[1:]]).main
        return found, wording.trust(found, found.advice)

    (rough, flagged), (wrong, withheld) = advised(0.04), advised(0.7)

    assert flagged.startswith("Take the advice as rough: the model misses")
    assert rough.advice.what_ifs
    assert withheld.startswith("No advice is given: the model misses")
    assert (wrong.verdict.bound, wrong.advice.what_ifs) == ("cache", ())


def test_advice_is_withheld_when_all_steps_are_alike(tmp_path):
    lines = serve([(at, 1, 5) for at in range(20)])

    found = profile_of(tmp_path, lines).main

    assert (found.advice.trust, found.verdict.compute_share) == ("withheld", None)
    assert "too alike to tell what a step costs" in wording.trust(found, found.advice)


def test_long_run_is_modelled_by_its_busiest_stretch(tmp_path, monkeypatch):
    monkeypatch.setattr(stretch, "REQUESTS", 50)
    calm = requests(50, per_s=1, outputs=(2, 9))
    rush = [(100.0, *each[1:]) for each in requests(50)]
    lines = serve([*calm, *rush, *((200 + at_s, *rest) for at_s, *rest in calm)])

    found = profile_of(tmp_path, lines).main

    check = found.advice.check
    assert {each.arrived_s for each in check.load.requests} == {100}
    assert found.advice.trust == "good"
    assert "Only the busiest stretch is modelled: 50 requests" in wording.coverage(found, check)


def test_totals_leave_out_what_vllms_counters_do(tmp_path):
    lines = [
        server.RUN,
        Step(1, 1, prefill_tokens=84 + 50, cached_tokens=16 + 32, generated_tokens=1),
        Finished(0, 1, 500, 0, 9, "abort", admitted_s=0, cached_tokens=32),
        Finished(0, 1, 700, 0, 9, "abort"),
        Step(2, 1, prefill_tokens=40 + 7, decode_tokens=1, generated_tokens=2),
        Finished(0, 2, 100, 2, 9, "stop", admitted_s=0, cached_tokens=16),
        Finished(0, 2, 40, 1, 9, "abort", admitted_s=1),
        Finished(0, 2, 7, 0, 1, "stop", admitted_s=1),
    ]

    totals = profile_of(tmp_path, lines).totals

    assert (totals.requests, totals.aborted) == (2, 3)
    assert (totals.prompt_tokens, totals.cached_tokens, totals.prefill_tokens) == (147, 16, 181)


def test_totals_count_the_prompts_of_requests_that_still_run(tmp_path):
    lines = [server.RUN, Step(1, 1, prefill_tokens=84, cached_tokens=16, generated_tokens=1)]

    totals = profile_of(tmp_path, lines).totals

    assert (totals.requests, totals.prompt_tokens, totals.cached_tokens) == (0, 100, 16)
