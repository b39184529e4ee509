"""Answers' lengths, a step's cost, and the choice to start a request or to wait."""

import numpy as np
import pytest

from moorage.policies.llm.admission import Futures, Newcomer, Prices, Running
from moorage.policies.llm.cache import Cache, Group
from moorage.policies.llm.cost import StepCost
from moorage.policies.llm.lengths import Answers, Lengths, class_of
from moorage.policies.llm.timing import Timings

LUCK = -np.log1p(-(np.arange(1000) + 0.5) / 1000)[:, None]
PRICES = Prices(idle_s=1e-5, block_s=1e-2)


def test_the_caches_three_counts_of_blocks_agree():
    cache, tokens = Cache(0, (Group(16), Group(32, 100), Group(64, 1))), np.arange(1, 513)

    assert cache.blocks_for(tokens).tolist() == [cache.blocks_of(each) for each in range(1, 513)]
    assert cache.blocks_of(200) == 13 + 5 + 1
    assert np.abs(cache.mean_blocks_for(tokens / 1) - cache.blocks_for(tokens)).max() < 1.5


def fitted(prompts, outputs, has_ended=True):
    columns = np.broadcast_arrays(prompts, np.asarray(outputs, np.int64), has_ended)
    return Lengths(Answers(*columns))


def median_left(lengths, prompt, output=0):
    return np.median(lengths.remaining(np.array([prompt]), np.array([output]), LUCK))


def test_predictions_are_calibrated_on_answers_that_were_not_seen():
    seen, unseen = np.split(np.random.default_rng(0).lognormal(6, 0.8, 100_000), [2000])
    lengths = fitted(100, seen)
    for so_far in 0, 300, 1000:
        left = lengths.remaining(np.array([100]), np.array([so_far]), LUCK)
        truth = unseen[unseen > so_far] - so_far
        for share in 0.1, 0.5, 0.9:
            assert (truth <= np.quantile(left, share)).mean() == pytest.approx(share, abs=0.07)


def test_a_new_requests_answer_is_what_remains_before_its_first_token():
    generator = np.random.default_rng(0)
    prompts = generator.integers(1, 3000, 500)
    lengths = fitted(prompts, prompts * generator.random(500) + 1)

    for prompt in 1, 70, 2500, 10**5, 10**8:
        remaining = lengths.remaining([prompt], [0], LUCK).ravel()
        assert np.array_equal(lengths.whole(LUCK[:, 0])[class_of(prompt)], remaining)


def test_answers_that_still_grow_keep_the_short_ones_from_misleading():
    outputs = np.random.default_rng(0).uniform(0, 1000, 500)
    so_far, has_ended = np.minimum(outputs, 600), outputs < 600

    assert median_left(fitted(100, so_far, has_ended), 100) == pytest.approx(500, rel=0.15)
    assert median_left(fitted(100, outputs[has_ended]), 100) < 350


def test_a_prompts_length_tells_its_answers_and_a_new_one_gets_them_all():
    lengths = fitted([50, 3000] * 100, [1000, 20] * 100)

    assert median_left(lengths, 50) == pytest.approx(1000, rel=0.15)
    assert median_left(lengths, 3000) == pytest.approx(20, rel=0.15)
    assert np.ptp(lengths.remaining(np.array([400]), np.array([0]), LUCK[200:800])) > 800


@pytest.mark.parametrize("seen", [[], [10] * 2000])
def test_an_answer_longer_than_any_so_far_is_expected_to_go_on(seen):
    assert 2000 < median_left(fitted(100, seen), 100, 5000) < 10_000


def batch(*requests):
    """Each has its blocks and the tokens to come, and takes a block every 16."""
    blocks, remaining = np.array(requests, float).T
    return Running(blocks, np.full(len(blocks), 1 / 16), remaining[None, :])


def judge(batch, free_blocks, prices):
    """The last of the batch is the newcomer."""
    running = Running(*(column[..., :-1] for column in batch))
    newcomer = Newcomer(*(column[..., -1] for column in batch))
    return Futures(running).judge(newcomer, free_blocks, prices)


def is_preempted(batch, free_blocks):
    (remaining,) = batch.remaining_tokens
    room = free_blocks + batch.blocks[:-1].sum()
    return any(
        (batch.blocks + batch.blocks_per_token * step)[remaining >= step].sum() > room
        for step in range(int(remaining[-1]) + 1)
    )


def test_the_risk_is_what_stepping_through_the_future_finds():
    generator, risks = np.random.default_rng(0), []
    for _ in range(150):
        asked = batch(*generator.integers(1, (40, 200), (generator.integers(2, 9), 2)))
        free_blocks = asked.blocks[-1] + generator.uniform(0, 15)
        # vLLM has room for any one request alone.
        asked.blocks[0] += 13
        risks.append(judge(asked, free_blocks, PRICES).risk)
        assert risks[-1] == is_preempted(asked, free_blocks)
    assert 0.2 < np.mean(risks) < 0.8


def test_it_waits_for_a_departure_that_is_near_unless_recomputing_is_cheap():
    asked = batch((50, 40), (40, 500))
    verdict = judge(asked, 42, PRICES)

    assert not verdict.admits
    # Two blocks last two requests 16 steps, in which it grows by one.
    assert verdict.recompute_s == pytest.approx(41 * PRICES.block_s)
    assert judge(asked, 42, PRICES._replace(lost_share=1e-4)).admits
    assert judge(asked, 46, PRICES).admits


def test_a_long_run_before_a_preemption_is_worth_its_cost():
    prices = Prices(idle_s=1e-5, block_s=1e-3)

    assert judge(batch((10, 4000), (10, 4000)), 400, prices) > (1, 0, 0)
    assert judge(batch((10, 4000), (10, 4000)), 400, prices).admits
    assert not judge(batch((10, 4000), (10, 4000)), 15, prices).admits


def test_a_steps_cost_is_told_from_attention_noise_and_pauses():
    generator, timings = np.random.default_rng(0), Timings()
    assert timings.cost() == StepCost()
    timings.add(30.0, 8000, 0, 0.1)
    for step in range(3000):
        decodes = min(step // 10 + 1, 60)
        prefill = int(generator.integers(50, 4000)) * (step % 10 == 0)
        usage = min(decodes / 60 * generator.uniform(0.5, 1.4), 1)
        took_s = 0.01 + 1e-4 * prefill + 2e-4 * decodes + 0.02 * usage
        pause_s = 0.5 * (generator.random() < 0.02)
        timings.add(took_s * generator.normal(1, 0.05) + pause_s, prefill, decodes, usage)

    assert timings.cost() == pytest.approx(StepCost(0.01, 1e-4), rel=0.2)
