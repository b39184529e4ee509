"""The hand-over on real Slurm, when all goes well and when victims or users do not help."""

import re

import pytest

from tests.support import wait_for


def test_urgent_job_starts_in_time_and_its_victim_repeats_no_step(cluster):
    """P7: one script serves the first start and the restart."""
    victim = cluster.counter("-N2")
    waiting = cluster.sbatch("true", "-N2")
    cluster.out("scontrol", "update", f"JobId={waiting.id}", "Priority=4294901759")
    urgent = cluster.urgent("-N2", within="30s", script="until [ -e go ]; do sleep 0.1; done")

    assert cluster.delay_of(urgent) < 30
    assert waiting.state == "PENDING"
    wait_for(lambda: not cluster.reservations(), "the reservation to go")
    assert urgent.field("Reservation") == "(null)"
    urgent.touch("go")
    victim.wait_log("starts at", 2).finish()
    assert victim.starts()[1] > 0
    assert victim.repeated_steps() == []
    assert f"for urgent job {urgent.id}; it saved a checkpoint and lost no work" in victim.log
    assert "before its deadline" in urgent.why


def test_all_ranks_of_an_mpi_victim_stop_at_the_same_step(start_cluster):
    cluster = start_cluster(3)
    victim = cluster.counter("-N3", "-n4", script="srun --mpi=pmix python count.py --mpi")
    victim.wait_log("rank 3 step 3")
    cluster.urgent().wait("COMPLETED")

    victim.wait_log("starts at", 8).finish()
    assert len({victim.starts(rank)[1] for rank in range(4)}) == 1
    assert victim.starts()[1] >= 3
    assert [victim.repeated_steps(rank) for rank in range(4)] == [[]] * 4


@pytest.mark.lasts(20)
def test_victim_that_hangs_is_requeued_at_the_cutoff_and_keeps_its_last_checkpoint(
    start_cluster,
):
    """P1. It ignores TERM too, so Slurm takes its longest to clear the nodes."""
    cluster = start_cluster(site={"preemption": {"launch_time": "6s"}})
    victim = cluster.counter("-N2", script="trap '' TERM; python count.py")
    saved = victim.save()
    victim.touch("hang")
    urgent = cluster.urgent("-N2", within="25s")

    victim.wait_log("hanging")
    assert cluster.delay_of(urgent) < 25
    victim.remove("hang")
    victim.wait_log("starts at", 2).finish()
    assert victim.starts() == [0, saved]
    assert "it did not save by" in victim.log


@pytest.mark.one_release
def test_victim_that_never_answers_is_priced_from_its_last_checkpoint_and_trusted_less(cluster):
    """P2."""
    victim = cluster.counter("-N2")
    victim.save()
    assert "at a trust of 98%" in victim.why
    victim.touch("deaf")
    cluster.urgent(within="16s").wait("COMPLETED")

    assert re.search(r"did not save .* lost \S+ s of work .* since its last durable", victim.log)
    victim.wait_log("starts at", 2).wait_askable()
    assert "at a trust of 49%" in victim.why


def test_preempting_one_array_element_leaves_its_siblings_alone(start_cluster):
    """P3. The last element's raw id is also the whole array's, so that one is the victim."""
    cluster = start_cluster(3)
    array = cluster.sbatch("python count.py", "--array=0-2", "--ckpt-dir=ckpt")
    elements = [type(array)(cluster, f"{array.id}_{i}", array.folder) for i in range(3)]
    for element in elements:
        element.wait_askable()
    (victim,) = [element for element in elements if element.field("JobID") == array.id]
    cluster.urgent("-w", victim.field("NodeList")).wait("COMPLETED")

    victim.wait_log("starts at", 2)
    assert [element.restarts for element in elements] == [int(e is victim) for e in elements]
    saved = {path.parent.name for path in array.folder.glob("ckpt/*/checkpoint-*")}
    assert saved == {victim.id.partition("_")[2]}
    assert sorted(path.name for path in (array.folder / "ckpt").iterdir()) == ["0", "1", "2"]
    assert not any("notice" in element.log for element in elements if element is not victim)
    assert victim.finish().repeated_steps() == []


@pytest.mark.lasts(35)
def test_job_preempted_seven_times_is_requeued_once_each_and_keeps_its_log(start_cluster):
    """P4."""
    cluster = start_cluster(1)
    victim = cluster.counter()
    for attempt in range(1, 8):
        victim.wait_more_steps()
        cluster.urgent().wait("COMPLETED")
        victim.wait_log("starts at", attempt + 1).wait_askable()

    victim.finish()
    assert victim.restarts == cluster.requeues_of(victim) == 7
    assert victim.steps() == list(range(1, len(victim.steps()) + 1))
    assert victim.log.count("lost no work") == 7


def test_no_requeue_job_is_cancelled_at_the_price_of_all_its_work(cluster):
    """P5, where the site lets it be a victim."""
    victim = cluster.counter("-N2", "--no-requeue")
    victim.touch("save")
    assert "are a total loss" in victim.wait_log("saved").why
    cluster.urgent().wait("COMPLETED")

    assert victim.wait("CANCELLED").restarts == 0
    assert "it cannot be requeued, and is cancelled" in victim.log


def test_no_requeue_job_is_left_alone_where_the_site_says_so(start_cluster):
    """P5."""
    cluster = start_cluster(site={"victims": {"may_cancel": False}})
    protected = cluster.sleeper("--no-requeue")
    other = cluster.sleeper()
    urgent = cluster.urgent("-N2")

    urgent.wait_why(f"job {protected.id} is protected: it cannot be requeued")
    assert [(job.state, job.restarts) for job in (protected, other)] == [("RUNNING", 0)] * 2


@pytest.mark.one_release
def test_of_two_equal_jobs_the_one_that_saved_last_is_chosen_and_told_why(cluster):
    """P6, in seconds; tests/policies has it in hours."""
    fresh, stale = cluster.counter(), cluster.counter()
    stale.save()
    wait_for(lambda: cluster.reported(stale.id).unsaved_seconds > 8, "its checkpoint to age")
    fresh.save()
    cluster.urgent().wait("COMPLETED")

    assert (fresh.restarts, stale.restarts) == (1, 0)
    assert re.search(
        rf"checkpoint \S+ m?s ago.*Passed over: job {stale.id} \(1 node, last durable checkpoint",
        fresh.why,
    )


@pytest.mark.one_release
def test_notice_says_why_and_by_when(cluster):
    """P8, for preemption."""
    victim = cluster.counter("-N2")
    victim.touch("deaf")
    urgent = cluster.urgent(within="2m")

    victim.wait_log("notice preemption")
    deadline = float(re.search(r"notice preemption (\S+)", victim.log)[1])
    assert urgent.submitted_at + 100 < deadline < urgent.submitted_at + 120
    (shown,) = cluster.json("status")["urgent"]
    assert (shown["id"], shown["state"]) == (urgent.id, "saving")
    assert shown["victims"] == [{"id": victim.id, "action": "save", "state": "saving"}]
    victim.remove("deaf")
    victim.wait_log(f"moorage: notice of preemption for urgent job {urgent.id}: save by")


def test_job_without_flags_is_told_what_it_lost_although_slurm_empties_its_log(cluster):
    victim = cluster.sleeper("-N2")
    urgent = cluster.urgent(script="until [ -e go ]; do sleep 0.1; done").wait("RUNNING")

    story = rf"preempted at \S+ for urgent job {urgent.id}; it lost .* since its start"
    assert re.search(story, victim.log)
    urgent.touch("go")
    assert re.search(story, victim.wait_log("restart 1").log)


def test_cancelling_the_urgent_job_stops_the_evictions(start_cluster):
    cluster = start_cluster(3)
    quick, slow, plain = cluster.counter(), cluster.counter(), cluster.sleeper()
    slow.touch("deaf")
    urgent = cluster.urgent("-N3", within="5m")
    quick.wait_why("it is saved")
    cluster.out("scancel", urgent.id)

    quick.wait_more_steps()
    wait_for(lambda: not cluster.reservations(), "the reservation to go")
    assert [(job.state, job.restarts) for job in (quick, slow, plain)] == [("RUNNING", 0)] * 3
    assert "no longer to be stopped" in plain.why


def test_victim_cancelled_during_its_notice_is_never_revived(cluster):
    cancelled, other = cluster.counter(), cluster.counter()
    other.touch("deaf")
    urgent = cluster.urgent("-N2", within="5m")
    cancelled.wait_why("it is saved")
    cluster.out("scancel", cancelled.id)
    other.remove("deaf")

    urgent.wait("COMPLETED")
    other.wait_log("starts at", 2)
    assert (cancelled.state, cancelled.restarts) == ("CANCELLED", 0)


def test_victim_that_finishes_during_its_notice_completes(cluster):
    victim = cluster.counter("-N2", script="srun -N1 -n1 python count.py; echo next line")
    victim.touch("deaf")
    urgent = cluster.urgent(within="5m")
    victim.wait_log("notice preemption")

    assert victim.finish().restarts == 0
    assert "next line" in victim.log
    urgent.wait("COMPLETED")


def test_two_urgent_jobs_at_once_take_different_victims(start_cluster):
    cluster = start_cluster(3)
    victims = [cluster.counter() for _ in range(3)]
    for victim in victims:
        victim.touch("deaf")
    urgent = [cluster.urgent(within="5m", script="exec sleep 300") for _ in range(2)]
    wait_for(lambda: len(cluster.reservations()) == 2, "both hand-overs")
    for victim in victims:
        victim.remove("deaf")

    assert len({job.wait("RUNNING").field("NodeList") for job in urgent}) == 2
    assert sorted(victim.restarts for victim in victims) == [0, 1, 1]


def test_two_urgent_jobs_share_a_victim_that_frees_enough_for_both(start_cluster):
    cluster = start_cluster(3)
    wide = cluster.counter("-N2")
    wide.touch("deaf")
    bystander = cluster.sleeper()
    first = cluster.urgent("-w", "n1", within="5m", script="exec sleep 300")
    wide.wait_log("notice preemption")
    second = cluster.urgent(within="5m", script="exec sleep 300").wait_why("plan:")
    # The notice must outlast the urgent job that it was first given for.
    cluster.out("scancel", first.id)
    first.wait_why("left the queue")
    wide.remove("deaf")

    second.wait("RUNNING")
    assert (wide.restarts, bystander.restarts) == (1, 0)
    assert f"for urgent job {second.id}; it saved a checkpoint" in wide.log


def test_heterogeneous_victim_is_requeued_whole(cluster):
    script = "#SBATCH -N1 --ckpt-dir=ckpt\n#SBATCH hetjob\n#SBATCH -N1\npython count.py"
    victim = cluster.sbatch(script).wait_askable()
    cluster.urgent("-w", "n2").wait("COMPLETED")

    victim.wait_log("starts at", 2)
    assert victim.repeated_steps() == []
    assert "2 nodes" in victim.why


def test_urgent_srun_preempts_and_an_salloc_is_cancelled_with_a_word(cluster):
    with cluster.spawn("salloc", "-N2", "srun", "sleep", "300") as interactive:
        wait_for(lambda: cluster.out("squeue", "-hs"), "its step")
        assert cluster.out("srun", "--urgent=1m", "-N2", "echo", "ran").split() == ["ran", "ran"]
        assert "moorage: preempted at" in interactive.communicate()[0]
