"""`moorage doctor` on a real Slurm, healthy and broken."""

import contextlib
import json
import os
import re
import signal
from dataclasses import replace
from unittest import mock

from moorage import config
from moorage.doctor.examination import CHECKS
from moorage.slurm import plugins
from tests.doctor.reports import PATIENT_S, alarms, assert_says, host_of, lines
from tests.support import ROOT, wait_for


def doctor(cluster, *options, timeout_s=PATIENT_S):
    return cluster.run("moorage", "doctor", f"--timeout={timeout_s}s", *options)


def alarms_in(done):
    """Less one that is true of many machines that run tests."""
    found = json.loads(done.stdout)["findings"]
    has_fuse = os.path.exists("/dev/fuse") and os.stat("/dev/fuse").st_mode & 6 == 6
    return [
        f"{each['level']} {each['check']}: {each['text']} => {each['fix']}"
        for each in found
        if each["level"] in ("warning", "error")
        and each["check"] != "gpus"
        and (has_fuse or "/dev/fuse" not in each["text"])
    ]


@contextlib.contextmanager
def changed(path, old="", new="", mode=None, later_s=0):
    """A copy takes its place, since daemons have the plugin mapped."""
    before, content = path.stat(), path.read_bytes()
    assert old.encode() in content
    with missing(path):
        path.write_bytes(content.replace(old.encode(), new.encode()))
        path.chmod(mode or before.st_mode)
        os.utime(path, (before.st_mtime + later_s,) * 2)
        yield


@contextlib.contextmanager
def missing(path):
    aside = path.rename(path.with_name("aside"))
    yield
    aside.rename(path)


def test_a_healthy_cluster_gives_no_alarm_and_each_damage_gives_its_own(start_cluster):
    cluster = start_cluster(1)
    box = cluster.sandbox.folder
    etc, lib = box / "etc", box / "lib"

    def contents():
        return {path: path.read_bytes() for path in (*etc.iterdir(), *lib.iterdir())}

    before = contents()
    done = doctor(cluster, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"], alarms_in(done)) == (0, True, [])
    assert report["roles"] == ["controller", "node"]
    # This moorage.toml names no partition, account, QOS, feature or GPU.
    unnamed = {"partitions", "accounting", "steering", "shares", "limits"}
    assert {f["check"] for f in report["findings"]} == {*CHECKS} - unnamed
    assert contents() == before and not cluster.out("squeue", "-h", "-t", "all")

    host = host_of(cluster)
    stack, line = etc / "plugstack.conf", (etc / "plugstack.conf").read_text()
    run_dir = box / "run" / "n1"
    for check, damage, *expected in (
        ("config", changed(etc / "moorage.toml", mode=0o666), "error...urgent...chmod go-w"),
        ("config", changed(etc / "moorage.toml", mode=0o600), "warning...chmod o+r "),
        ("plugin", changed(stack, "optional", "#"), "error...does not load...--role node --hook"),
        ("plugin", changed(stack, "optional", "required"), "error...conf:1...make it `optional`"),
        ("plugin", changed(stack, "planner_port=", "planner_port=1"), "error...in planner_port"),
        ("plugin", changed(stack, line, line * 2), "error...more than once...conf:1 and ...conf:2"),
        ("plugin", changed(stack, line, f"include {stack}\n"), "error...includes itself"),
        ("plugin", missing(lib / "moorage.so"), "error...moorage.so, which is missing"),
        ("plugin", missing(lib / plugins.LAUNCHER), "error...every --sif job fails"),
        ("plugin", changed(lib / plugins.LAUNCHER, mode=0o700), "error...chmod 755"),
        ("plugin", changed(lib / "moorage.so", mode=0o700), "error...users cannot read"),
        ("plugin", changed(lib / "moorage.so", mode=0o777), "error...run code in slurmstepd"),
        ("plugin", changed(lib / "moorage.so", "\x7fELF", "text"), "error...not a 64-bit"),
        ("plugin", changed(lib / "moorage.so", "libc.so", "libQ.so"), "error...not load...ldd"),
        ("submit", missing(etc / "moorage_policy.lua"), "error...policy.lua is missing"),
        ("submit", changed(etc / "moorage_policy.lua", "= 1000", "= 9"), "error...stale"),
        ("submit", changed(etc / "moorage_policy.lua", mode=0o666), "error...code in slurmctld"),
        ("submit", changed(etc / "moorage_policy.lua", later_s=3600), "warning...=> touch"),
        ("submit", changed(etc / "moorage_submit.lua", "-- ", "--"), "warning...not this Moorage"),
    ):
        with damage:
            assert_says(alarms(host, check), *expected)
    run_dir.chmod(0o700)
    assert_says(alarms(host, "node"), f"error...cannot reach...chmod o+x {run_dir}")
    run_dir.chmod(0o755)
    assert alarms(host, "config", "plugin", "submit", "node") == []

    with changed(etc / "moorage.toml", '\nmode = "enforce"', '\nmode = "observe"'):
        edited = replace(host, site=config.load(etc / "moorage.toml"))
        assert_says(alarms(edited, "planner"), 'warning...is "enforce"...reload moorage-planner')
    with changed(etc / "moorage.toml", "lease", "leese"):
        assert_says(alarms(host_of(cluster), "config", "planner"), "error...did you mean lease")

    # slurmctld reads its script again when that is newer.
    script = etc / "job_submit.lua"
    functions = (f"function slurm_job_{name}() return 0 end\n" for name in ("submit", "modify"))
    script.write_text("".join(functions) + "-- " + script.read_text())
    os.utime(script, (script.stat().st_mtime + 60,) * 2)
    assert_says(alarms(host, "submit"), "error...accepts a flag...--hook", "error...does not load")

    cluster.sandbox.kill("node.n1")
    wait_for(lambda: cluster.sandbox.status().nodes_connected == 0, "the planner to notice")
    assert_says(
        alarms(host, "planner", "node"),
        "warning...1 node up, but only 0",
        "error...no node daemon...enable --now moorage-node",
    )
    in_no_partition = replace(host, nodes={"n1": host.nodes["n1"] | {"Partitions": ""}})
    assert alarms(in_no_partition, "planner") == []
    cluster.sandbox.kill("planner")
    assert_says(alarms(host, "planner"), "error...enable --now moorage-planner")
    cluster.sandbox.kill("munged", signal.SIGTERM)
    assert_says(alarms(host, "munge"), "error...start munge")
    cluster.sandbox.start("munged")
    wait_for(lambda: not alarms(host, "munge"), "munged")


def test_a_plugin_for_another_slurm_spares_plain_jobs_and_both_versions_are_named(start_cluster):
    cluster = start_cluster(1)
    plugin = cluster.sandbox.folder / "lib" / "moorage.so"
    # The same source, with the version that Slurm 21.08.8's headers would have given it.
    header = cluster.work / "old.h"
    header.write_text(
        "#define _GNU_SOURCE\n#include <slurm/spank.h>\n"
        "#undef SLURM_VERSION_NUMBER\n#define SLURM_VERSION_NUMBER 0x150808\n"
    )
    sources = (ROOT / "slurm_plugins" / "spank").glob("*.c")
    cluster.out("cc", "-w", "-shared", "-fPIC", "-include", header, "-o", "old.so", *sources)
    (cluster.work / "old.so").rename(plugin)
    cluster.restart("slurmd.n1")

    cluster.sbatch("srun echo plain").wait("COMPLETED").wait_log("plain\n")
    assert "unrecognized option" in cluster.run("sbatch", "--urgent=1m", "--wrap=true").stderr

    done = doctor(cluster, "--quiet", "--role=login")
    release = re.search(r"\d+\.\d+", cluster.out("sinfo", "-V"))[0]
    assert done.returncode == 1
    assert_says(
        done.stdout.splitlines(),
        f"error   plugin      {plugin} was built for Slurm 21.08.8, but this host has Slurm "
        f"{release}: plain jobs run",
        f"fix: install a Moorage package built against {release}",
    )


def test_the_live_settings_are_judged_and_a_frozen_controller_hangs_nothing(
    start_cluster, public_folder
):
    epilog = public_folder / "epilog"
    epilog.write_text('#!/bin/sh\nexit 0\npkill -9 -U "$SLURM_JOB_UID"\n')
    epilog.chmod(0o755)
    cluster = start_cluster(
        1,
        site={
            "urgent": [
                {"users": ["no-such-user"], "max_nodes": 1, "min_deadline": "5s"},
                {"accounts": ["beamline"], "max_nodes": 1, "min_deadline": "5m"},
            ],
            "victims": {"partitions": ["mian"], "qos": ["scavenger"]},
            "node": {"pool_per_node": "900T"},
        },
        slurm_conf={
            "Epilog": str(epilog),
            "JobRequeue": "0",
            "JobSubmitPlugins": "all_partitions",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "PrivateData": "nodes,partitions",
            "PriorityType": "priority/basic",
            "SchedulerType": "sched/builtin",
            "SelectTypeParameters": "CR_Core_Memory",
            "UnkillableStepTimeout": "15",
        },
    )
    host = host_of(cluster)
    expected = {
        "users": ["warning...urgent[0].users names no-such-user"],
        "partitions": ["error...victims.partitions names mian...did you mean main?"],
        "accounting": ["error...urgent[1].accounts...add associations", "error...victims.qos"],
        "timing": ["error...UnkillableStepTimeout=20", "warning...urgent[0]...min_deadline"],
        "preemption": [
            "error...strictly in order",
            "warning...JobRequeue=1",
            "warning...preempt/partition_prio, REQUEUE",
        ],
        "submit": ["error...JobSubmitPlugins=all_partitions,lua"],
        "memory": ["warning...run out of memory...lower node.pool_per_node"],
        "epilogs": [f"warning...{epilog}:3...would kill a flusher"],
    }
    for check, said in expected.items():
        assert_says(alarms(host, check), *said)
    assert_says(lines(replace(host, node="n9"), "memory"), "warning...no node n9...--name")

    with mock.patch.object(os, "geteuid", lambda: 64123):
        said = lines(host_of(cluster), "partitions", "memory")
    assert_says(said, "note: PrivateData hides nodes and partitions...run as root")

    frozen = [cluster.sandbox.pid(name) for name in ("slurmctld", "planner")]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    try:
        done = doctor(cluster, "--json", "--role=login", timeout_s=1)
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    said = "\n".join(alarms_in(done))
    assert (done.returncode, json.loads(done.stdout)["healthy"]) == (1, False)
    # Under load, so short a timeout may cut other checks off too.
    assert re.search(r"(?m)^error slurm: .*no answer in", said)
    assert re.search(
        r"error planner: (.*=> mend slurmctld|the check did not)|error config: no ans", said
    )
