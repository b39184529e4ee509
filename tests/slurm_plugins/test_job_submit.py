"""The Lua module, in a real slurmctld."""

import getpass
import os
import signal
import subprocess
import time

from hypothesis import example, given, settings
from hypothesis import strategies as st

from moorage.errors import BadInputError
from moorage.slurm.request import parse_request
from moorage.units import parse_time_s
from tests.support import ROOT

ME = getpass.getuser()
TWO_PARTITIONS = {"PartitionName=beam": "Nodes=ALL"}


def refusal(cluster, *flags, command="sbatch"):
    job = ["--hold", "--wrap=true"] if command == "sbatch" else ["true"]
    done = cluster.run(command, *flags, *job)
    assert done.returncode != 0, f"{flags} was accepted"
    return done.stderr


def test_bad_values_are_refused_at_submit_with_the_reason(start_cluster):
    cluster = start_cluster(site={"time_limit": {"max_continue": 5}})
    for flags, reason in [
        (["--urgent=5x"], "moorage: --urgent=5x: not a time; write 90s, 5m or 1:30:00"),
        (["--urgent="], "not a time"),
        (["--urgent=-5"], "not a time"),
        (["--urgent=%s%n\x1b"], "--urgent=%s%n?: not a time"),
        (["--urgent=9999d"], "longer than a year"),
        (["--urgent=5m", "--array=1-2"], "a job array cannot be urgent"),
        (["--urgent=5m", "-N1", ":", "-N1"], "a heterogeneous job cannot be urgent"),
        (["--ckpt-dir="], "name a folder"),
        (["--ckpt-dir=c/%x"], "only %j, %A, %a and %% expand"),
        (["--ckpt-signal=KILL"], "not a signal to ask with; write USR1"),
        (["--ckpt-signal=USR3"], "not a signal to ask with"),
        (["--ckpt-command= "], "name a command"),
        (["--ckpt-command=true", "--ckpt-signal=USR1"], "give either this or --ckpt-signal"),
        (["--ckpt-dir=c", "--ckpt-continue=two"], "not a count"),
        (["--ckpt-dir=c", "--ckpt-continue=6"], "this site allows at most 5"),
        (["--ckpt-continue=1"], "say how the job saves"),
        (["--ckpt-dir=c", "--ckpt-continue=1", "--no-requeue"], "without --no-requeue"),
        (["--reservation=moorage_1"], "that reservation is for one urgent job"),
    ]:
        assert reason in refusal(cluster, *flags)
    assert "not a time" in refusal(cluster, "--urgent=5x", command="salloc")
    assert "only sbatch has one" in refusal(cluster, "--ckpt-signal=B:USR1", command="srun")
    assert cluster.out("squeue", "-h") == ""
    warned = cluster.run("sbatch", "--hold", "--ckpt-signal=USR1", "--wrap=./solver")
    assert (warned.returncode, "reaches only what srun starts" in warned.stderr) == (0, True)


def test_missing_right_is_refused_at_submit_and_on_modification(start_cluster):
    rules = [
        {"users": [ME], "partitions": ["beam"], "max_nodes": 1, "min_deadline": "1m"},
        {"users": ["someone-else"], "max_nodes": 2},
    ]
    cluster = start_cluster(site={"urgent": rules}, slurm_conf=TWO_PARTITIONS)
    assert f"user {ME} may not run urgent jobs" in refusal(cluster, "--urgent=5m")
    assert "may not run urgent jobs" in refusal(cluster, "--urgent=5m", "-pbeam,main")
    assert "may have at most 1" in refusal(cluster, "--urgent=5m", "-pbeam", "-N1-2")
    assert "may ask for is 60s" in refusal(cluster, "--urgent=30s", "-pbeam")

    job = cluster.sbatch("true", "--urgent=5m", "-pbeam", "--hold")
    for change in ("Partition=main", "NumNodes=2"):
        assert cluster.run("scontrol", "update", f"JobId={job.id}", change).returncode != 0
    cluster.out("scontrol", "update", f"JobId={job.id}", "TimeLimit=10", "NumNodes=1")
    assert (job.field("Partition"), job.field("NumNodes")) == ("beam", "1")


def test_urgency_is_refused_once_the_site_has_switched_it_off(cluster):
    cluster.sbatch("true", "--urgent=5m", "--hold")
    etc = cluster.sandbox.folder / "etc"
    (etc / "off.toml").write_text('[preemption]\nmode = "off"')
    line = cluster.out("moorage", "config", "lua", etc, "--config", etc / "off.toml")
    (etc / "job_submit.lua").write_text(line)
    # Slurm compares whole seconds.
    os.utime(etc / "job_submit.lua", (time.time() + 2,) * 2)

    assert "switched off" in refusal(cluster, "--urgent=5m")


def test_no_other_job_can_be_attached_to_a_hand_overs_reservation(cluster):
    cluster.counter("-N2").touch("deaf")
    urgent = cluster.urgent(within="5m").wait_why("plan:")
    other = cluster.sbatch("true")

    attach = ["scontrol", "update", f"JobId={other.id}", f"ReservationName=moorage_{urgent.id}"]
    assert cluster.reservations() == [f"moorage_{urgent.id}"]
    assert cluster.run(*attach).returncode != 0


def test_sites_own_script_runs_first_and_its_comment_is_kept(start_cluster):
    cluster = start_cluster(slurm_conf={"JobRequeue": "0"})
    script = cluster.sandbox.folder / "etc" / "job_submit.lua"
    cluster.sandbox.kill("slurmctld", signal.SIGTERM)
    script.write_text(
        """
function slurm_job_submit(job)
    if job.name == "banned" then return slurm.ERROR end
    job.admin_comment = "site: " .. job.name
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
        + script.read_text()
        + "return slurm.SUCCESS\n"
    )
    cluster.sandbox.start("slurmctld")

    refusal(cluster, "--job-name=banned", "--urgent=5m")
    job = cluster.sbatch("true", "-H", "-Jok", "--urgent=1:30", "--ckpt-dir=c", "--ckpt-continue=2")
    assert job.field("admin_comment") == "site: ok moorage/1:urgent=90,continue=2"
    assert job.field("Requeue") == "1"
    cluster.out("scontrol", "update", f"JobId={job.id}", "AdminComment=looked at")
    assert job.field("admin_comment") == "looked at moorage/1:urgent=90,continue=2"

    forged = cluster.sbatch("true", "-H", "--job-name=moorage/1:urgent=1")
    assert parse_request(forged.field("admin_comment")).urgent_s is None
    assert forged.field("Requeue") == "0"


SUBMIT = """
local FOLDER = %r
slurm = {SUCCESS = 0, ESLURM_ACCESS_DENIED = 2002, NO_VAL = 2^32 - 2, log_user = function() end}
local real = dofile
loadfile = function(name) return loadstring(io.open(FOLDER .. name):read("*a")) end
dofile = function() return {version = 1, urgent = {{users = {"*"}, accounts = {"*"}, qos = {"*"},
    partitions = {"*"}, max_nodes = 1, min_deadline_s = 0}}} end
real(FOLDER .. "job_submit.lua")
for text in io.lines() do
    local job = {spank_job_env = {[0] = "_SLURM_SPANK_OPTION_moorage_urgent=" .. text}}
    slurm_job_submit(job)
    print(job.admin_comment or "-")
end
"""
TIMES = st.text("0123456789", min_size=1, max_size=3) | st.sampled_from([*"dhmsS:-. "])


@settings(max_examples=40)
@given(st.lists(st.lists(TIMES, max_size=7).map("".join), min_size=30, max_size=30))
@example(["5", "90s", "1h30m", "1.5h", "1:30", "1:30:00", "2-3", "1-2:3", "1-2:3:4", "1:2:3:4"])
def test_lua_and_python_read_times_alike(texts):
    def read(text):
        try:
            seconds = parse_time_s(text)
        except BadInputError:
            return None
        return int(seconds) if seconds <= 365 * 86400 else None

    script = SUBMIT % f"{ROOT}/slurm_plugins/"
    lines = "".join(f"{text}\n" for text in texts)
    said = subprocess.run(["lua5.1", "-e", script], input=lines, capture_output=True, text=True)
    assert [parse_request(line).urgent_s for line in said.stdout.split()] == list(map(read, texts))
