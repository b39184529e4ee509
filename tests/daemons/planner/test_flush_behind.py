"""Nodes given away once their victims are captured, on real Slurm with a disk that stalls."""

import time

import pytest

from tests.cluster import Job
from tests.support import wait_for

# A state of 64 MB, in many writes.
LARGE = "python count.py --floats=8000000"
SHORT_LEASE = {"lease": "6s"}


@pytest.fixture
def start(start_cluster, disk):
    def start(nodes=1, *, flush_behind=(), **site):
        site["flush_behind"] = {"mode": "enforce", **dict(flush_behind)}
        return start_cluster(nodes, python=disk.python, site=site)

    return start


def evict_captured(cluster, disk, victim, *flags, **options):
    """The urgent job has come and gone, and the victim's checkpoint is still only in memory."""
    wait_for(lambda: cluster.reported(victim.id).flushes_behind, "word of the victim's flushers")
    before = victim.checkpoints()
    disk.stall()
    cluster.urgent(*flags, **options).wait("COMPLETED")
    victim.wait_why("it is captured, and held")
    assert victim.checkpoints() == before


def assert_stays_held(victim):
    """For longer than the first hold, and until the planner has renewed it once more."""
    holds = set()

    def renewed_thrice():
        assert victim.state == "PENDING"
        holds.add(victim.field("EligibleTime"))
        return len(holds) > 3

    wait_for(renewed_thrice, "the hold to be renewed")


def assert_lost_nothing(victim):
    victim.wait_log("rank 0 pid", 2).finish()
    assert victim.starts()[1] > 0
    assert victim.repeated_steps() == []


@pytest.mark.lasts(25)
def test_victim_leaves_its_nodes_captured_and_starts_again_once_it_is_durable(start, disk):
    cluster = start(2, preemption=SHORT_LEASE)
    victim = cluster.counter("-N2", script="srun --mpi=pmix python count.py --mpi")
    evict_captured(cluster, disk, victim)

    assert "it captured a checkpoint, and is held until that is durable" in victim.log
    assert "lost no work" not in victim.log + victim.why
    (shown,) = cluster.json("status")["flushing"]
    assert (shown["id"], shown["nodes"]) == (victim.id, ["n1", "n2"])
    assert "is captured, and has been held since" in cluster.out("moorage", "status")
    assert_stays_held(victim)
    disk.resume()
    victim.wait_log("restart 1; its checkpoint was durable by")
    assert "it lost no work" in victim.why
    assert_lost_nothing(victim)
    assert victim.repeated_steps(rank=1) == []


def test_element_of_an_array_is_held_alone(start, disk):
    cluster = start(2)
    array = cluster.sbatch("python count.py", "--array=0-1", "--ckpt-dir=ckpt")
    sibling, victim = (Job(cluster, f"{array.id}_{index}", array.folder) for index in range(2))
    victim.wait_log("step 2\n").wait_askable()
    evict_captured(cluster, disk, victim, "-w", victim.field("NodeList"))

    assert (sibling.state, victim.state) == ("RUNNING", "PENDING")
    disk.resume()
    assert_lost_nothing(victim)
    assert sibling.restarts == 0


@pytest.mark.one_release
def test_deadline_too_short_for_a_durable_save_loses_no_work(start, disk):
    cluster = start()
    victim = cluster.counter()
    disk.stall()
    with cluster.spawn("moorage", "rehearse", victim.id) as rehearsal:
        victim.wait_log("rehearsal").let_age(7)
        disk.resume()
        assert "flushes behind the hand-over" in rehearsal.communicate()[0]
    measured = cluster.reported(victim.id)

    # Of 16 s, clearing the node takes 10.
    assert measured.capture_seconds < 3 < 6 < measured.save_seconds
    assert "a capture, flushed behind the hand-over, takes" in victim.why
    evict_captured(cluster, disk, victim, within="16s")
    disk.resume()
    assert_lost_nothing(victim)


@pytest.mark.one_release
def test_rate_bounds_the_flush_of_an_evicted_job_alone_and_ends_with_the_planner(start, disk):
    """At this rate the flush would take a day. The hold runs out by itself too."""
    cluster = start(flush_behind={"rate": "1K"}, preemption=SHORT_LEASE)
    victim = cluster.counter(script=LARGE)
    victim.save()
    evict_captured(cluster, disk, victim)
    disk.resume()

    assert_stays_held(victim)
    assert len(victim.checkpoints()) == 1
    cluster.sandbox.kill("planner")
    assert_lost_nothing(victim)


def test_victim_that_its_owner_starts_early_gets_its_flush_at_full_speed(start, disk):
    cluster = start(flush_behind={"rate": "1K"})
    victim = cluster.counter(script=LARGE)
    evict_captured(cluster, disk, victim)
    disk.resume()

    def started():
        cluster.run("scontrol", "update", f"JobId={victim.id}", "StartTime=now")
        return victim.state == "RUNNING"

    # Slurm fails a job that starts within a second of its requeue.
    (held,) = cluster.json("status")["flushing"]
    wait_for(lambda: time.time() > held["since"] + 3, "Slurm to allow a start")
    wait_for(started, "the victim to start")
    assert_lost_nothing(victim)
    assert "it started again before its captured checkpoint was known to be durable" in victim.why


@pytest.mark.parametrize("fault", ["flusher dies", "write fails"])
@pytest.mark.one_release
def test_failed_flush_is_told_and_the_victim_resumes_from_the_one_before(start, disk, fault):
    cluster = start()
    victim = cluster.counter()
    saved = victim.save()
    evict_captured(cluster, disk, victim)
    if fault == "flusher dies":
        cluster.flushers("n1")[0].kill()
        disk.resume()
    else:
        disk.fail()

    victim.wait_log("the flush of its captured checkpoint failed on n1")
    assert "lost no work" not in victim.log + victim.why
    assert victim.wait_log("starts at", 2).starts() == [0, saved]


@pytest.mark.lasts(25)
def test_dead_node_does_not_strand_the_victim(start, disk):
    cluster = start(2, preemption=SHORT_LEASE, saves={"default_time": "1s"})
    victim = cluster.counter()
    node = victim.field("NodeList")
    saved = victim.save()
    evict_captured(cluster, disk, victim, "-w", node)
    (flusher,) = cluster.flushers(node)
    cluster.out("scontrol", "update", f"NodeName={node}", "State=down", "Reason=test")
    cluster.sandbox.kill(f"node.{node}")
    flusher.kill()
    disk.resume()

    victim.wait_why(f"no word from {node}, so it is not known whether")
    assert victim.wait_log("starts at", 2).starts() == [0, saved]


@pytest.mark.parametrize(
    ("daemon", "story"), [("planner", "it lost no work"), ("node.n1", "it is not known whether")]
)
@pytest.mark.one_release
def test_daemon_restarted_during_the_flush_still_holds_the_victim(start, disk, daemon, story):
    cluster = start(preemption=SHORT_LEASE)
    victim = cluster.counter()
    evict_captured(cluster, disk, victim)
    cluster.restart(daemon)

    assert_stays_held(victim)
    disk.resume()
    assert_lost_nothing(victim)
    assert story in victim.why


@pytest.mark.one_release
def test_urgent_job_gets_a_flusher_and_a_victim_without_room_waits_until_durable(start, disk):
    """The node has memory for the pool of one job, and sets aside as much for one victim."""
    sizes = {"pool": "64M", "pool_per_node": "64M"}
    cluster = start(flush_behind={"memory": "64M", "rate": "1K"}, node=sizes)
    first = cluster.counter(script="python count.py --floats=6000000")
    evict_captured(cluster, disk, first)
    disk.resume()

    second = cluster.counter()
    assert len(cluster.flushers("n1")) == 2
    assert "inside the job" not in second.log
    assert_waits_until_durable(cluster, disk, second)


@pytest.mark.one_release
def test_job_whose_flusher_is_inside_it_waits_until_durable(start, disk):
    cluster = start(node={"pool_per_user": "1M"})
    victim = cluster.counter()

    assert "starting one inside the job" in victim.log
    assert_waits_until_durable(cluster, disk, victim)


@pytest.mark.one_release
def test_observe_mode_says_what_it_would_gain_and_waits_until_durable(start, disk):
    cluster = start(flush_behind={"mode": "observe"})
    victim = cluster.counter()

    assert "is only observed here, and would free its nodes in" in victim.why
    assert_waits_until_durable(cluster, disk, victim)


def assert_waits_until_durable(cluster, disk, victim):
    disk.stall()
    urgent = cluster.urgent(within="5m")
    victim.wait_log("notice of preemption").let_age(2)

    assert "it is saving" in victim.why
    disk.resume()
    urgent.wait("COMPLETED")
    assert "it saved a checkpoint and lost no work" in victim.log
