"""Runs chosen checks, and reads what they found."""

import os
from unittest import mock

from moorage import config
from moorage.doctor.examination import examine
from moorage.doctor.host import Host, observe

# No test depends on speed.
PATIENT_S = 120


def host_of(cluster, *roles):
    with mock.patch.dict(os.environ, cluster.env, clear=True):
        return observe(None, roles, None, PATIENT_S)


def made_up(root, site=None, node=None, **live):
    """A host whose /sys, /proc and /etc lie in `root`, with a controller's answers given."""
    return Host(
        root / "moorage.toml",
        PATIENT_S,
        site=config.from_table(site or {}, "moorage.toml"),
        roles=("controller", "node"),
        node="n1",
        environment={"PATH": str(root / "bin")},
        live={"slurm_version": ["24.11.5"]} | {key.lower(): [live[key]] for key in live},
        nodes={"n1": {"NodeHostName": "localhost", "RealMemory": "1000"} | (node or {})},
        root=root,
    )


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        if text.startswith("#!"):
            (root / name).chmod(0o755)


def lines(host, *checks):
    return [f"{f.level}: {f.text} => {f.fix}" for f in examine(host, checks)]


def alarms(host, *checks):
    return [line for line in lines(host, *checks) if line.startswith(("warning", "error"))]


def assert_says(found, *expected):
    """One line for each entry of `expected`, in order, with all its parts, which `...` parts."""
    assert len(found) == len(expected), found
    for line, parts in zip(found, expected, strict=True):
        assert all(part in line for part in parts.split("...")), (line, parts)
