from collections import Counter

import pytest

from moorage.policies.gpus.turns import Rota, Terms, advance, speeds, summed_speed

TERMS = Terms(turn_s=30, slowdown=1.5)
TRAINERS = {1: "train", 2: "train"}
SERVING = {1: "train", 2: "infer"}


def play(members, together, phases, rota=None, alone_s=1.0, terms=TERMS):
    """Each phase, where a job that is not alone runs at the speed that `together` gives it."""
    rota = rota or advance(Rota(), members, {}, 0, terms)
    played = []
    for _ in range(phases):
        counting = [job for job in rota.running if rota.members[job] != "unmeasured"]
        paces = {job: alone_s / (together[job] if len(rota.running) > 1 else 1) for job in counting}
        rota = advance(rota, members, paces, rota.until, terms)
        played.append(rota)
    return played


def seconds_run(played):
    seconds = Counter()
    for rota in played:
        seconds.update(dict.fromkeys(rota.running, rota.until - rota.since))
    return seconds


def test_a_good_pair_runs_together_after_one_trial():
    played = play(TRAINERS, {1: 0.9, 2: 0.6}, 20)
    assert {(rota.verdict, rota.paused) for rota in played[2:]} == {("together", frozenset())}
    assert speeds(played[-1]) == pytest.approx({(1, 2): 0.9, (2, 1): 0.6})
    assert summed_speed(played[-1]) == pytest.approx(1.5)


def test_a_harmful_pair_takes_turns_and_both_progress():
    played = play(TRAINERS, {1: 0.5, 2: 0.3}, 22)[2:]
    assert {(rota.verdict, len(rota.running)) for rota in played} == {("turns", 1)}
    assert seconds_run(played) == {1: 300, 2: 300}


def test_three_jobs_take_equal_turns():
    members = TRAINERS | {3: "train"}
    played = play(members, dict.fromkeys(members, 0.2), 12)[3:]
    assert seconds_run(played) == {1: 90, 2: 90, 3: 90}


def test_a_change_of_pace_brings_a_new_trial_and_a_new_verdict():
    settled = play(TRAINERS, {1: 0.9, 2: 0.9}, 5)[-1]
    played = play(TRAINERS, {1: 0.4, 2: 0.4}, 5, settled)
    assert (played[0].verdict, played[-1].verdict) == ("trial", "turns")


def test_a_small_change_of_pace_brings_no_trial():
    settled = play(TRAINERS, {1: 0.9, 2: 0.9}, 5)[-1]
    assert {rota.verdict for rota in play(TRAINERS, {1: 0.8, 2: 0.8}, 9, settled)} == {"together"}


def test_a_paused_job_runs_as_soon_as_its_neighbour_leaves():
    rota = play(TRAINERS, {1: 0.3, 2: 0.3}, 5)[-1]
    (paused,) = rota.paused
    after = advance(rota, {paused: "train"}, {}, rota.since + 1, TERMS)
    assert (after.verdict, after.running) == ("alone", {paused})


def test_a_job_that_stays_is_not_tried_alone_again():
    settled = play(TRAINERS, {1: 0.9, 2: 0.9}, 5)[-1]
    played = play({1: "train", 3: "train"}, {1: 0.9, 2: 0.9, 3: 0.9}, 5, settled)
    assert [rota.running for rota in played if rota.verdict == "trial"] == [{3}, {1, 3}]


def test_a_job_that_counts_no_steps_is_never_paused():
    played = play(TRAINERS | {3: "unmeasured"}, {1: 0.2, 2: 0.2}, 10)
    assert all(3 in rota.running for rota in played)


def test_training_runs_on_beside_inference_that_keeps_its_budget():
    assert {rota.verdict for rota in play(SERVING, {1: 0.5, 2: 0.8}, 10)[1:]} == {"together"}


def test_training_yields_to_inference_over_its_budget_and_is_not_starved():
    played = play(SERVING, {1: 0.9, 2: 0.5}, 40)
    seconds = seconds_run(played)
    assert all(2 in rota.running for rota in played)
    assert 0.02 < seconds[1] / seconds[2] < 0.05


def test_an_inference_job_may_name_a_budget_of_its_own():
    terms = Terms(turn_s=30, slowdown=1.5, budgets_s={2: 3})
    assert play(SERVING, {1: 0.9, 2: 0.5}, 10, terms=terms)[-1].verdict == "together"
