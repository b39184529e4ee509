"""What the planner relies on, of either backend. pyslurm's half runs where it is installed."""

import os
import signal
import time
from importlib.util import find_spec

import pytest

from moorage.policies.cluster import Request
from moorage.slurm.actions import RELEASE_S, Actions
from moorage.slurm.backends import connect
from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.queries import Queries
from tests.support import wait_for

SLURM_CONF = {
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": "100",
    "Licenses": "solver:3",
    "MessageTimeout": "4",
    "GresTypes": "gpu",
    "NodeName=n2": "Gres=gpu:a100:2",
    "PartitionName=main": "Nodes=ALL Default=YES",
    "PartitionName=hidden": "Nodes=ALL Hidden=YES",
}
GRES_CONF = "NodeName=n2 Name=gpu Type=a100 File=/dev/{0}\n"
NEEDS_PYSLURM = pytest.mark.skipif(not find_spec("pyslurm"), reason="pyslurm is optional")


class Slurm:
    def __init__(self, cluster, backend):
        self.cluster, self.queries, self.actions = cluster, Queries(backend), Actions(backend)

    def when(self, job_id, state):
        wait_for(lambda: self.queries.job(job_id).state == state, f"{job_id} to be {state}")
        return self.queries.job(job_id)


@pytest.fixture(params=["commands", pytest.param("pyslurm", marks=NEEDS_PYSLURM)])
def slurm(request, start_cluster, caplog):
    gres = GRES_CONF.format("null") + GRES_CONF.format("zero")
    cluster = start_cluster(slurm_conf=SLURM_CONF, etc={"gres.conf": gres}, with_moorage=False)
    backend = connect(request.param, cluster.env)
    yield Slurm(cluster, backend)
    backend.close()
    # Or the commands would have passed the test in its place.
    assert not [r.message for r in caplog.get_records("call") if "pyslurm failed" in r.message]


def test_jobs_of_every_kind_are_read(slurm):
    cluster, before = slurm.cluster, int(time.time())
    ended = cluster.sbatch("exit 3").wait("FAILED")
    plain = cluster.sleeper("-wn1", "-c2", "-t90", "-phidden", "-Alab", "--licenses=solver:2")
    cluster.out("scontrol", "update", f"JobId={plain.id}", "AdminComment=x moorage/1:urgent=60")
    on_gpu = cluster.sleeper("-wn2", "--gres=gpu:1", "-t0", "--no-requeue", "--job-name=None")
    name = os.fsdecode(b"a|b\nJobId=9 \xff")
    greedy = cluster.sleeper("-wn1", "--mem=3000", f"--job-name={name}")
    array = cluster.sbatch("exec sleep 300", "-wn2", "--array=0-5%1")
    held = cluster.sbatch("true", "--hold", "--exclusive=user", "-pmain,hidden")
    after = cluster.sbatch("true", f"--dependency=afterok:{plain.id}", "--exclusive=mcs")
    later = cluster.sbatch("true", "--begin=now+3600")
    alone = cluster.sbatch("true", "--dependency=singleton", "--job-name=None")
    wait_for(lambda: f"{array.id}_0" in slurm.queries.jobs(), "an element to start")
    slurm.when(f"{array.id}_0", "RUNNING")

    jobs = slurm.queries.jobs()
    queued = (plain, on_gpu, greedy, array, held, after, later, alone)
    assert jobs.keys() == {job.id for job in queued} | {f"{array.id}_0"}
    job = jobs[plain.id]
    assert (job.uid, job.account, job.partitions) == (os.getuid(), "lab", ("hidden",))
    assert (job.state, job.reason, job.nodes, job.restarts) == ("RUNNING", "None", {"n1"}, 0)
    assert before <= job.started_at == job.ends_at - 5400 <= time.time()
    assert (job.time_limit_s, job.request) == (5400, Request(urgent_s=60))
    assert (job.requeueable, jobs[on_gpu.id].requeueable) == (True, False)
    assert (jobs[on_gpu.id].time_limit_s, jobs[on_gpu.id].ends_at) == (None, None)
    assert [jobs[each.id].share for each in (plain, on_gpu, greedy)] == [0.5, 0.5, 0.75]
    assert (jobs[on_gpu.id].name, jobs[greedy.id].name) == ("None", "a|b\nJobId=9 \ufffd")
    assert [each for each in jobs if jobs[each].held] == [held.id]
    assert (jobs[held.id].partitions, jobs[held.id].shares_with) == (("main", "hidden"), "user")
    assert {each for each in jobs if jobs[each].dependency} == {after.id, alone.id}
    assert jobs[later.id].eligible_at >= before + 3600
    assert slurm.queries.free_licenses() == {"solver": 1}

    assert slurm.queries.job(plain.id) == job
    assert slurm.queries.job(f"{array.id}_0") == jobs[f"{array.id}_0"]
    assert slurm.queries.job(ended.id).state == "FAILED"
    assert slurm.queries.job("9999") is None
    # In every field, whichever backend this is.
    reference = Queries(Commands(cluster.env))
    wait_for(lambda: slurm.queries.jobs() == reference.jobs(), "the backends to agree", 10)


def test_reservation_hands_busy_nodes_to_its_job_and_its_end_harms_nobody(slurm):
    cluster, queries, actions = slurm.cluster, slurm.queries, slurm.actions
    victim = cluster.sleeper("-N2", "--exclusive")
    rival = cluster.sbatch("exec sleep 300", "-N2", "--exclusive")
    urgent = cluster.sbatch("exec sleep 300", "-N2", "--exclusive", "--nice=100", "--switches=1")

    before = int(time.time())
    actions.reserve("moorage_1", ["n1"], os.getuid(), 100)
    (made,) = queries.reservations()
    assert (made.name, made.nodes) == ("moorage_1", {"n1"})
    assert before <= made.starts_at <= time.time()
    assert before + 100 <= made.ends_at <= time.time() + 100
    shown = cluster.out("scontrol", "show", "reservation")
    assert all(flag in shown for flag in ("IGNORE_JOBS", "FLEX", "NO_HOLD_JOBS_AFTER_END"))
    with pytest.raises(SlurmError):
        actions.reserve("moorage_2", ["n1"], os.getuid(), 100)
    actions.move("moorage_1", ["n1", "n2"], 200)
    actions.renew("moorage_1", 300)
    (moved,) = queries.reservations()
    assert moved.nodes == {"n1", "n2"} and moved.ends_at >= before + 300

    asked = queries.demand(queries.job(urgent.id))
    actions.attach(urgent.id, "moorage_1")
    actions.allow_switches(urgent.id, 2)
    assert queries.job(urgent.id).reservation == "moorage_1"
    changed = queries.demand(queries.job(urgent.id))
    assert {key for key in vars(asked) if vars(asked)[key] != vars(changed)[key]} <= {
        *("max_switches", "waiting_since")
    }
    assert (asked.max_switches, changed.max_switches) == (1, 2)
    actions.requeue([victim.id])
    slurm.when(urgent.id, "RUNNING")

    actions.attach(urgent.id, "")
    for _ in range(2):
        actions.unreserve("moorage_1")
    assert queries.reservations() == ()
    assert (queries.job(urgent.id).reservation, urgent.state) == ("", "RUNNING")
    assert rival.state == "PENDING"
    with pytest.raises(SlurmError, match="reservation is invalid"):
        actions.renew("moorage_1", 100)


def test_requeue_takes_just_the_named_jobs_and_revives_none(slurm):
    cluster, queries, actions = slurm.cluster, slurm.queries, slurm.actions
    cancelled = cluster.sleeper()
    actions.cancel([cancelled.id])
    slurm.when(cancelled.id, "CANCELLED")
    actions.cancel([cancelled.id, "9999"])
    plain = cluster.sleeper("-t90")
    array = cluster.sbatch("exec sleep 300", "--array=0-1")
    parts = cluster.sbatch("#SBATCH -wn1\n#SBATCH hetjob\n#SBATCH -wn2\nexec sleep 300")
    # The last element's raw id is also the array's.
    first, last = f"{array.id}_0", f"{array.id}_1"
    wait_for(lambda: {first, last} <= queries.jobs().keys(), "the elements to start")
    assert slurm.when(parts.id, "RUNNING").nodes == {"n1", "n2"}

    with pytest.raises(SlurmError, match="Invalid job id"):
        actions.requeue([cancelled.id, "9999", plain.id, parts.id])
    actions.requeue([last])
    actions.start_after([plain.id, parts.id], 500)
    actions.start_after([last], 500)
    for job_id in (plain.id, parts.id, last):
        job = slurm.when(job_id, "PENDING")
        assert job.restarts == 1 and job.eligible_at > time.time() + 400
    starts = cluster.out(
        "squeue", "-hj", parts.id, "-OEligibleTime", env={"SLURM_TIME_FORMAT": "%s"}
    )
    assert [int(start) > time.time() + 400 for start in starts.split()] == [True, True]
    assert (queries.job(first).restarts, cancelled.state) == (0, "CANCELLED")

    actions.start_after([plain.id], RELEASE_S)
    again = slurm.when(plain.id, "RUNNING")
    assert (again.time_limit_s, again.requeueable) == (5400, True)
    actions.cancel([last, parts.id])
    wait_for(lambda: queries.jobs().keys() == {plain.id, first}, "those two alone to end")


def test_signals_and_notes_reach_whom_they_are_for(slurm):
    traps = 'for s in USR1 USR2; do trap "echo $1 got $s" $s; done; echo $1 up'
    loop = "while :; do sleep 0.1 & wait $!; done 2>/dev/null"
    job = slurm.cluster.sbatch(
        f"f() {{ {traps}; {loop}; }}; export -f f; srun bash -c 'f step' & f shell"
    )
    job.wait_log("step up").wait_log("shell up")

    slurm.actions.signal(job.id, "USR1")
    slurm.actions.signal(job.id, "B:12")
    slurm.actions.tell(int(job.id), "moorage: 100% of é")
    job.wait_log("step got USR1").wait_log("shell got USR2").wait_log("moorage: 100% of é")
    assert job.log.count(" got ") == 2
    with pytest.raises(SlurmError, match="Invalid job id"):
        slurm.actions.tell(9999, "nobody")


def test_controller_that_hangs_is_an_error_and_never_an_empty_queue(slurm):
    job = slurm.cluster.sleeper()
    controller = slurm.cluster.sandbox.pid("slurmctld")
    os.kill(controller, signal.SIGSTOP)
    try:
        with pytest.raises(SlurmError):
            slurm.queries.jobs()
    finally:
        os.kill(controller, signal.SIGCONT)
    assert slurm.queries.jobs().keys() == {job.id}
