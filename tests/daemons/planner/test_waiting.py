"""Time in a plan, on real Slurm: jobs that end by themselves, later reservations, priced delay."""

import time

import pytest

from tests.support import wait_for

UNTIL_STOPPED = "echo up; until [ -e stop ]; do sleep 0.1; done"


def ending(cluster, *flags):
    return cluster.sbatch(UNTIL_STOPPED, "--time=2", *flags).wait_log("up")


def end_in(cluster, job, seconds):
    cluster.out("scontrol", "update", f"JobId={job.id}", f"EndTime=now+{seconds}")


def test_job_that_ends_in_time_is_awaited_and_nobody_is_evicted(cluster):
    short, long = ending(cluster), cluster.sleeper()
    rival = cluster.sbatch("exec sleep 300")
    quotes = [cluster.json("plan", "--nodes=1", "--within", within) for within in ("1m", "5m")]
    assert [(len(each["victims"]), each["awaited"]) for each in quotes] == [
        (1, []),
        (0, [short.id]),
    ]
    assert [point["loss"] > 0 for point in quotes[1]["curve"]] == [True, False]

    urgent = cluster.urgent(within="5m").wait_why(f"it starts once job {short.id} has ended")
    assert "it is left to end by itself" in short.why
    cluster.restart("planner")
    assert cluster.json("status")["urgent"][0]["state"] == "waiting"
    short.finish()

    assert urgent.wait("COMPLETED").field("EndTime") <= rival.wait("RUNNING").field("StartTime")
    assert (short.restarts, long.restarts) == (0, 0)


def test_victim_works_on_until_the_awaited_job_has_ended(cluster):
    short, saver = ending(cluster), cluster.counter()
    urgent = cluster.urgent("-N2", within="5m").wait_why("it starts once")
    saver.wait_more_steps()
    assert "notice" not in saver.log
    short.finish()

    urgent.wait("COMPLETED")
    assert (short.restarts, saver.restarts) == (0, 1)
    assert "lost no work" in saver.log


def test_node_that_comes_free_during_the_wait_spares_the_victim(start_cluster):
    cluster = start_cluster(3)
    # It is slow to leave, as after an epilog, so Slurm cannot start the urgent job first.
    short = cluster.sbatch("trap '' TERM; echo up; sleep 300", "--time=2").wait_log("up")
    others = [cluster.sleeper(), cluster.sleeper()]
    urgent = cluster.urgent("-N2", within="5m").wait_why("it starts once")
    victim, spare = sorted(others, key=lambda job: f"evicting {job.id} " not in urgent.why)
    cluster.out("scancel", spare.id)
    spare.wait("CANCELLED")
    cluster.out("scancel", short.id)

    assert "its reservation is moved" in urgent.wait("COMPLETED").why
    assert "undone" not in urgent.why
    assert victim.restarts == 0


def test_waiting_job_gives_way_to_an_earlier_deadline_and_to_no_later_one(cluster):
    short = ending(cluster)
    patient = cluster.urgent("-N2", within="5m").wait_why("it starts once")
    later = cluster.urgent(within="10m").wait_why("not reserved")
    assert "undone" not in patient.why
    cluster.out("scancel", later.id)
    assert cluster.json("plan", "--nodes=1", "--within=30s")["feasible"]

    cluster.urgent(within="30s").wait("COMPLETED", timeout_s=30)
    assert "an earlier deadline needs its nodes" in patient.why
    short.finish()
    patient.wait("COMPLETED")
    assert short.restarts == 0


@pytest.mark.lasts(30)
def test_protected_job_is_awaited_until_slurm_stops_it_at_its_limit(start_cluster):
    cluster = start_cluster(site={"victims": {"may_cancel": False}})
    kept, saver = ending(cluster, "--no-requeue"), cluster.counter()
    end_in(cluster, kept, 2)

    urgent = cluster.urgent("-N2", within="50s").wait("COMPLETED")
    assert "before its deadline" in urgent.wait_why("started on").why
    assert (kept.state, saver.restarts) == ("TIMEOUT", 1)
    assert "lost no work" in saver.log


def test_awaited_job_whose_limit_is_raised_is_planned_round(cluster):
    short = ending(cluster)
    wait_for(lambda: cluster.json("plan", "--nodes=2", "--within=0")["loss"] > 3, "it to age")
    young = cluster.sleeper()
    urgent = cluster.urgent(within="5m").wait_why("it starts once")
    cluster.out("scontrol", "update", f"JobId={short.id}", "TimeLimit=60")

    assert f"job {short.id} does not end in time" in urgent.wait("COMPLETED").why
    assert (short.restarts, young.restarts) == (0, 1)


@pytest.mark.one_release
def test_price_on_delay_turns_a_wait_and_a_save_into_kills(start_cluster):
    cluster = start_cluster(site={"preemption": {"delay_price": 1000}})
    short, saver = ending(cluster), cluster.counter()

    cluster.urgent("-N2", within="5m").wait("COMPLETED")
    assert (short.restarts, saver.restarts) == (1, 1)
    assert "not asked to save" in saver.why


def test_saves_are_cut_off_in_time_for_the_job_to_end_before_a_later_reservation(cluster):
    victim = cluster.counter("-N2")
    victim.touch("deaf")
    cluster.out(
        *("scontrol", "create", "reservation", "ReservationName=repair", "StartTime=now+322"),
        *("Duration=60", "Nodes=ALL", "Users=root", "Flags=MAINT,IGNORE_JOBS"),
    )
    reserved_at = time.time()

    # By its deadline alone, the deaf victim would have had it wait until it could not start.
    urgent = cluster.urgent("--time=5", within="5m").wait("COMPLETED")
    assert urgent.submitted_at + cluster.delay_of(urgent) < reserved_at + 22
    assert "it did not save by" in victim.why
