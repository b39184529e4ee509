import random
from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies.gpus.pairs import Measured
from moorage.policies.gpus.steering import Gpu, Steering, Tenant, Terms, Waiting, landing, steer

NODES = frozenset("abc")


def knowing(**speeds):
    """`heavy_light=(0.9, 0.8)` gives each one's speed beside the other."""
    pairs = {}
    for names, (first, second) in speeds.items():
        a, b = names.split("_")
        pairs |= {(a, b): Measured(first, 50), (b, a): Measured(second, 50)}
    return {"v100": pairs}


KNOWN = knowing(heavy_heavy=(0.4, 0.4), heavy_light=(0.9, 0.9), light_light=(0.95, 0.95))


def gpu(node, *kinds, index=0, shards=2, infers=False, borrowed=0, **more):
    tenants = tuple(Tenant(900 + at, kind, infers, 1, borrowed) for at, kind in enumerate(kinds))
    free = shards - len(kinds) - more.get("stranger_shards", 0)
    return Gpu(node, index, "v100", shards, free, tenants, **more)


def queue(*kinds, **more):
    return [Waiting(at, kind, False, 1, NODES, **more) for at, kind in enumerate(kinds)]


def decide(gpus, waiting, known=KNOWN, **terms):
    return steer(gpus, waiting, known, Terms(**terms))


def placed(*arguments, **terms):
    return [(each.job, each.node) for each in decide(*arguments, **terms).placements]


def deferred(*arguments, **terms):
    return {each.job: each.avoided.objection for each in decide(*arguments, **terms).deferrals}


def test_a_better_partner_passes_and_the_placement_says_why():
    (placement,) = decide([gpu("a", "heavy")], queue("heavy", "heavy", "light")).placements
    (partner,) = placement.chosen.partners
    assert (placement.job, placement.node, placement.passes) == (2, "a", (0, 1))
    assert (partner.id, partner.measured) == (900, True)
    assert placement.chosen.summed_speed == pytest.approx(1.8, abs=0.02)
    assert (placement.instead_of.job, placement.instead_of.objection) == (0, "harmful")


def test_slurm_is_left_alone_where_it_chooses_well():
    assert decide([gpu("a", "heavy")], queue("light", "heavy")) == Steering()


def test_slurm_is_left_alone_while_nothing_is_known():
    assert decide([gpu("a", "heavy")], queue("heavy", "light", "other"), {}) == Steering()


def test_a_kind_that_is_never_measured_is_not_explored():
    known = knowing(a_b=(0.7, 0.7), a_a=(0.7, 0.7), b_b=(0.7, 0.7))
    assert decide([gpu("a", "a")], queue("b", "plain", "b"), known) == Steering()


def test_a_partner_that_suits_everyone_is_kept_for_those_that_need_it():
    assert placed([gpu("a", "light")], queue("light", *["heavy"] * 4)) == [(1, "a")]


def test_a_job_goes_to_an_idle_gpu_rather_than_beside_a_busy_job():
    assert placed([gpu("a", "light"), gpu("b")], queue("light"), {}) == [(0, "b")]


def test_a_job_is_not_moved_to_room_that_the_queue_will_fill_anyway():
    assert placed([gpu("a", "light"), gpu("b")], queue(*["light"] * 9)) == []


def test_the_gpu_of_a_node_is_predicted_as_slurm_chooses_it():
    gpus = [gpu("a", "heavy"), gpu("a", index=1)]
    assert deferred(gpus, queue("heavy")) == {0: "harmful"}
    assert decide(gpus, queue("heavy"), least_loaded=True) == Steering()


def test_what_was_measured_on_one_model_says_nothing_of_another():
    assert decide([replace(gpu("a", "heavy"), model="k80")], queue("heavy")) == Steering()


def test_a_node_that_can_take_no_placement_is_kept_from_harm_by_a_deferral():
    arguments = [gpu("a", "heavy", placeable=False)], queue("heavy", "light")
    assert (placed(*arguments), deferred(*arguments)) == ([], {0: "harmful"})


def test_a_job_whose_passes_are_used_up_starts_next():
    assert (
        decide([gpu("a", "heavy")], queue("heavy", "light", passes=3), max_passes=3) == Steering()
    )


def test_a_large_job_that_lacks_room_is_not_passed_for_ever_either():
    large, *small = queue("light", "heavy", "light")
    gpus, large = [gpu("a", "heavy")], replace(large, shards=2)
    assert decide(gpus, [large, *small]).placements[0].passes == (0, 1)
    assert placed(gpus, [replace(large, passes=3), *small], max_passes=3) == []


def test_a_deferral_ends_with_the_longest_wait():
    gpus = [gpu("a", "heavy")]
    assert decide(gpus, queue("heavy", deferred_s=50), max_wait_s=60).deferrals[0].left_s == 10
    assert deferred(gpus, queue("heavy", deferred_s=60), max_wait_s=60) == {}


def test_nobody_is_deferred_if_an_equally_bad_job_would_start_instead():
    assert deferred([gpu("a", "heavy")], queue(*["heavy"] * 50)) == {}


def test_a_harmful_partner_does_not_cost_a_job_its_place_in_a_long_queue():
    gpus = [gpu("a", "heavy", placeable=False)]
    assert deferred(gpus, queue("heavy", *["light"] * 20), max_passes=10) == {}


def test_a_harmful_estimate_defers_only_when_it_is_confident():
    def known(kinds):
        pairs = {(a, b): Measured(0.3, 1) for a in kinds for b in kinds if {a, b} != {"x", "y"}}
        return {"v100": pairs}

    assert deferred([gpu("a", "x")], queue("y"), known("x")) == {}
    (deferral,) = decide([gpu("a", "x")], queue("y"), known("xyzuvw")).deferrals
    assert not deferral.avoided.partners[0].measured


def test_a_latency_budget_is_kept_whichever_job_comes_second():
    known = knowing(serve_train=(0.6, 0.9))
    server = [replace(job, infers=True) for job in queue("serve")]
    assert deferred([gpu("a", "serve", infers=True)], queue("train"), known) == {0: "latency"}
    assert deferred([gpu("a", "train")], server, known) == {0: "latency"}
    assert deferred([gpu("a", "train")], server, known, slowdown=2) == {}


def test_delays_from_several_neighbours_add_up():
    known = knowing(serve_train=(0.75, 0.9), train_train=(0.9, 0.9))
    server = [replace(job, infers=True) for job in queue("serve")]
    assert deferred([gpu("a", "train", shards=4)], server, known) == {}
    (deferral,) = decide([gpu("a", "train", "train", shards=4)], server, known).deferrals
    assert deferral.avoided.speed == pytest.approx(0.6, abs=0.01)


def test_shards_that_a_tenant_leases_are_left_free():
    assert deferred([gpu("a", "light", shards=4, borrowed=3)], queue("light")) == {0: "memory"}
    assert deferred([gpu("a", "light", shards=4, borrowed=2)], queue("light")) == {}


def test_strangers_count_as_a_partner_of_which_nothing_is_known():
    (placement,) = decide([gpu("a", stranger_shards=1), gpu("b")], queue("light")).placements
    assert [partner.id for partner in placement.instead_of.partners] == [None]


def test_an_array_spreads_over_idle_nodes():
    gpus = [gpu(node) for node in "abc"]
    assert placed(gpus, queue("light", count=3)) == [(0, "b"), (0, "c")]


def test_partners_are_nearly_the_best_of_all_assignments():
    chance, ours, best, blind = random.Random(0), 0, 0, 0
    for _ in range(30):
        kinds = "uvwxyz"
        load = {kind: chance.uniform(0.2, 1) for kind in kinds}
        speed = {(a, b): min(1, 1.1 / (load[a] + load[b])) for a in kinds for b in kinds}
        known = {"v100": {pair: Measured(each, 50) for pair, each in speed.items()}}
        gpus = [gpu(node, kind) for node, kind in zip("abc", "uvw", strict=True)]
        waiting = queue(*"xyz" * 2)
        chosen = {node: waiting[job] for job, node in placed(gpus, waiting, known)}
        rest = (job for job in waiting if job not in chosen.values())
        first = [(chosen.get(node) or next(rest)).kind for node in "abc"]
        totals = {
            order: sum(speed[a, b] + speed[b, a] for a, b in zip("uvw", order, strict=True))
            for order in permutations("xyz" * 2, 3)
        }
        fair = [total for order, total in totals.items() if sorted(order) == sorted(first)]
        ours, best, blind = ours + totals[*first], best + max(fair), blind + sum(fair) / len(fair)
    assert ours - blind > 0.5 * (best - blind)


KINDS = st.sampled_from("pqrs")
MODELS = st.sampled_from(["v100", "k80"])


@st.composite
def situations(draw):
    gpus = []
    for node in "abc":
        placeable = draw(st.sampled_from([True, True, True, False]))
        for index in range(draw(st.integers(1, 2))):
            tenant = st.builds(Tenant, st.just(900), KINDS, st.booleans(), st.just(1))
            tenants = tuple(draw(st.lists(tenant, min_size=1, max_size=4)))
            gpus.append(Gpu(node, index, draw(MODELS), 4, 4 - len(tenants), tenants, placeable))
    job = st.builds(
        Waiting,
        id=st.just(0),
        kind=KINDS,
        infers=st.booleans(),
        shards=st.integers(1, 3),
        nodes=st.just(NODES) | st.frozensets(st.sampled_from("abc")),
        model=st.none() | MODELS,
        count=st.integers(1, 3),
        passes=st.integers(0, 3),
        deferred_s=st.sampled_from([0, 30, 60]),
        work_s=st.none() | st.floats(1, 1e6),
    )
    waiting = [replace(each, id=at) for at, each in enumerate(draw(st.lists(job, max_size=12)))]
    pairs = st.dictionaries(
        st.tuples(KINDS, KINDS), st.builds(Measured, st.floats(0, 1), st.just(1))
    )
    terms = Terms(draw(st.sampled_from([0, 3, 4, 50])), 60, least_loaded=draw(st.booleans()))
    return gpus, waiting, draw(st.dictionaries(MODELS, pairs)), terms


@settings(max_examples=80, deadline=None, derandomize=True)
@given(situations())
def test_placements_fit_one_a_node_and_passes_and_deferrals_are_bounded(situation):
    gpus, waiting, _, terms = situation
    steering = steer(*situation)
    assert len({each.node for each in steering.placements}) == len(steering.placements)
    for placement in steering.placements:
        job = waiting[placement.job]
        there = landing([g for g in gpus if g.node == placement.node], job, terms.least_loaded)
        assert there.placeable and there.index == placement.chosen.gpu
        assert placement.node in job.nodes and placement.chosen.objection is None
    starts = Counter(placement.job for placement in steering.placements)
    assert all(times <= waiting[job].count for job, times in starts.items())
    passes = Counter(job for placement in steering.placements for job in placement.passes)
    assert all(waiting[job].passes + more <= terms.max_passes for job, more in passes.items())
    for deferral in steering.deferrals:
        assert deferral.avoided.objection and deferral.job not in starts
        assert 0 < deferral.left_s <= terms.max_wait_s - waiting[deferral.job].deferred_s


@pytest.mark.parametrize("max_passes", [0, 1, 5])
def test_no_job_is_overtaken_more_often_than_the_site_allows(max_passes):
    chance, overtaken = random.Random(max_passes), Counter()
    waiting = queue(*chance.choices(["heavy", "light"], k=60))
    while waiting:
        steering = decide([gpu("a", "heavy")], waiting, max_passes=max_passes, max_wait_s=0)
        job = next((each.job for each in steering.placements), waiting[0].id)
        passed = {job for each in steering.placements for job in each.passes}
        overtaken.update(each.id for each in waiting if each.id < job)
        waiting = [replace(w, passes=w.passes + (w.id in passed)) for w in waiting if w.id != job]
    assert max(overtaken.values(), default=0) == max_passes


def test_a_large_cluster_gets_a_bounded_number_of_requests():
    chance, names = random.Random(0), [f"node{at}" for at in range(500)]
    kinds, anywhere = [str(at) for at in range(150)], frozenset(names)
    known = {"v100": {(a, b): Measured(chance.uniform(0.2, 0.7), 1) for a in kinds for b in kinds}}
    gpus = [gpu(node, chance.choice(kinds), index=at) for node in names for at in range(8)]
    waiting = [Waiting(at, chance.choice(kinds), True, 1, anywhere) for at in range(5000)]
    steering = decide(gpus, waiting, known)
    assert 0 < len(steering.placements) <= 40 and len(steering.deferrals) <= 32
