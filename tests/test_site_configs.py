"""Each example site is valid, a real slurmctld takes its lines, and the two files agree."""

import re
import tomllib
from collections import defaultdict
from dataclasses import replace

import pytest

from moorage import config
from moorage.slurm.values import counts, node_names, pairs
from tests.accounting import add_accounts
from tests.doctor.reports import assert_says, host_of, lines, write
from tests.support import ROOT, moorage

SITES = sorted(path.parent for path in (ROOT / "site_configs").glob("*/moorage.toml"))
# A database takes long to make.
_MARKS = {"beamline": [pytest.mark.one_release, pytest.mark.lasts(15)]}
each_site = pytest.mark.parametrize(
    "site", [pytest.param(site, id=site.name, marks=_MARKS.get(site.name, ())) for site in SITES]
)


def test_the_readme_lists_the_three_sites():
    listed = re.findall(r"(?m)^\| \[`([\w-]+)/`", (ROOT / "site_configs/README.md").read_text())
    assert sorted(listed) == [site.name for site in SITES] and len(SITES) == 3


@each_site
def test_config_check_has_nothing_to_say(site):
    done = moorage("config", "check", site / "moorage.toml")
    assert (done.returncode, done.stdout) == (0, f"{site / 'moorage.toml'} is valid.\n")


def settings_of(text):
    """As the sandbox takes them. Slurm neither looks up nor calls a FUTURE node."""
    settings = {}
    for line in re.findall(r"(?m)^\w.*", text):
        first, _, rest = line.partition(" ")
        if line.startswith("NodeName="):
            # The sandbox takes `NodeName=` for one of its own, and Slurm ignores the case.
            settings[first.lower()] = f"{rest} State=FUTURE"
        elif line.startswith("PartitionName="):
            settings[first] = rest
        else:
            settings.update([line.split("=", 1)])
    return settings


@pytest.mark.slurm
@each_site
def test_slurm_takes_the_lines_and_doctor_finds_that_they_fit(site, request, tmp_path):
    text = (site / "slurm.conf").read_text()
    accounts = re.findall(r"(?m)^#\s+sacctmgr (.*)", text)
    settings = request.getfixturevalue("database").settings if accounts else {}
    settings = settings | settings_of(text) | {"PartitionName=main": "Nodes=n1"}
    policy = tomllib.loads((site / "moorage.toml").read_text())
    # No port but the sandbox's own is ours to take.
    del policy["planner"]
    cluster = request.getfixturevalue("start_cluster")(1, site=policy, slurm_conf=settings)
    if accounts:
        add_accounts(cluster, *accounts)

    host = host_of(cluster)
    assert set(host.partitions) == {"main", *re.findall(r"(?m)^PartitionName=(\S+)", text)}
    assert host.seconds("KillWait") == 30
    said = lines(host, "partitions", "accounting", "timing", "preemption", "submit")
    assert [line for line in said if not line.startswith("ok")] == []
    assert sum("that moorage.toml names exists" in line for line in said) == (3 if accounts else 1)
    if "gpu_model" in policy:
        # Slurm shows no FUTURE node, and the sandbox leaves cgroups alone.
        up = replace(host, nodes=nodes_of(site))
        assert_says(lines(up, "shares"), "ok: the shards of share[1-2]", "warning: devices")
    if accounts:
        rule = {"accounts": ["BeamLine", "beamlien"], "qos": ["OnCall"], "max_nodes": 1}
        typed = replace(host, site=config.from_table({"urgent": [rule]}, site.name))
        assert_says(lines(typed, "accounting"), "error...beamlien...did you mean beamline?", "ok")

    # As if on each kind of node, with no more memory than Slurm is told of, and flushing behind.
    if "flush_behind" in policy:
        policy["flush_behind"]["mode"] = "enforce"
    for row in rows(site / "slurm.conf"):
        name = node_names(row["NodeName"])[0]
        write(tmp_path, {"proc/meminfo": f"MemTotal: {int(row['RealMemory']) << 10} kB\n"})
        node = replace(host, node=name, nodes={name: row}, root=tmp_path)
        node.site = config.from_table(policy, site.name)
        assert lines(node, "memory")[0].startswith("ok")


def rows(path, key="NodeName"):
    return list(map(pairs, re.findall(rf"(?m)^{key}=.*", path.read_text())))


def nodes_of(site):
    """As the controller would show them."""
    conf, partitions = site / "slurm.conf", defaultdict(list)
    for row in rows(conf, "PartitionName"):
        for name in node_names(row["Nodes"]):
            partitions[name].append(row["PartitionName"])
    return {
        name: row | {"Partitions": ",".join(partitions[name])}
        for row in rows(conf)
        for name in node_names(row["NodeName"])
    }


def test_gres_conf_has_what_slurm_conf_counts():
    site, devices = ROOT / "site_configs/gpu-lab", defaultdict(list)
    for row in rows(site / "gres.conf"):
        count = row.get("Count") or len(node_names(row["File"].removeprefix("/dev/")))
        devices[row["NodeName"]].append(f"{row['Name']}:{row['Type']}:{count}")
    assert {nodes: counts(",".join(gres)) for nodes, gres in devices.items()} == {
        row["NodeName"]: counts(row["Gres"]) for row in rows(site / "slurm.conf")
    }
