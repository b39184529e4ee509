"""The record, against what the makers' scheduler reports to its own counters."""

import pytest

from moorage.llm.record import Finished, Run, Step
from moorage.policies.llm.cache import Group
from tests.llm.scheduler.serving import SMALL, Serving, lengths

pytestmark = [pytest.mark.usefixtures("vllm"), pytest.mark.xdist_group("vllm")]


@pytest.mark.parametrize(
    ("mode", "is_async", "scheduling"),
    [
        ("off", False, {}),
        ("off", True, {"policy": "priority"}),
        ("enforce", True, {"long_prefill_token_threshold": 48}),
    ],
)
def test_totals_are_vllms_own(tmp_path, mode, is_async, scheduling):
    server = SMALL._replace(async_scheduling=is_async)
    serving = Serving(mode, server, tmp_path / "r", **scheduling)
    for number, (prompt, output) in enumerate(lengths(40)):
        serving.add(prompt, output, shared=number % 3 * 40, priority=-(number % 4))
        serving.step(3)
    steps = serving.run().lines(Step)

    def total(name):
        return sum(getattr(step, name) for step in steps)

    prefills = [output.prefill_stats for output in serving.outputs if output.prefill_stats]
    events = [event.type.name for output in serving.outputs for event in output.events or ()]
    assert total("cached_tokens") == sum(stats.num_cached_tokens for stats in prefills) > 0
    assert total("prefill_tokens") == sum(stats.num_computed_tokens for stats in prefills)
    assert total("generated_tokens") == sum(map(len, serving.answers.values()))
    assert total("preemptions") == events.count("PREEMPTED") > 0
    assert total("took_s") == pytest.approx(serving.clock.now_s, rel=1e-3)
    # Ahead of its output, one more step is scheduled for an answer that has ended.
    assert 0 <= total("decode_tokens") - (total("generated_tokens") - 40) <= 40 * is_async
    computed = total("prefill_tokens") + total("decode_tokens") + total("recomputed_tokens")
    assert computed == serving.loop.computed_tokens
    assert sum(each.preemptions for each in serving.lines(Finished)) == total("preemptions")


@pytest.mark.parametrize(
    ("change", "hold"),
    [
        ({}, "cache"),
        ({"max_num_seqs": 2}, "seqs"),
        ({"cache_tokens": 1 << 16, "max_num_seqs": 16, "max_num_batched_tokens": 16}, "tokens"),
    ],
)
def test_each_step_says_why_requests_wait(tmp_path, change, hold):
    serving = Serving("off", SMALL._replace(**change), tmp_path / "r").run(lengths(16))
    holds = [step.hold for step in serving.lines(Step) if step.waiting]

    assert holds.count(hold) > 0.8 * len(holds)
    assert not any(step.hold for step in serving.lines(Step) if not step.waiting)


def test_each_piece_of_a_streaming_input_counts_as_prompt(tmp_path):
    serving = Serving("enforce", record=tmp_path / "r")
    # It starts again with blocks of its own, and so without a look at the prefix cache.
    for tokens in (40, 25):
        piece = serving.client.request(0, [5] * tokens, max_tokens=3)
        piece.resumable = True
        serving.loop.add(piece, 100)
        serving.step(8)
    serving.loop.add(serving.client.request(0, [5]), 1)
    steps = serving.run().lines(Step)

    assert [step.prefill_tokens for step in steps if step.prefills] == [40, 25]
    assert not any(step.waiting or step.recomputed_tokens for step in steps)


def test_the_model_of_the_cache_gives_the_blocks_that_vllm_takes(tmp_path):
    serving = Serving("off", record=tmp_path / "r", windows=[64]).run([(30, 300)])
    (run,), steps = serving.lines(Run), serving.lines(Step)
    gaps = [run.cache.blocks_for(step.context_tokens) - step.blocks for step in steps]

    assert (run.blocks, run.groups) == (96, (Group(16), Group(16, 64)))
    # A window that starts where a block does needs one fewer.
    assert set(gaps) == {0, 1} and gaps.count(1) < len(gaps) / 8
