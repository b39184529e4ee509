"""Rights by account and QOS, and `moorage trace`, with a real slurmdbd on MariaDB."""

import json
import os
import re

import pytest

from tests.accounting import add_accounts
from tests.support import ROOT, require, wait_for

# Users that every Debian has.
SCIENTIST, VISITOR, ON_CALL, STUDENT = "daemon", "bin", "sys", "games"
USERS = {
    SCIENTIST: "account=beamline",
    VISITOR: "account=physics,beamline defaultaccount=physics",
    ON_CALL: "account=physics qos=normal,rush defaultqos=rush",
    STUDENT: "account=physics qos=normal,scavenger",
}
SITE = {
    "urgent": [{"accounts": ["Beamline"], "max_nodes": 2}, {"qos": ["rush"], "max_nodes": 1}],
    "victims": {"qos": ["scavenger"]},
}
NO_RIGHT = "may not run urgent jobs"


@pytest.fixture
def start_site(database, start_cluster):
    require(os.geteuid() == 0, "root, to act as other users")

    def start(enforce, *users, site=SITE):
        enforced = {"AccountingStorageEnforce": enforce} if enforce else {}
        cluster = start_cluster(site=site, slurm_conf=database.settings | enforced)
        added = (f"add user {user} {USERS[user]}" for user in users)
        add_accounts(cluster, "add qos rush,scavenger", "add account beamline,physics", *added)
        return cluster

    return start


def refusal(cluster, user, *flags):
    done = cluster.run("sbatch", "--hold", "--urgent=1m", *flags, "--wrap=true", user=user)
    return done.stderr if done.returncode else None


def test_rights_follow_the_account_and_qos_that_slurm_gives_the_job(start_site):
    cluster = start_site("associations,qos", *USERS)
    assert cluster.json("status")["problems"] == []

    # By default, and by name in any case, as Slurm takes it.
    assert refusal(cluster, SCIENTIST, "-N2") is None
    assert refusal(cluster, ON_CALL) is None
    assert refusal(cluster, VISITOR, "--account=BeamLine") is None
    assert refusal(cluster, ON_CALL, "--qos=RUSH") is None
    assert "account physics, QOS normal" in refusal(cluster, VISITOR)
    assert NO_RIGHT in refusal(cluster, ON_CALL, "--qos=normal")
    assert "at most 1" in refusal(cluster, ON_CALL, "-N2")
    # A false claim passes the rule, and not Slurm.
    assert "Invalid account" in refusal(cluster, STUDENT, "--account=beamline")
    assert "Invalid qos" in refusal(cluster, STUDENT, "--qos=rush")

    def may_change(job, user, change):
        return (
            cluster.run("scontrol", "update", f"JobId={job.id}", change, user=user).returncode == 0
        )

    by_account = cluster.urgent("--hold", "--account=beamline", user=VISITOR)
    by_qos = cluster.urgent("--hold", user=ON_CALL)
    assert not may_change(by_account, VISITOR, "Account=physics")
    assert not may_change(by_qos, ON_CALL, "QOS=normal")
    assert not may_change(by_qos, ON_CALL, "NumNodes=2")
    assert may_change(by_account, VISITOR, "NumNodes=2")
    assert may_change(by_qos, ON_CALL, "Partition=main")
    assert (by_account.field("Account"), by_qos.field("QOS")) == ("beamline", "rush")


def test_only_a_victim_of_the_listed_qos_is_evicted_by_either_kind_of_right(start_site):
    cluster = start_site("associations,qos", SCIENTIST, ON_CALL, STUDENT)
    # The older one has more to lose, and would be spared if QOS did not count.
    scavenger = cluster.sleeper("--qos=Scavenger", user=STUDENT)
    wait_for(lambda: cluster.json("plan", "--nodes=2", "--within=0")["loss"] > 2, "it to age")
    normal = cluster.sleeper(user=STUDENT)

    too_wide = cluster.urgent("-N2", user=SCIENTIST).wait_why("its QOS is not preemptible")
    cluster.out("scancel", too_wide.id)
    assert scavenger.restarts == 0
    for evictions, user in enumerate((SCIENTIST, ON_CALL), 1):
        scavenger.wait("RUNNING")
        cluster.urgent(user=user).wait("COMPLETED")
        assert (scavenger.restarts, normal.restarts, normal.state) == (evictions, 0, "RUNNING")


def test_planner_checks_again_the_account_that_the_job_has_by_then(start_site):
    cluster = start_site("associations,qos", VISITOR, STUDENT)
    running = cluster.sleeper("-N2", "--qos=scavenger", user=STUDENT)
    urgent = cluster.urgent("--hold", "--account=beamline", user=VISITOR)
    # As when a site's own script loses its line for Moorage.
    etc = cluster.sandbox.folder / "etc"
    passing = "function slurm_job_{}() return slurm.SUCCESS end\n".format
    (etc / "job_submit.lua").write_text(passing("submit") + passing("modify"))
    # Slurm goes by the file's time, in whole seconds.
    later = (etc / "job_submit.lua").stat().st_mtime + 60
    os.utime(etc / "job_submit.lua", (later, later))

    cluster.out("scontrol", "update", f"JobId={urgent.id}", "Account=physics", user=VISITOR)
    cluster.out("scontrol", "release", urgent.id)
    urgent.wait_why("no [[urgent]] rule of the site covers")
    assert (running.state, running.restarts, cluster.reservations()) == ("RUNNING", 0, [])


@pytest.mark.parametrize("enforce", [None, "associations"])
def test_claim_that_slurm_does_not_check_evicts_nobody(start_site, enforce):
    cluster = start_site(enforce, SCIENTIST, STUDENT, site=SITE | {"victims": {}})
    running = cluster.sleeper("-N2", user=STUDENT)
    claims = ["--qos=rush"] if enforce else ["--qos=rush", "--account=beamline"]

    for claim in claims:
        cluster.urgent(claim, user=STUDENT).wait_why("it may not preempt")
    assert (running.state, running.restarts) == ("RUNNING", 0)
    assert "AccountingStorageEnforce" in cluster.json("status")["problems"][0]
    if enforce:
        cluster.urgent(user=SCIENTIST).wait("COMPLETED")


def test_trace_reads_the_manuals_sacct_line_and_json_with_each_run_of_a_victim(start_site):
    cluster = start_site("associations,qos", SCIENTIST, STUDENT)
    script = 'sleep 1.1; echo up; [ "$SLURM_RESTART_COUNT" ] || srun sleep 3000'
    victim = cluster.sbatch(script, "-N2", "-t9", "--qos=scavenger", "-Ja|b", user=STUDENT)
    victim.wait_log("up")
    # Slurm tells slurmdbd of new jobs every 5 s, and can lose the start of one requeued before.
    name = ("sacct", "-aXnP", f"-j{victim.id}", "-oJobName")
    wait_for(lambda: "a|b" in cluster.out(*name), "slurmdbd to hear of the victim")
    cluster.out("scancel", cluster.sbatch("true", user=STUDENT).id)
    cluster.urgent(script="sleep 1.1", user=SCIENTIST).wait("COMPLETED")
    victim.wait("COMPLETED")

    def recorded():
        rows = cluster.out("sacct", "-aXDnP", "-Snow-1days", "-oJobID,State,NNodes,ElapsedRaw")
        rows = [row.split("|") for row in rows.splitlines()]
        states = sorted(state.split()[0] for _, state, _, _ in rows)
        return states == ["CANCELLED", "COMPLETED", "COMPLETED", "REQUEUED"] and rows

    rows = wait_for(recorded, "slurmdbd to hear of every end")
    # A victim's hold must not be accounted to the run that it ended.
    times = ("sacct", "-aXDnP", f"-j{victim.id}", "-oEligible,Start")
    runs = cluster.out(*times, env={"SLURM_TIME_FORMAT": "%s"}).split()
    assert [int(run.split("|")[0]) <= int(run.split("|")[1]) for run in runs] == [True, True]
    expected = {"jobs": 3, "max_size": 2}
    expected["node_seconds"] = sum(int(nodes) * int(seconds) for _, _, nodes, seconds in rows)

    manual = (ROOT / "docs" / "trace.md").read_text()
    export = re.search(r"```sh\n(SLURM_TIME_FORMAT=%s sacct .*?)\nmoorage trace", manual, re.S)[1]
    cluster.out("bash", "-o", "pipefail", "-c", export)
    text = cluster.json("trace", "jobs.txt.gz")
    assert text | expected == text
    assert text["skipped_by_reason"] == {"no run time": 1}

    everything = ("sacct", "--allusers", "--duplicates", "--starttime=now-1days")
    (cluster.work / "jobs.json").write_text(cluster.out(*everything, "--json"))
    assert len(json.loads((cluster.work / "jobs.json").read_text())["jobs"]) == 4
    (cluster.work / "all.txt").write_text(cluster.out(*everything, "--parsable2", "--format=ALL"))
    for name in ("jobs.json", "all.txt"):
        read = cluster.json("trace", name)
        assert read | expected == read, name
        assert read["last_submit"] - read["first_submit"] == (
            text["last_submit"] - text["first_submit"]
        )
