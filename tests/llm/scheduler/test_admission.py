"""Our class on the makers' scheduler."""

from unittest import mock

import pytest

from moorage.errors import BadInputError
from moorage.llm.record import Gap, Held, Step
from moorage.policies.llm.cost import StepCost
from tests.llm.scheduler.serving import DEAR, SMALL, Serving, lengths

pytestmark = [pytest.mark.usefixtures("vllm"), pytest.mark.xdist_group("vllm")]
UNCACHED = SMALL._replace(prefix_caching=False)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_overflowing_server_gives_the_same_answers_sooner(is_async):
    server = UNCACHED._replace(async_scheduling=is_async)
    stock, ours = (Serving(mode, server).run(lengths(60)) for mode in (None, "enforce"))

    assert ours.answers == stock.answers
    assert [len(ours.answers[str(n)]) for n in range(60)] == [output for _, output in lengths(60)]
    assert ours.preemptions < stock.preemptions / 3
    assert ours.clock.now_s < 0.9 * stock.clock.now_s
    assert isinstance(ours.scheduler, type(stock.scheduler))


def test_it_learns_the_costs_and_takes_more_risks_where_tokens_are_cheap():
    cheap = StepCost(7e-3, 1e-6)
    bold, wary = (
        Serving("enforce", UNCACHED._replace(cost=cost)).run(lengths(60)) for cost in (cheap, DEAR)
    )

    assert bold.scheduler._watch.gate.forecast.cost == pytest.approx(cheap, rel=0.1)
    assert wary.scheduler._watch.gate.forecast.cost == pytest.approx(DEAR, rel=0.1)
    assert bold.preemptions > 2 * wary.preemptions
    assert bold.loop.steps < wary.loop.steps


@pytest.mark.parametrize("windows", [(), (64,)])
def test_answers_of_dictated_lengths_are_seldom_preempted(windows):
    stock, ours = (Serving(mode, UNCACHED, windows=windows) for mode in (None, "enforce"))
    for serving in stock, ours:
        for prompt, output in lengths(40):
            serving.add(prompt, output, max_tokens=output, ignore_eos=True)
        serving.run()

    assert ours.preemptions < stock.preemptions / 3
    assert ours.loop.steps < 1.15 * stock.loop.steps


@pytest.mark.parametrize(("prefix_caching", "most"), [(True, 1.02), (False, 0.9)])
def test_it_risks_preemptions_that_the_prefix_cache_makes_good(prefix_caching, most):
    server = SMALL._replace(cache_tokens=3120, prefix_caching=prefix_caching)
    documents = [(1000, 40 + 7 * (number % 5)) for number in range(12)]
    stock, ours = (Serving(mode, server).run(documents) for mode in (None, "enforce"))

    assert stock.preemptions > 3
    assert ours.clock.now_s < most * stock.clock.now_s


def test_a_shared_prefix_is_counted_once():
    stock, ours = (Serving(mode) for mode in (None, "enforce"))
    for serving in stock, ours:
        for _ in range(8):
            serving.add(16, 32, shared=1024, max_tokens=32)
        serving.run()

    assert ours.loop.steps == stock.loop.steps < 45


def test_with_room_to_spare_nobody_waits(tmp_path):
    roomy = SMALL._replace(cache_tokens=1 << 18)
    stock = Serving(None, roomy).run(lengths(30))
    ours = Serving("enforce", roomy, tmp_path / "r").run(lengths(30))

    assert ours.clock.now_s == stock.clock.now_s
    assert ours.lines(Held) == []


def test_observing_explains_what_it_would_do_and_changes_nothing(tmp_path):
    stock = Serving(None).run(lengths(30))
    observing = Serving("observe", record=tmp_path / "r").run(lengths(30))

    assert observing.clock.now_s == stock.clock.now_s
    assert observing.lines(Held)
    assert all(held.recompute_s > held.gain_s for held in observing.lines(Held))
    assert "prediction" not in {step.hold for step in observing.lines(Step)}


def test_a_request_as_large_as_the_cache_starts_amid_an_endless_stream():
    serving = Serving("enforce", UNCACHED)
    for prompt, output in lengths(6):
        serving.add(prompt, output)
    large = serving.add(1400, 100)
    for prompt, output in lengths(400, seed=1):
        serving.add(prompt, output)
        serving.step()
        if large.num_output_tokens:
            break

    assert large.num_output_tokens and serving.scheduler._watch
    assert not any(later.num_output_tokens for later in serving.requests[7:])


def held_behind_a_long_answer():
    serving = Serving("enforce", UNCACHED, policy="priority")
    serving.add(600, 700, max_tokens=700, ignore_eos=True, priority=1)
    serving.step(5)
    held = serving.add(500, 700, max_tokens=700, ignore_eos=True, priority=1)
    serving.step(20)
    assert not held.num_computed_tokens
    return serving, held


def test_a_request_that_others_keep_passing_is_held_no_more():
    serving, held = held_behind_a_long_answer()
    for _ in range(8):
        assert not held.num_computed_tokens
        serving.add(8, 2, priority=0)
        serving.step()
    serving.step()

    assert held.num_computed_tokens


def test_a_request_is_not_held_for_one_of_lower_priority():
    serving, _ = held_behind_a_long_answer()
    urgent = serving.add(500, 700, max_tokens=700, ignore_eos=True, priority=0)
    serving.step()

    assert urgent.num_computed_tokens


def test_aborted_requests_leave_nothing_behind():
    from vllm.v1.request import RequestStatus

    serving, _ = held_behind_a_long_answer()
    serving.scheduler.finish_requests(["0", "1"], RequestStatus.FINISHED_ABORTED)
    watch = serving.run(lengths(5)).scheduler._watch

    assert not (watch.gate._holds or watch.gate._owing or watch.gate.forecast._facts)
    assert not (watch._ledger._progress or watch._ledger._prefilling or watch._ledger._under_way)


def test_a_fault_of_ours_leaves_a_working_server_and_a_record_that_is_marked(monkeypatch, tmp_path):
    monkeypatch.setattr("moorage.policies.llm.admission.Futures.judge", lambda *_: 1 / 0)
    stock = Serving(None).run(lengths(10))
    ours = Serving("enforce", record=tmp_path / "r").run(lengths(10), steps_aside=True)

    assert (ours.answers, ours.clock.now_s) == (stock.answers, stock.clock.now_s)
    assert ours.lines(Gap)


def test_a_burst_of_admissions_looks_at_each_requests_blocks_once():
    serving = Serving("enforce", SMALL._replace(cache_tokens=1 << 20, max_num_batched_tokens=4096))
    cache = serving.scheduler.kv_cache_manager
    cache.get_blocks = mock.Mock(wraps=cache.get_blocks)
    for _ in range(64):
        serving.add(20, 5, max_tokens=5)
    serving.step()

    assert len(serving.scheduler.running) == 64
    # vLLM looks twice itself.
    assert cache.get_blocks.call_count <= 3 * 64


def test_vllm_finds_the_class_by_name_and_the_environment_sets_it_up(monkeypatch, tmp_path):
    from moorage.llm.replay import engine

    whole = engine.configure(SMALL, scheduler_cls="moorage.llm.Scheduler")
    monkeypatch.setenv("MOORAGE_LLM_RECORD", str(tmp_path / "new" / "r.jsonl"))
    engine.build(whole).shutdown()
    assert '"policy":"predictive"' in (tmp_path / "new" / "r.jsonl").read_text()

    monkeypatch.setenv("MOORAGE_LLM_ADMISSION", "yes")
    with pytest.raises(BadInputError, match="MOORAGE_LLM_ADMISSION=yes: write enforce"):
        engine.build(whole)
