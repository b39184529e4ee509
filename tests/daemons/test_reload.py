"""SIGHUP, to real daemons."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from moorage import config
from moorage.daemons.site import NODE_RESTART_KEYS, PLANNER_RESTART_KEYS, Site
from tests.daemons import admin
from tests.support import ROOT, wait_for

HANG_UP_WHILE_IMPORTING = """
import os, signal, sys
def hook(event, arguments):
    if event == "import" and arguments[0] in ("typer", "moorage.daemons.service"):
        os.kill(os.getpid(), signal.SIGHUP)
sys.addaudithook(hook)
"""


@pytest.mark.one_release
def test_hand_over_goes_on_through_a_bad_file_and_a_good_one(start_cluster):
    cluster = start_cluster(1)
    admin.serve_metrics(cluster)
    victim, path = cluster.counter(), cluster.sandbox.config_path
    urgent = admin.held_up_hand_over(cluster, victim)
    pids = [cluster.sandbox.pid(daemon) for daemon in ("planner", "node.n1")]
    good = path.read_text()

    path.write_text(good.replace('"enforce"', '"enforced"'))
    for daemon in ("planner", "node.n1"):
        line = admin.reload(cluster, daemon)
        assert line["outcome"] == "failed" and "preemption.mode" in line["error"]
        assert "the old configuration stays" in cluster.daemon_log(daemon)
        kind = daemon.partition(".")[0]
        admin.wait_metric(
            cluster, 1, "actions_total", daemon=kind, action="reload", outcome="failed"
        )
    assert admin.metric(cluster, "problem", kind="config_rejected") == 1
    # The command reads the file too.
    path.write_text(good)
    status = cluster.run("moorage", "status")
    assert status.returncode == 1
    assert "on the planner the last reload failed" in status.stdout
    assert "on n1 the last reload failed" in status.stdout

    elsewhere = str(cluster.work / "elsewhere")
    admin.edit(
        cluster,
        preemption={"lease": "60s"},
        planner={"state_dir": elsewhere},
        node={"run_dir": elsewhere, "pool": "1G"},
    )
    assert admin.reload(cluster)["needs_restart"] == "planner.state_dir"
    assert admin.reload(cluster, "node.n1")["changed"].count("node.") == 1
    admin.wait_problem(cluster, "restart the node daemon on n1 to change node.run_dir")
    assert cluster.sandbox.status().problems[0] == "restart the planner to change planner.state_dir"
    admin.wait_metric(cluster, 0, "problem", kind="config_rejected")
    assert admin.metric(cluster, "pool_bytes") == 4 << 30, "a running flusher keeps its bound"

    def lease_s():
        shown = cluster.out("scontrol", "show", "reservation", env={"SLURM_TIME_FORMAT": "%s"})
        return int(re.search(r"EndTime=(\d+)", shown)[1]) - time.time()

    wait_for(lambda: lease_s() > 30, "a lease longer than the old one")
    victim.remove("hang")
    urgent.wait("COMPLETED")
    assert "lost no work" in victim.log and "undone" not in cluster.story(urgent.id)
    assert pids == [cluster.sandbox.pid(daemon) for daemon in ("planner", "node.n1")]
    assert not os.path.exists(elsewhere)
    path.write_text(good)
    for daemon in ("planner", "node.n1"):
        admin.reload(cluster, daemon)
    wait_for(lambda: not cluster.sandbox.status().problems, "the problems to go")


@pytest.mark.one_release
def test_hand_over_that_the_new_rules_forbid_is_undone(start_cluster):
    cluster = start_cluster(1)
    victim, good = cluster.counter(), cluster.sandbox.config_path.read_text()
    urgent = admin.held_up_hand_over(cluster, victim)

    for number, (change, why) in enumerate(
        [
            ({"urgent": [{"users": ["nobody"], "max_nodes": 1}]}, "it may no longer preempt"),
            ({"victims": {"partitions": []}}, f"job {victim.id} is now protected"),
            ({"preemption": {"mode": "observe"}}, "preemption.mode is now observe"),
        ]
    ):
        cluster.sandbox.config_path.write_text(good)
        admin.reload(cluster)
        wait_for(lambda n=number: admin.audit(cluster, action="mark")[n:], "a hand-over")
        admin.edit(cluster, **change)
        admin.reload(cluster)
        urgent.wait_why(f"hand-over undone: {why}")

    victim.remove("hang")
    victim.wait_more_steps()
    assert victim.restarts == 0 and not cluster.reservations()


@pytest.mark.one_release
def test_reload_reads_slurms_settings_again(start_cluster):
    cluster = start_cluster(1)
    cluster.sleeper()

    def can_clear_in_time():
        return (
            "not to be promised" not in cluster.json("plan", "--nodes=1", "--within=1m")["summary"]
        )

    assert can_clear_in_time()
    conf = cluster.sandbox.config_path.with_name("slurm.conf")
    conf.write_text(re.sub(r"KillWait=\d+", "KillWait=300", conf.read_text()))
    cluster.out("scontrol", "reconfigure")
    wait_for(
        lambda: re.search(r"KillWait += 300", cluster.out("scontrol", "show", "config")),
        "the new setting",
    )
    admin.reload(cluster)
    assert not can_clear_in_time()


def test_daemon_that_is_still_starting_takes_the_reload_and_then_tells_systemd(public_folder):
    path, log = public_folder / "moorage.toml", public_folder / "log"
    (public_folder / "sitecustomize.py").write_text(HANG_UP_WHILE_IMPORTING)
    os.mkfifo(path)
    with (
        socket.socket() as no_planner,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        log.open("w") as output,
    ):
        no_planner.bind(("127.0.0.1", 0))
        systemd.bind(str(public_folder / "notify"))
        systemd.settimeout(60)
        text = (
            f'[planner]\nhost = "127.0.0.1"\nport = {no_planner.getsockname()[1]}\n'
            f'[containers]\ncache_dir = "{public_folder}/images"\n'
            f'[node]\nrun_dir = "{public_folder}/run"\n'
        )
        daemon = subprocess.Popen(
            [sys.executable, "-m", "moorage", "daemon", "node", "--config", path],
            env=os.environ | {"PYTHONPATH": public_folder, "NOTIFY_SOCKET": systemd.getsockname()},
            stdout=output,
        )
        try:
            # This opens once the daemon is reading the old file.
            with path.open("w") as old:
                path.unlink()
                path.write_text(text + 'pool = "1G"\n')
                daemon.send_signal(signal.SIGHUP)
                old.write(text)

            assert systemd.recv(99) == b"READY=1"
            assert (public_folder / "run" / "node.sock").exists()
            wait_for(lambda: admin.audit_lines(log.read_text(), changed="node.pool"), "the reload")
        finally:
            daemon.kill()
            daemon.wait()


@pytest.mark.parametrize(
    "content", [None, b"\xff\xfe", b"[node", b"[node]\npool = 1e999", b"a = " + b"[" * 9999]
)
def test_no_file_ends_a_daemon_or_changes_its_configuration(tmp_path, content):
    path = tmp_path / "moorage.toml"
    path.write_text('[preemption]\nmode = "enforce"')
    site = Site(lambda: config.load(path))
    path.unlink()
    if content:
        path.write_bytes(content)
    site.reload()

    assert site.fault and site.config.preemption.mode == "enforce"


def test_manual_names_the_keys_that_need_a_restart():
    section = (ROOT / "docs" / "monitoring.md").read_text().partition("## The off switch")[0]
    for key in (*PLANNER_RESTART_KEYS, *NODE_RESTART_KEYS):
        name, field = key.split(".")
        assert hasattr(getattr(config.Config(), name), field) and f"`{key}`" in section
