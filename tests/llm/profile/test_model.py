import random

import numpy as np
import pytest

from moorage.llm.record import Step
from moorage.policies.llm.batching import Engine, Load, Request, serve
from moorage.policies.llm.cache import Cache, Group
from moorage.policies.llm.cost import StepCost
from moorage.policies.llm.cost_fit import fit_cost
from tests.llm.profile import server
from tests.llm.profile.server import COST


@pytest.mark.parametrize("seed", range(24))
def test_leaping_over_steps_gives_what_taking_each_does(seed):
    draw = random.Random(seed)
    run = server.run_with(
        blocks=draw.choice([40, 90, 400]),
        max_num_seqs=draw.choice([3, 16, 64]),
        max_num_batched_tokens=draw.choice([64, 200, 2048]),
        watermark=draw.choice([0, 0, 0.1]),
        prefix_caching=bool(seed % 2),
    )
    traffic = server.requests(30, draw.choice([None, 3, 30]), outputs=(1, 150), seed=seed)
    lines = server.serve(traffic, run)
    steps = [line for line in lines if isinstance(line, Step)]
    limits = run.max_num_seqs, run.max_num_batched_tokens, run.prefix_caching, run.watermark

    outcome = serve(Load([Request(*each) for each in traffic]), Engine(run.cache, *limits), COST)

    assert outcome.steps == len(steps)
    assert outcome.preemptions == sum(step.preemptions for step in steps)
    assert outcome.recomputed_tokens == sum(step.recomputed_tokens for step in steps)
    assert outcome.block_steps == sum(step.blocks for step in steps)
    assert outcome.limits >= {step.hold for step in steps} - {""}
    assert outcome.span_s == pytest.approx(server.span_s(lines))
    assert outcome.latency_s == pytest.approx(server.latency_s(lines))


def test_long_answers_outlast_the_bookings_first_window():
    load = Load([Request(0, 16, 9000)] * 5)

    outcome = serve(load, Engine(Cache(10_000), 1, 64), StepCost(1, 0))

    assert (outcome.steps, outcome.span_s, outcome.peak_blocks) == (45_000, 45_000, 564)


def test_sliding_window_keeps_long_answers_from_overflowing():
    load = Load([Request(0, 16, 2000)] * 8)

    full = serve(load, Engine(Cache(200), 8, 512), COST)
    windowed = serve(load, Engine(Cache(200, (Group(16, 128),)), 8, 512), COST)

    assert full.preemptions > 0
    assert (windowed.preemptions, windowed.steps, windowed.peak_blocks) == (0, 2000, 8 * 9)


def test_sliding_window_needs_room_for_a_whole_chunk_of_its_prompt():
    engine = Engine(Cache(100, (Group(16, 128),)), 8, 2048)

    outcome = serve(Load([Request(0, 1024, 1)] * 2), engine, COST)

    assert (outcome.steps, outcome.peak_blocks) == (2, 64)


def test_swapping_recomputes_only_partial_blocks_and_pays_for_the_link():
    load = Load([Request(*each) for each in server.requests(40)])
    engine = Engine(Cache(100), 64, 512)

    stock, fast, slow = (
        serve(load, engine._replace(swap_block_s=each_s), COST) for each_s in (None, 1e-6, 1e-2)
    )

    assert fast.recomputed_tokens < 16 * fast.preemptions < stock.recomputed_tokens
    assert fast.span_s < stock.span_s < slow.span_s


def timed(count=600, noise=0.05):
    draw = np.random.default_rng(0)
    tokens = np.round(2 ** draw.uniform(0, 11, count))
    context = draw.uniform(1000, 100_000, count)
    took_s = COST.step_s + COST.token_s * tokens + COST.context_s * context
    return tokens, context, took_s * draw.lognormal(0, noise, count)


def test_fit_finds_the_three_terms_through_noise_and_stalls():
    tokens, context, took_s = timed()
    took_s[::10] *= 30
    took_s[tokens.argmax()] = 60
    took_s[1], took_s[2] = 1e-6, 0

    fit = fit_cost(tokens, context, took_s)

    assert tuple(fit.cost) == pytest.approx(tuple(COST), rel=0.04)
    assert fit.undetermined == ()


def test_fit_gives_the_mean_of_steps_that_are_often_delayed():
    tokens, context, took_s = timed()
    took_s[::4] *= 2

    assert fit_cost(tokens, context, took_s).cost.step_s == pytest.approx(1.25 * 7e-3, rel=0.04)


def test_fit_has_no_negative_term():
    tokens, context, _ = timed()

    fit = fit_cost(tokens, context, 0.02 + 1e-5 * tokens - 1e-8 * context)

    assert fit.cost.context_s == 0
    assert fit.cost.token_s == pytest.approx(1e-5, rel=0.05)


def test_fit_names_the_terms_that_the_steps_cannot_tell_apart():
    tokens, context, _ = timed()
    same = np.full_like(tokens, 8)

    assert fit_cost(same, context, 0.01 + 1e-7 * context).undetermined == ("step_s", "token_s")
    assert fit_cost(tokens, 500 * tokens, 0.01 + 1e-5 * tokens).undetermined == (
        "token_s",
        "context_s",
    )
    assert fit_cost(tokens[:5], context[:5], same[:5]) is None
