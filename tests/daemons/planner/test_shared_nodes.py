"""Urgent jobs that need a part of a node, or a GPU, on real Slurm. No GPU here is real."""

import os

import pytest

from tests.cluster import IN_ORDER
from tests.daemons.admin import audit
from tests.support import require

SHARED = {
    "PartitionName=main": "Nodes=ALL Default=YES",
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": "100",
}
# Slurm needs a device file for each GPU, and never opens it.
GPUS = "Name=gpu Type=a100 File=/dev/null\nName=gpu Type=t4 File=/dev/zero\n"


def evicted(*jobs):
    return [job for job in jobs if job.restarts]


def gpu_cluster(start_cluster, nodes, shards=False):
    gres = "Gres=gpu:a100:1,gpu:t4:1" + ",shard:8" * shards
    lines = {f"NodeName=n{n}": gres for n in range(1, nodes + 1)}
    conf = {**SHARED, "GresTypes": "gpu,shard", **lines}
    etc = {"gres.conf": GPUS + "Name=shard Count=8\n" * shards}
    return start_cluster(nodes, slurm_conf=conf, etc=etc)


def test_job_that_needs_one_core_evicts_only_the_cheapest_job_of_the_node(start_cluster):
    cluster = start_cluster(1, slurm_conf=SHARED)
    large, small = cluster.sleeper("-c3"), cluster.sleeper("-c1")
    assert "75% of 1 node" in large.why

    cluster.urgent("-c1").wait("COMPLETED")
    assert evicted(large, small) == [small]
    assert f"Passed over: job {large.id}" in small.why


@pytest.mark.parametrize("asked", ["--mem=1000", "--mem-per-cpu=1000"])
def test_job_short_of_memory_evicts_the_one_that_holds_it(start_cluster, asked):
    # Without what the node keeps back, the urgent job would seem to fit.
    cluster = start_cluster(1, slurm_conf={**SHARED, "NodeName=n1": "MemSpecLimit=1000"})
    heavy, light = cluster.sleeper("--mem=2500"), cluster.sleeper("--mem=100")

    cluster.urgent(asked).wait("COMPLETED")
    assert evicted(heavy, light) == [heavy]


def test_job_that_slurm_widens_for_its_memory_evicts_only_for_those_cpus(start_cluster):
    capped = {"PartitionName=main": "Nodes=ALL Default=YES MaxMemPerCPU=1000"}
    cluster = start_cluster(1, slurm_conf=SHARED | capped)
    running = [cluster.sleeper() for _ in range(4)]

    cluster.urgent("--mem-per-cpu=2000").wait("COMPLETED")
    assert len(evicted(*running)) == 2


def test_job_in_two_partitions_has_the_default_memory_of_each(start_cluster):
    parts = {
        "PartitionName=main": "Nodes=n1 Default=YES",
        "PartitionName=fat": "Nodes=n2 DefMemPerCPU=3000",
    }
    site = {"victims": {"partitions": ["main"]}}
    cluster = start_cluster(2, slurm_conf=SHARED | parts, site=site)
    heavy, light = cluster.sleeper("--mem=3000", "-c3"), cluster.sleeper()
    cluster.sleeper("-pfat")

    def victims(*flags):
        held = cluster.sbatch("true", "-H", *flags)
        quote = cluster.json("plan", "--job", held.id, "--within=1m")
        return [victim["id"] for victim in quote["victims"]]

    assert victims("-pmain,fat") == victims("-pfat,main") == [light.id]
    assert victims("-pmain,fat", "--mem-per-cpu=2000") == [heavy.id]
    assert victims("-pmain,fat", "--mem-per-cpu=500") == []
    assert "undone" not in cluster.urgent("-pmain,fat").wait("COMPLETED").why
    assert evicted(heavy, light) == [light]


def test_wide_job_is_paid_for_once_and_its_neighbours_are_left(start_cluster):
    cluster = start_cluster(3, slurm_conf=SHARED)
    others = [cluster.sleeper("-c3", "-w", node) for node in ("n1", "n2", "n3")]
    wide = cluster.counter("-N3")

    urgent = cluster.urgent("-N3").wait("COMPLETED")
    assert evicted(wide, *others) == [wide]
    assert "lost no work" in wide.log
    assert "gap" not in urgent.why


def test_tasks_are_spread_unevenly_round_a_protected_job(start_cluster):
    cluster = start_cluster(2, slurm_conf=SHARED, site={"victims": {"may_cancel": False}})
    kept = cluster.sleeper("-c2", "-wn1", "--no-requeue")
    # Slurm gives it one CPU on n1 and four on n2.
    filler = cluster.sleeper("-c1", "-wn1")
    wide = cluster.sleeper("-n5", "-N2")

    cluster.out("scancel", cluster.urgent("-n7").wait_why("have no room for its tasks").id)
    assert cluster.urgent("-N2", "-n5").wait("COMPLETED").field("NodeList") == "n[1-2]"
    assert evicted(kept, filler, wide) == [wide]


@pytest.mark.parametrize("node", ["CPUs=8", "CPUs=4"], ids=["threads", "cores"])
def test_hardware_threads_are_given_out_by_the_core(start_cluster, node):
    line = f"{node} Sockets=1 CoresPerSocket=4 ThreadsPerCore=2"
    cluster = start_cluster(1, slurm_conf={**SHARED, "NodeName=n1": line})
    running = [cluster.sleeper("-c1") for _ in range(4)]

    cluster.urgent("-c3").wait("COMPLETED")
    assert len(evicted(*running)) == (2 if node == "CPUs=8" else 3)


def test_lone_cpu_is_not_counted_on_beside_a_node_with_wider_cores(start_cluster):
    threaded = {"NodeName=n1": "CPUs=8 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2"}
    cluster = start_cluster(2, slurm_conf=SHARED | threaded)
    running = cluster.sleeper("-wn2", "-c3")

    assert "undone" not in cluster.urgent("-N2", "-n8").wait("COMPLETED").why
    assert evicted(running)


def test_job_that_needs_a_gpu_evicts_one_that_has_that_kind(start_cluster):
    cluster = gpu_cluster(start_cluster, 1)
    t4 = cluster.sleeper("--gres=gpu:t4:1")
    # It names no kind, and gets the one that is left.
    a100, plain = cluster.sleeper("--gpus=1"), cluster.sleeper()
    assert "50% of 1 node" in a100.why

    cluster.urgent("--gres=gpu:a100:1").wait("COMPLETED")
    assert evicted(t4, a100, plain) == [a100]


@pytest.mark.parametrize("flags", [["--gpus=3"], ["-n3", "--gpus-per-task=1"]])
def test_gpus_are_gathered_unevenly_from_several_nodes(start_cluster, flags):
    cluster = gpu_cluster(start_cluster, 2)
    running = [cluster.sleeper("--gpus=1", "-w", node) for node in ("n1", "n1", "n2", "n2")]

    cluster.urgent(*flags).wait("COMPLETED")
    assert len(evicted(*running)) == 3


def test_cpus_and_memory_for_each_gpu_are_freed_too(start_cluster):
    cluster = gpu_cluster(start_cluster, 1)
    cpus, memory = cluster.sleeper("-c2"), cluster.sleeper("--mem=3000")
    held = [
        cluster.sbatch("true", "-H", "--gpus=1", flag)
        for flag in (
            "--cpus-per-gpu=3",
            "--mem-per-gpu=2G",
            "--ntasks-per-gpu=3",
            "--gres-flags=enforce-binding",
        )
    ]

    quotes = [cluster.json("plan", "--job", job.id, "--within=1m") for job in held]
    assert [sorted(victim["id"] for victim in each["victims"]) for each in quotes] == [
        [cpus.id],
        [memory.id],
        [cpus.id, memory.id],
        [cpus.id, memory.id],
    ]
    assert cluster.run("moorage", "plan", "--job", cpus.id, "--within=1m").returncode == 2
    cluster.urgent("--gpus=1", "--cpus-per-gpu=3", "--mem-per-gpu=2G").wait("COMPLETED")
    assert evicted(cpus, memory) == [cpus, memory]


def test_job_short_of_a_counted_resource_evicts_the_one_that_holds_it(start_cluster):
    scratch = {"GresTypes": "scratch", "NodeName=n1": "Gres=scratch:100G"}
    cluster = start_cluster(1, slurm_conf=SHARED | scratch)
    large, small = cluster.sleeper("--gres=scratch:80G"), cluster.sleeper("--gres=scratch:1G")

    cluster.urgent("--gres=scratch:50G").wait("COMPLETED")
    assert evicted(large, small) == [large]


def test_partitions_cap_on_a_nodes_cpus_counts_only_its_own_jobs(start_cluster):
    capped = {"PartitionName=capped": "Nodes=ALL MaxCPUsPerNode=2"}
    site = {"victims": {"partitions": ["*"]}}
    cluster = start_cluster(2, slurm_conf=SHARED | capped, site=site)
    inside = [cluster.sleeper("-pcapped", "-c2", "-w", node) for node in ("n1", "n2")]
    outside = cluster.sleeper("-wn1")

    urgent = cluster.urgent("-pcapped", "-n3").wait("COMPLETED")
    assert "undone" not in urgent.why
    assert evicted(*inside, outside) == inside


@pytest.mark.lasts(20)
def test_job_that_slurm_does_not_start_beside_others_is_given_an_empty_node(start_cluster):
    cluster = gpu_cluster(start_cluster, 1, shards=True)
    # Two shards are free, but on different GPUs.
    running = [cluster.sleeper("--gres=shard:3") for _ in range(2)]

    urgent = cluster.urgent("--gres=shard:2", within="45s").wait("COMPLETED")
    assert "so it gets empty nodes" in urgent.wait_why("before its deadline").why
    assert evicted(*running) == running


def test_job_that_keeps_a_node_to_its_user_makes_way_for_another_users(start_cluster):
    require(os.geteuid() == 0, "root, to act as other users")
    cluster = start_cluster(1, slurm_conf=SHARED)
    apart, beside = (cluster.sleeper(*flags, user="nobody") for flags in (["--exclusive=user"], []))

    cluster.urgent().wait("COMPLETED")
    assert evicted(apart, beside) == [apart]


def test_urgent_job_is_not_spread_over_more_nodes_than_its_user_may_have(start_cluster):
    rule = {"urgent": [{"users": ["*"], "max_nodes": 1}]}
    cluster = start_cluster(2, slurm_conf=SHARED | IN_ORDER, site=rule)
    for node in ("n1", "n2"):
        cluster.sleeper("-c3", "-w", node)
    # It is first in the queue, and keeps later jobs off the idle cores.
    cluster.sbatch("true", "-N2", "--exclusive")

    # Once the job has its reservation, Slurm may start it on those cores by itself.
    cluster.urgent("-n2").wait("COMPLETED")
    plan = audit(cluster, action="reserve")[0]
    assert (plan["nodes"], plan["victims"]) in (("n1", "1"), ("n2", "2"))


@pytest.mark.one_release
def test_plan_made_without_time_says_its_gap_wherever_it_is_shown(start_cluster):
    cluster = start_cluster(1, slurm_conf=SHARED, site={"preemption": {"plan_time": "0s"}})
    running = [cluster.sleeper(*flags) for flags in (["-c2"], ["--mem=3000"], ["--mem=800"])]
    flags = ("-c2", "--mem=800")
    held = cluster.sbatch("true", "-H", *flags)
    assert 0 < cluster.json("plan", "--job", held.id, "--within=1m")["gap"] < 1
    assert "with a gap of at most" in cluster.out(
        "moorage", "plan", "--job", held.id, "--within=1m"
    )
    urgent = cluster.urgent(*flags).wait("COMPLETED")
    for text in (urgent.why, evicted(*running)[0].why, cluster.daemon_log("planner")):
        assert "with a gap of at most" in text
