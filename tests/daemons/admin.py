"""What an administrator does to running daemons: edit, reload, read the audit lines, scrape."""

import json
import os
import signal
import socket
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from moorage import config
from moorage.sandbox import files
from moorage.slurm.plugins import write_submit_module
from tests.support import wait_for


def edit(cluster, /, **sections):
    path = cluster.sandbox.config_path
    path.write_text(files._toml(files._merged(config.read_table(path), sections)))


def reload(cluster, daemon="planner"):
    """Returns the reload's audit line."""
    before = len(audit(cluster, daemon, action="reload"))
    os.kill(cluster.sandbox.pid(daemon), signal.SIGHUP)
    return wait_for(lambda: audit(cluster, daemon, action="reload")[before:], "the reload")[0]


def switch(cluster, enabled):
    """As the planner's unit does it. Node daemons get no signal."""
    edit(cluster, cluster={"enabled": enabled})
    etc = cluster.sandbox.config_path.parent
    write_submit_module(etc, config.load(cluster.sandbox.config_path))
    # slurmctld compares whole seconds.
    later = max(time.time(), (etc / "job_submit.lua").stat().st_mtime + 1)
    os.utime(etc / "job_submit.lua", (later, later))
    heard = len(audit(cluster, "node.n1", action="switch", enabled=enabled))
    reload(cluster)
    wait_for(
        lambda: audit(cluster, "node.n1", action="switch", enabled=enabled)[heard:],
        "the node to hear of it",
    )


def audit_lines(text, **wanted):
    lines = (json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if wanted.items() <= line.items()]


def audit(cluster, daemon="planner", **wanted):
    return audit_lines(cluster.daemon_log(daemon), **wanted)


def serve_metrics(cluster):
    def listens():
        """Another test may take the port first."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster.metrics_port = port = probe.getsockname()[1]
        edit(cluster, planner={"metrics_host": "127.0.0.1", "metrics_port": port})
        reload(cluster)
        said = f"metrics on 127.0.0.1:{port}"
        wait_for(lambda: said in cluster.daemon_log("planner"), "the planner to try the port")
        return f"serving {said}" in cluster.daemon_log("planner")

    wait_for(listens, "a free port")


def get(cluster, path="/metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{cluster.metrics_port}{path}", timeout=60) as page:
        return page.read().decode()


def metric(cluster, name, **labels):
    """The sum of the series that match, of which there must be one."""
    values = [
        sample.value
        for family in text_string_to_metric_families(get(cluster))
        for sample in family.samples
        if sample.name == f"moorage_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"no series {name} {labels}"
    return sum(values)


def wait_metric(cluster, value, name, **labels):
    wait_for(lambda: metric(cluster, name, **labels) == value, f"{name} {labels} to be {value}")


def wait_problem(cluster, text):
    wait_for(lambda: text in "\n".join(cluster.sandbox.status().problems), repr(text))


def held_up_hand_over(cluster, victim, *flags):
    """An urgent job whose victim saves until its file `hang` is removed."""
    victim.touch("hang")
    urgent = cluster.urgent(*flags, within="10m")
    victim.wait_log("hanging")
    return urgent
