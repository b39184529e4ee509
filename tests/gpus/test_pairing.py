"""Turns and steering on real Slurm. The jobs' steps, and how they slow each other, are made up."""

import json
import re
import shutil
from pathlib import Path

import pytest

from moorage.daemons.planner.gpus.knowledge import Knowledge
from tests.daemons.admin import audit, metric, serve_metrics
from tests.gpus.stand_in import MODEL, stepper, tenant, wait_tenant
from tests.support import wait_for

PAIRING = {"mode": "enforce", "turn": "1s"}
SAMPLE = Path(__file__).with_name("pairs-1.json")
# Slurm's own intervals: no start may depend on a pass each second.
STOCK = {"SchedulerParameters": "sched_interval=60,bf_interval=30"}


def kind(name, role="train"):
    return f"root/{role}/4096M/{name}"


def known(cluster):
    path = cluster.sandbox.folder / "state/planner/pairs.json"
    rows = json.loads(path.read_text())["models"]["a100"] if path.exists() else []
    return {(job, beside): speed for job, beside, speed, _ in rows}


def teach(cluster):
    """`loud` and `loud` do 0.4 together, and `quiet` with either 1.8 or more."""
    cluster.sandbox.kill("planner")
    shutil.copy(SAMPLE, cluster.sandbox.folder / "state/planner/pairs.json")
    cluster.sandbox.start("planner")
    cluster.wait_planner()


def named(cluster, name, *flags):
    return cluster.sbatch("occupy $SLURM_JOB_ID 100", "--gpu-mem=4G", f"-J{name}", *flags)


def test_pairs_of_format_1_open(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "pairs.json")
    measured = Knowledge(tmp_path).models["a100"][kind("loud"), kind("loud")]
    assert (measured.speed, measured.count) == (0.2, 2)


def test_a_meeting_counts_once_and_with_its_latest_speed(tmp_path):
    def stored():
        measured = Knowledge(tmp_path).models["a100"]["a", "b"]
        return round(measured.speed, 3), measured.count

    knowledge = Knowledge(tmp_path)
    knowledge.add([((1, 0, 2), "a100", "a", "b", 0.4)], {1})
    for speed, expected in [(0.9, 0.65), (0.9, 0.65), (0.2, 0.3), (0.23, 0.3), (0.26, 0.33)]:
        knowledge.add([((3, 0, 4), "a100", "a", "b", speed)], {3})
        assert stored() == (expected, 2)


@pytest.mark.lasts(40)
def test_harmful_pair_takes_turns_is_learned_and_the_next_job_is_steered_away(gpu_cluster):
    cluster = gpu_cluster([MODEL], [MODEL], pairing=PAIRING, slurm_conf=STOCK)
    serve_metrics(cluster)
    pair = [stepper(cluster, "-Jloud", "-wn1", words="--noise=6") for _ in range(2)]
    for job in pair:
        job.wait_log("this job takes turns of 1 s with job")
        wait_tenant(cluster, job, lambda _, gpu: gpu.verdict == "turns", "to take turns")
        job.wait_more_steps()
    assert "take turns (together their speeds add up to 0." in wait_for(
        lambda: "take turns" in (said := pair[0].why) and said, "the reason"
    )
    wait_for(lambda: metric(cluster, "gpu_tenant_paused") == 1, "one of the two to be paused")
    wait_for(lambda: known(cluster).get((kind("loud"),) * 2, 1) < 0.45, "the pair to be known")
    assert " for its turns; next time" in pair[1].finish().log

    # Slurm packs, and would take the half of n1 that is now free.
    third = named(cluster, "loud").wait_log("occupying")
    assert third.field("NodeList") == "n2"
    reason = f"as Slurm would have it, it runs beside job {pair[0].id} on n1, where speeds add up"
    assert reason in third.why and "(measured), which is less than taking turns" in third.why
    wait_for(lambda: not cluster.reservations() and third.field("Reservation") == "(null)", "it")


@pytest.mark.one_release
@pytest.mark.lasts(40)
def test_good_pair_runs_together_and_training_yields_to_inference_but_can_save(gpu_cluster):
    cluster = gpu_cluster([MODEL, MODEL], pairing=PAIRING | {"slowdown": 3})
    good = [stepper(cluster, "-Jquiet").wait_log("step 1\n") for _ in range(2)]
    server = stepper(cluster, "--gpu-role=infer").wait_log("step 1\n")
    trainer = stepper(cluster, "--ckpt-dir=ckpt", words="--noise=12 --saves")
    wait_tenant(cluster, good[0], lambda _, g: g.verdict == "together" and g.summed_speed, "a sum")
    wait_for(lambda: known(cluster).get((kind("quiet"),) * 2, 0) > 0.6, "the pair to be known")

    trainer.wait_log(f"pauses most of the time while job {server.id} is busy")
    wait_tenant(cluster, trainer, lambda job, _: job.state == "paused", "to be paused")
    began = len(server.steps())
    wait_for(lambda: len(server.steps()) > began + 300, "300 requests")
    slowed = re.findall(r"^slowed (\d+)$", server.log, re.M)
    assert slowed and sum(began < int(step) <= began + 300 for step in slowed) <= 15
    assert cluster.json("rehearse", trainer.id)["durable_seconds"] < 20
    server.finish()
    trainer.wait_more_steps()
    assert tenant(cluster, trainer)[1].index == 1


@pytest.mark.lasts(40)
def test_job_that_suits_the_tenant_follows_a_leaver_and_nobody_is_passed_for_ever(gpu_cluster):
    cluster = gpu_cluster(pairing=PAIRING | {"max_passes": 2}, slurm_conf=STOCK)
    teach(cluster)
    named(cluster, "loud").wait_log("occupying")
    leaver = named(cluster, "quiet").wait_log("occupying")
    loud = named(cluster, "loud")
    single = named(cluster, "quiet")
    array = named(cluster, "quiet", "--array=1-3", "--output=slurm-%A.out")
    # A job that is held at submit would start on an idle GPU only after the planner's word.
    wait_for(lambda: len(audit(cluster, action="release")) >= 5, "all to have been seen")

    leaver.finish()
    assert "steered, ahead of 1 job: it runs beside job 1" in single.wait_log("occupying").why
    single.finish()
    array.wait_log("occupying")
    assert "steered, ahead of 1 job" in cluster.story(f"{array.id}_1")
    assert loud.state == "PENDING"
    wait_for(lambda: not cluster.reservations(), "the placement to end")
    cluster.out("scancel", f"{array.id}_1")
    loud.wait_log("occupying")
    assert not cluster.reservations() and not audit(cluster, outcome="failed")


@pytest.mark.lasts(40)
def test_job_with_only_a_bad_partner_waits_but_not_beyond_the_planners_life(gpu_cluster):
    site = {"pairing": PAIRING | {"max_wait": "1h"}, "planner": {"poll": "1s"}}
    cluster = gpu_cluster(**site)
    teach(cluster)
    named(cluster, "loud").wait_log("occupying")
    loud = named(cluster, "loud").wait_why("kept waiting for a better place")
    quiet = named(cluster, "quiet").wait_log("occupying")
    assert loud.state == "PENDING"
    later = named(cluster, "quiet", "--begin=now+1hour")
    before = cluster.daemon_log("planner").count('"defer"')
    quiet.finish()
    wait_for(lambda: loud.field("Reason") == "BeginTime", "it to be deferred again")
    assert before and loud.state == "PENDING"

    cluster.sandbox.kill("planner")
    loud.wait_log("occupying")
    assert later.field("Reason") == "BeginTime"
