"""Each example site is valid, a real slurmctld takes its lines, and the two files agree."""

import re
import tomllib
from dataclasses import replace

import pytest

from moorage import config
from moorage.slurm.values import node_names, pairs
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
    if accounts:
        rule = {"accounts": ["BeamLine", "beamlien"], "qos": ["OnCall"], "max_nodes": 1}
        typed = replace(host, site=config.from_table({"urgent": [rule]}, site.name))
        assert_says(lines(typed, "accounting"), "error...beamlien...did you mean beamline?", "ok")

    # As if on one of its nodes, with no more memory than Slurm is told of, and flushing behind.
    (row,) = map(pairs, re.findall(r"(?m)^NodeName=.*", text))
    name = node_names(row["NodeName"])[0]
    write(tmp_path, {"proc/meminfo": f"MemTotal: {int(row['RealMemory']) << 10} kB\n"})
    if "flush_behind" in policy:
        policy["flush_behind"]["mode"] = "enforce"
    node = replace(host, node=name, nodes={name: row}, root=tmp_path)
    node.site = config.from_table(policy, site.name)
    assert lines(node, "memory")[0].startswith("ok")
