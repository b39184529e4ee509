"""Which nodes an urgent job is given on real Slurm, and when nobody is evicted for it."""

import re
import time

import pytest

from tests.cluster import IN_ORDER
from tests.support import wait_for

SHARED = {"PartitionName=main": "Nodes=ALL Default=YES"}


def untouched(*jobs):
    return all((job.state, job.restarts) == ("RUNNING", 0) for job in jobs)


def test_idle_nodes_go_to_the_urgent_job_ahead_of_the_queue_and_nobody_is_evicted(start_cluster):
    cluster = start_cluster(slurm_conf=IN_ORDER)
    running = cluster.sleeper()
    # This one is first in the queue, and keeps later jobs off the idle node.
    cluster.sbatch("true", "-N2")
    urgent = cluster.urgent()

    assert "without evicting anyone" in urgent.wait("COMPLETED").why
    assert untouched(running)


def test_nobody_is_evicted_for_a_job_that_cannot_start_anyway(start_cluster):
    main = "Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE MaxTime=60 MaxNodes=2"
    cluster = start_cluster(3, slurm_conf={"PartitionName=main": main, "Licenses": "solver:1"})
    running = [cluster.sleeper("-N2"), cluster.sleeper("--licenses=solver:1", "--no-requeue")]

    def check(flag, reason):
        urgent = cluster.urgent(flag)
        wait_for(lambda: re.search(reason, cluster.story(urgent.id)), reason)
        assert untouched(*running), flag
        assert cluster.reservations() == [], flag
        cluster.out("scancel", urgent.id)

    check("--hold", "it is held")
    check("--begin=now+1hour", "its begin time has not come")
    check("--dependency=afterok:1", "it waits for a dependency")
    check("--time=3:00:00", "PartitionTimeLimit")
    check("--licenses=solver:1", "licence solver|Licenses")
    check("-N3", "PartitionNodeLimit")


@pytest.mark.lasts(20)
def test_deadline_counts_from_becoming_eligible(cluster):
    victim = cluster.counter("-N2")
    urgent = cluster.urgent("--hold", within="25s").wait_why("it is held")
    wait_for(lambda: cluster.reported(victim.id).unsaved_seconds > 18, "its time to seem short")
    cluster.out("scontrol", "release", urgent.id)

    assert "before its deadline" in urgent.wait("COMPLETED").wait_why("started on").why
    assert "lost no work" in victim.log


def test_job_gets_only_nodes_that_it_can_use(start_cluster):
    nodes = {f"NodeName=n{n}": "Features=fast" for n in (2, 3, 4, 5)}
    cluster = start_cluster(6, slurm_conf={**nodes, "NodeName=n6": "Features=fast,big"})
    # The oldest, and so the dearest, is the only one that will do.
    running = {node: cluster.sleeper("-w", node) for node in ("n5", "n1", "n2", "n3", "n4", "n6")}
    cluster.out("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    cluster.out(
        *("scontrol", "create", "reservation", "ReservationName=repair", "StartTime=now+600"),
        *("Duration=60", "Nodes=n3,n6", "Users=root", "Flags=MAINT,IGNORE_JOBS"),
    )
    urgent = cluster.urgent("--constraint=fast", "--exclude=n4", "--time=30")

    assert urgent.wait("COMPLETED").field("NodeList") == "n5"
    assert [node for node, job in running.items() if job.restarts] == ["n5"]


def test_job_that_fits_beside_another_evicts_nobody(start_cluster):
    cluster = start_cluster(1, slurm_conf=SHARED)
    running = cluster.sleeper("-c2")
    cluster.sbatch("true", "-c4")

    cluster.urgent("-c2").wait("COMPLETED")
    assert untouched(running)


def test_every_job_on_a_shared_node_makes_way_for_an_exclusive_one(start_cluster):
    cluster = start_cluster(1, slurm_conf=SHARED)
    saver, plain = cluster.counter("-c1"), cluster.sleeper("-c1")

    cluster.urgent("--exclusive").wait("COMPLETED")
    assert (saver.restarts, plain.restarts) == (1, 1)
    assert "lost no work" in saver.log


@pytest.mark.one_release
def test_deadline_that_cannot_be_met_is_said_at_once_and_the_job_starts_when_it_can(start_cluster):
    cluster = start_cluster(site={"victims": {"min_run_time": "12s"}})
    victim = cluster.sleeper("-N2")
    urgent = cluster.urgent(within="1s").wait_why("its deadline cannot be met")

    assert cluster.json("status")["urgent"][0]["state"] == "late"
    assert untouched(victim)
    assert f"job {victim.id} is protected: it has run for less than 12 s" in urgent.why
    assert "after its deadline" in urgent.wait("COMPLETED").wait_why("started on").why


def test_someone_at_a_terminal_is_told_that_the_deadline_cannot_be_met(start_cluster):
    cluster = start_cluster(site={"victims": {"partitions": []}})
    cluster.sleeper("-N2")
    with cluster.spawn("srun", "--urgent=1m", "true") as srun:
        try:
            assert any("its partition is not preemptible" in line for line in srun.stdout)
        finally:
            srun.terminate()


@pytest.mark.one_release
def test_cap_on_evictions_protects_a_job_across_a_planner_restart(start_cluster):
    cluster = start_cluster(1, site={"victims": {"max_evictions": 1}})
    victim = cluster.counter()
    cluster.urgent().wait("COMPLETED")
    victim.wait_log("starts at", 2)
    cluster.restart("planner")

    cluster.urgent().wait_why("cap of 1 evictions")
    assert victim.restarts == 1


@pytest.mark.one_release
def test_users_urgent_jobs_together_stay_within_the_sites_node_limit(start_cluster):
    cluster = start_cluster(site={"urgent": [{"users": ["*"], "max_nodes": 1}]})
    victims = [cluster.sleeper(), cluster.sleeper()]
    cluster.urgent(script="exec sleep 300").wait("RUNNING")

    cluster.urgent().wait_why("other urgent jobs hold 1, and the site allows 1")
    assert sorted(victim.restarts for victim in victims) == [0, 1]


def test_urgent_job_over_its_users_limit_neither_preempts_nor_is_shielded(start_cluster):
    cluster = start_cluster(site={"urgent": [{"users": ["*"], "max_nodes": 1}]})
    # Submit cannot know how many nodes these take; the planner can.
    squatter = cluster.urgent("-n8", script="exec sleep 300").wait("RUNNING")
    assert "it may be a victim" in squatter.why
    cluster.out("scancel", squatter.id)
    running = cluster.sleeper("-N2")

    cluster.urgent("-n8").wait_why("it needs 2 or more nodes")
    assert untouched(running)


@pytest.mark.parametrize("flags", [[], ["--ntasks-per-core=1"], ["--mem-per-cpu=3000"]])
def test_job_with_a_range_of_nodes_evicts_only_for_its_minimum(start_cluster, flags):
    cluster = start_cluster(3)
    running = [cluster.sleeper() for _ in range(3)]

    cluster.urgent("-N1-3", "-n3", *flags).wait("COMPLETED")
    assert sorted(job.restarts for job in running) == [0, 0, 1]


def test_job_takes_small_nodes_or_a_large_one_as_its_request_allows(start_cluster):
    large = {"NodeName=n1": "CPUs=8 Sockets=1 CoresPerSocket=8"}
    cluster = start_cluster(3, slurm_conf=large, site={"victims": {"may_cancel": False}})
    cluster.sleeper("-wn1", "--no-requeue")
    small = cluster.sleeper("-N2")

    for flags in (["--cores-per-socket=4"], ["-N1", "-n8"]):
        cluster.out("scancel", cluster.urgent(*flags).wait_why("only 0 can be freed").id)
    assert untouched(small)
    assert cluster.urgent("-n8").wait("COMPLETED").field("NodeList") == "n[2-3]"


@pytest.mark.parametrize("rule", ["MaxNodes=1", "AllowAccounts=other", "DenyAccounts=mine"])
def test_nobody_is_evicted_in_a_listed_partition_that_would_not_take_the_job(start_cluster, rule):
    partitions = {"PartitionName=a": f"Nodes=n[1-2] {rule}", "PartitionName=b": "Nodes=n[3-4]"}
    cluster = start_cluster(4, slurm_conf=partitions)
    dear, cheap = cluster.sleeper("-wn[3-4]"), cluster.sleeper("-wn[1-2]")

    cluster.urgent("-N2", "-pa,b", "--account=mine").wait("COMPLETED")
    assert (dear.restarts, cheap.restarts) == (1, 0)


def test_job_that_starts_ahead_of_a_waiting_urgent_job_gains_no_protection(start_cluster):
    cluster = start_cluster(site={"victims": {"min_run_time": "1h"}})
    blocker = cluster.sleeper("-N2")
    older = cluster.sbatch("exec sleep 300", "-N2")
    urgent = cluster.urgent("-N2").wait_why("cannot be met")
    wait_for(lambda: time.time() > urgent.submitted_at + 3, "Slurm's clock to move on")
    cluster.sandbox.kill("planner")
    cluster.out("scancel", blocker.id)
    older.wait("RUNNING")
    cluster.restart("planner")

    urgent.wait("COMPLETED")
    assert older.restarts == 1


@pytest.mark.lasts(20)
def test_node_stuck_in_its_epilog_is_given_up_for_another(start_cluster, public_folder):
    epilog = public_folder / "epilog"
    epilog.write_text('#!/bin/sh\n[ "$SLURM_JOB_ID" != 1 ] || exec sleep 300\n')
    epilog.chmod(0o755)
    cluster = start_cluster(slurm_conf={"Epilog": str(epilog)})
    stuck, running = cluster.sleeper(), cluster.sleeper()
    cluster.out("scancel", stuck.id)

    cluster.urgent().wait("COMPLETED")
    assert (stuck.state, running.restarts) == ("COMPLETING", 1)


@pytest.mark.lasts(20)
def test_powered_down_node_is_woken_if_there_is_time_and_nobody_is_evicted(start_cluster):
    saving = {"SuspendProgram": "/bin/true", "ResumeProgram": "/bin/true", "SuspendTime": "9999"}
    cluster = start_cluster(slurm_conf=saving | {"SuspendTimeout": "1", "ResumeTimeout": "300"})
    cluster.sleeper("-wn1")
    cluster.out("scontrol", "update", "NodeName=n2", "State=POWER_DOWN")
    wait_for(lambda: "idle~" in cluster.node_states(), "n2 to power down")

    assert cluster.json("plan", "--nodes=1", "--within=10m")["nodes"] == ["n2"]
    assert cluster.json("plan", "--nodes=1", "--within=1m")["nodes"] == ["n1"]


@pytest.mark.one_release
def test_crowd_of_urgent_jobs_that_must_wait_costs_few_queries(start_cluster):
    cluster = start_cluster(1, site={"victims": {"partitions": []}})
    cluster.sleeper()
    cluster.sandbox.kill("planner")
    crowd = [cluster.urgent() for _ in range(40)]
    cluster.out("sdiag", "--reset")
    cluster.restart("planner")

    crowd[-1].wait_why("it waits behind 8 urgent jobs")
    crowd[7].wait_why("cannot be met")
    plans = re.search(r"REQUEST_NODE_INFO .* count:(\d+)", cluster.out("sdiag"))
    assert 8 <= int(plans[1]) < 40


def test_victim_that_stops_being_requeueable_is_replaced_at_once(start_cluster):
    cluster = start_cluster(site={"victims": {"may_cancel": False}})
    jobs = [cluster.counter(), cluster.counter()]
    for job in jobs:
        job.touch("deaf")
    urgent = cluster.urgent(within="5m")
    (dodger,) = wait_for(lambda: [job for job in jobs if "notice" in job.log], "a notice")
    (other,) = [job for job in jobs if job is not dodger]
    cluster.out("scontrol", "update", f"JobId={dodger.id}", "Requeue=0")
    other.remove("deaf")

    assert cluster.delay_of(urgent) < 60
    assert "lost no work" in other.log


def test_rule_by_account_gives_no_right_where_slurm_does_not_enforce_accounts(start_cluster):
    cluster = start_cluster(site={"urgent": [{"accounts": ["beamline"], "max_nodes": 2}]})
    running = cluster.sleeper("-N2")

    cluster.urgent("--account=beamline").wait_why("it may not preempt")
    assert untouched(running)
    assert "AccountingStorageEnforce" in cluster.json("status")["problems"][0]


@pytest.mark.one_release
def test_observe_mode_explains_and_does_nothing(start_cluster):
    cluster = start_cluster(site={"preemption": {"mode": "observe"}})
    running = cluster.sleeper("-N2")

    cluster.urgent().wait_why(f"nothing is done; plan: free n1 by evicting {running.id} (kill)")
    assert untouched(running)
    assert cluster.reservations() == []


def test_node_lost_while_victims_save_leads_to_a_new_plan_not_a_wasted_eviction(cluster):
    dear = cluster.sleeper()
    wait_for(lambda: cluster.json("plan", "--nodes=2", "--within=0")["loss"] > 3, "it to age")
    cheap = cluster.counter()
    cheap.touch("deaf")
    urgent = cluster.urgent(within="5m")
    cheap.wait_log("notice preemption")
    cluster.out("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    cheap.remove("deaf")

    assert "it can no longer use n2" in urgent.wait("COMPLETED").why
    assert (cheap.restarts, dear.restarts) == (0, 1)
    cheap.wait_more_steps()


@pytest.mark.one_release
def test_plan_shows_delay_against_loss_and_evicts_nobody(cluster):
    job = cluster.counter("-N2")
    job.save()
    wait_for(lambda: cluster.reported(job.id).unsaved_seconds > 3, "a save to be worth it")

    quote = cluster.json("plan", "--nodes=2", "--within=1m")
    assert [(victim["id"], victim["action"]) for victim in quote["victims"]] == [(job.id, "save")]
    at_once, later = quote["curve"]
    assert at_once["deadline"] < later["deadline"] <= 60
    assert at_once["loss"] > later["loss"] == quote["loss"]
    assert "Delay against loss" in cluster.out("moorage", "plan", "--nodes=2", "--within=1m")
    assert cluster.run("moorage", "plan", "--nodes=3", "--within=1m").returncode == 1
    for bad in (["--within=5x"], ["--within=1m", "--partition=nope"]):
        assert cluster.run("moorage", "plan", "--nodes=1", *bad).returncode == 2
    assert cluster.run("moorage", "why", "999").returncode == 2
    assert untouched(job)


def test_job_names_cannot_forge_fields_or_reach_the_terminal(cluster):
    name = "x\n2|RUNNING|\x1b[31m moorage/1:urgent=1 \udcff"
    victim = cluster.sleeper("-N2", f"--job-name={name}", f"--comment={name}", "--account=a\nb")

    cluster.urgent().wait("COMPLETED")
    assert victim.restarts == 1
    assert "\x1b" not in cluster.out("moorage", "status") + cluster.daemon_log("planner")


def test_tasks_are_spread_unevenly_over_a_large_and_a_small_node(start_cluster):
    cluster = start_cluster(3, slurm_conf={"NodeName=n1": "CPUs=8 Sockets=1 CoresPerSocket=8"})
    running = [cluster.sleeper("-w", node) for node in ("n1", "n2", "n3")]

    cluster.urgent("-N2", "-n12").wait("COMPLETED")
    assert (running[0].restarts, sum(job.restarts for job in running)) == (1, 2)


def test_constraint_in_brackets_gets_nodes_that_share_one_feature(start_cluster):
    features = {f"NodeName=n{n}": f"Features={rack}" for n, rack in enumerate("aabb", 1)}
    cluster = start_cluster(4, slurm_conf=features)
    running = [cluster.sleeper("-w", node) for node in ("n1", "n3")]

    assert cluster.urgent("-N2", "-C[a|b]").wait("COMPLETED").field("NodeList") in (
        "n[1-2]",
        "n[3-4]",
    )
    assert sum(job.restarts for job in running) == 1


def test_of_equal_plans_the_one_on_fewer_switches_is_taken(start_cluster):
    tree = "SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[3-5]\nSwitchName=top Switches=a,b\n"
    conf = {"TopologyPlugin": "topology/tree"}
    cluster = start_cluster(5, slurm_conf=conf, etc={"topology.conf": tree})
    assert cluster.json("plan", "--nodes=3", "--within=1m")["nodes"] == ["n3", "n4", "n5"]

    def start_in_one_second():
        """So that each costs the same."""
        cluster.out("scontrol", "update", "PartitionName=main", "State=DOWN")
        cluster.out("scancel", "--partition=main")
        wait_for(lambda: not cluster.out("squeue", "-h"), "an empty queue")
        jobs = [cluster.sbatch("exec sleep 300", f"-wn{number}") for number in range(2, 6)]
        cluster.out("scontrol", "update", "PartitionName=main", "State=UP")
        return len({job.wait("RUNNING").field("StartTime") for job in jobs}) == 1

    wait_for(start_in_one_second, "equal jobs")
    assert cluster.urgent("-N2").wait("COMPLETED").field("NodeList") == "n[1-2]"
    wide = cluster.urgent("-N4", "--switches=1").wait("COMPLETED")
    assert "(on 2 switches)" in wide.why
