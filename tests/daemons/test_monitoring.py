"""Metrics and audit lines of real hand-overs."""

import contextlib
import re
import signal
import socket
import urllib.error
from typing import get_args

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moorage.daemons import audit
from moorage.daemons.planner.reports import Reports
from moorage.protocol.cluster import Report, Vitals
from tests.daemons import admin
from tests.support import ROOT, wait_for

MANUAL = ROOT / "docs" / "monitoring.md"
NAME = 'x"}\n{"audit": 1, "action": "forged"}\x1b[2J'


def test_hand_over_is_first_observed_and_then_done_with_a_line_and_a_count_for_each_act(
    start_cluster,
):
    cluster = start_cluster(3, site={"preemption": {"mode": "observe"}})
    admin.serve_metrics(cluster)
    saver, sleeper = cluster.counter("-wn1", f"--job-name={NAME}"), cluster.sleeper("--no-requeue")
    script = "trap 'exit 0' USR1; echo up; while :; do sleep 0.1; done"
    signalled = cluster.sbatch(script, "--ckpt-signal=B:USR1").wait_log("up").wait_askable()
    cluster.out("moorage", "rehearse", saver.id)
    admin.wait_metric(cluster, 1, "flushers", state="serving")
    saver.let_age(2)
    urgent = cluster.urgent("-N3", f"--job-name={NAME}", within="5m").wait_why("observe mode")

    def acts(job, daemon="planner", **wanted):
        return [line["action"] for line in admin.audit(cluster, daemon, job=job.id, **wanted)]

    assert acts(urgent) == acts(urgent, outcome="observed") == ["reserve"]
    assert acts(saver, outcome="observed") == ["mark", "requeue"]
    assert acts(sleeper, outcome="observed") == ["mark", "cancel"]
    assert not cluster.reservations()
    admin.wait_metric(cluster, 1, "urgent_jobs", state="waiting")

    admin.edit(cluster, preemption={"mode": "enforce"})
    admin.reload(cluster)
    wait_for(lambda: "unreserve" in acts(urgent), "the hand-over's end")
    assert acts(urgent, outcome="done")[:2] == ["reserve", "attach"]
    (reserved,) = admin.audit(cluster, action="reserve", outcome="done")
    assert (reserved["nodes"], reserved["daemon"]) == ("n[1-3]", "planner")
    assert set(reserved["victims"].split(",")) == {saver.id, sleeper.id, signalled.id}
    (cancelled,) = admin.audit(cluster, action="cancel", outcome="done")
    assert cancelled["why"] == f"for urgent job {urgent.id}" and cancelled["lost_node_s"] > 2
    assert cancelled["uid"] == int(sleeper.field("UserID"))
    (requeued,) = admin.audit(cluster, action="requeue", outcome="done", job=saver.id)
    assert (requeued["result"], requeued["lost_node_s"]) == ("saved", 0)
    assert admin.audit(cluster, action="rehearse", job=saver.id)[0]["save_s"] > 0
    wait_for(lambda: "release" in acts(saver), "the release")
    assert {"mark", "unmark"} <= set(acts(saver, outcome="done"))
    assert acts(saver, "node.n1")[:3] == ["start-flusher", "rehearse", "mark"]
    if admin.audit(cluster, action="mark", outcome="done", job=signalled.id)[0].get("asked_by"):
        assert admin.audit(cluster, action="signal", job=signalled.id)[0]["signal"] == "B:USR1"

    admin.wait_metric(cluster, 1, "deadlines_total", outcome="met", mode="enforce")
    assert admin.metric(cluster, "urgent_wait_seconds_count") == 1
    assert admin.metric(cluster, "evictions_total") == 3
    assert admin.metric(cluster, "evictions_total", result="killed") >= 1
    assert admin.metric(cluster, "evictions_total", result="saved") >= 1
    stops = [line for line in admin.audit(cluster, outcome="done") if "lost_node_s" in line]
    lost = sum(line["lost_node_s"] for line in stops)
    assert admin.metric(cluster, "work_lost_node_seconds_total") == pytest.approx(lost, abs=0.01)
    marks = sum(len(admin.audit(cluster, f"node.n{n}", action="mark")) for n in (1, 2, 3))
    admin.wait_metric(cluster, marks, "actions_total", daemon="node", action="mark")
    assert admin.metric(cluster, "slurm_call_seconds_count", kind="change") >= 6
    assert "forged" not in admin.get(cluster) and not admin.audit(cluster, action="forged")


@pytest.mark.one_release
def test_what_an_administrator_would_be_woken_for(start_cluster):
    cluster = start_cluster(1, site={"victims": {"partitions": []}, "planner": {"poll": "1s"}})
    admin.serve_metrics(cluster)
    sleeper = cluster.sleeper()
    late = cluster.urgent(within="1s")
    admin.wait_metric(cluster, 1, "deadlines_total", outcome="missed")
    admin.wait_metric(cluster, 1, "urgent_jobs", state="late")

    cluster.sandbox.kill("node.n1", signal.SIGTERM)
    admin.wait_metric(cluster, 1, "nodes", state="missing")
    assert admin.metric(cluster, "nodes", state="connected") == 0

    broken = cluster.sandbox.folder / "bin" / "scontrol"
    draft = cluster.work / "draft"
    draft.write_text(
        '#!/bin/sh\n[ "$1" = create ] && echo "no, no" >&2 && exit 1\n'
        'PATH=${PATH#*bin:} exec scontrol "$@"\n'
    )
    draft.chmod(0o755)
    draft.replace(broken)
    admin.edit(cluster, victims={"partitions": ["*"]}, planner={"slurm_backend": "commands"})
    cluster.sandbox.kill("planner")
    cluster.sandbox.start("planner")
    wait_for(lambda: admin.audit(cluster, action="reserve", outcome="failed"), "a failure")
    wait_for(lambda: admin.metric(cluster, "slurm_errors_total", kind="change") >= 2, "a retry")
    (failure,) = admin.audit(cluster, action="reserve")
    assert "no, no" in failure["error"]

    cluster.out("scancel", sleeper.id)
    late.wait("COMPLETED")
    admin.wait_metric(cluster, 1, "urgent_wait_seconds_count")
    assert admin.metric(cluster, "deadlines_total") == 0, "the last planner has counted it"


@pytest.mark.one_release
def test_metrics_port_outlasts_bad_callers_and_serves_what_the_manual_lists(start_cluster):
    cluster = start_cluster(1)
    admin.serve_metrics(cluster)
    address = ("127.0.0.1", cluster.metrics_port)
    with contextlib.ExitStack() as stack:
        for sent in [b""] * 80 + [b"\xff\r\n\r\n", b"POST /metrics HTTP/1.1\r\n\r\n", bytes(99999)]:
            with contextlib.suppress(ConnectionError):
                stack.enter_context(socket.create_connection(address, 30)).sendall(sent)
        families = list(text_string_to_metric_families(admin.get(cluster)))
    with pytest.raises(urllib.error.HTTPError, match="404"):
        admin.get(cluster, "/")

    served = {f.name + "_total" * (f.type == "counter") for f in families}
    named = set(re.findall(r"\bmoorage_\w+", MANUAL.read_text()))
    listed = {re.sub("_(bucket|count|sum)$", "", name) for name in named}
    assert {name for name in served if not name.startswith("process_")} == listed

    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster.metrics_port = taken.getsockname()[1]
        admin.edit(cluster, planner={"metrics_port": cluster.metrics_port})
        admin.reload(cluster)
        admin.wait_problem(cluster, "Address already in use")


def test_manual_lists_every_action():
    for action in (*get_args(audit.PlannerAction), *get_args(audit.NodeAction)):
        assert f"`{action}`" in MANUAL.read_text()


def test_nodes_counts_never_fall_and_none_is_counted_twice():
    reports = Reports()

    def hear(node, age_s, marks):
        # The node's clock is far from the planner's.
        vitals = Vitals(started_at=1000 - age_s, actions=(("mark", "done", marks),))
        reports.receive(node, Report(1000, 0, (), vitals))
        return reports.actions().get(("mark", "done"), 0)

    assert hear("older than the planner", 500, marks=7) == 0
    assert hear("older than the planner", 500, marks=9) == 2
    reports.disconnect("older than the planner")
    assert hear("older than the planner", 500, marks=9) == 2
    assert hear("older than the planner", 1, marks=1) == 3
    assert hear("new", 0, marks=4) == 7
