"""What `moorage doctor` says of shared GPUs, on made-up hosts with the stand-in NVML."""

import os
import socket
from dataclasses import replace

import pytest

from moorage.install import slurm_conf
from moorage.install.tree import Tree
from tests.doctor.reports import alarms, assert_says, host_of, lines, made_up, write
from tests.gpus import stand_in
from tests.gpus.stand_in import MODEL

T4 = {"type": "T4", "memory": "4G", "shards": 4}
GRES = "gpu:a100:2(S:0),shard:a100:16(S:0)"
OLD = {"SLURM_VERSION": "23.11.4"}
CGROUP_V2 = {"sys/fs/cgroup/cgroup.controllers": ""}


def sharing(root, *nodes, models=(MODEL,), gpus=None, pairing=None, **live):
    """Each node is its Gres, and after a space its partitions, if not just `share`."""
    site = {"gpus": {"partitions": ["share"], **(gpus or {})}, "gpu_model": list(models)}
    slurm = {
        "SelectType": "select/cons_tres",
        "GresTypes": "gpu,shard",
        "TaskPlugin": "task/cgroup",
    }
    host = made_up(root, site | {"pairing": pairing or {}}, **slurm | live)
    host.partitions = {name: {"OverSubscribe": "NO"} for name in ("share", "more", "whole")}
    host.nodes = {}
    for at, node in enumerate(nodes or [GRES], 1):
        gres, _, partitions = node.partition(" ")
        host.nodes[f"n{at}"] = {"Gres": gres, "Partitions": partitions or "share"}
    return host


TWO = {"partitions": ["share", "more"]}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([GRES, "gpu:a100:2,shard:a100:8", "gpu:h100:8 whole"], OLD, ["ok: the shards of n[1-2]"]),
        (["gpu:a100:1,gpu:t4:2,shard:a100:8,shard:t4:8"], {"models": [MODEL, T4]}, ["ok"]),
        (["gpu:a100:2,shard:16"], {}, ["ok"]),
        ([], {"gpus": {"mode": "off"}, "GresTypes": "gpu"}, []),
        ([], {"SelectType": "select/linear"}, ["error...select/linear...cons_tres"]),
        ([], {"GresTypes": "gpu,nic"}, ["error...lacks shard...GresTypes=gpu,nic,shard"]),
        ([], {"ConstrainDevices": "no"}, ["ok", "warning...not its own...ConstrainDevices=yes"]),
        ([], {"ConstrainDevices": "yes", "TaskPlugin": "task/none"}, ["ok", "warning...cgroup"]),
        ([GRES, "gpu:a100:2", "gpu:a100:4"], {}, ["error: n[2-3]: no shards"]),
        ([GRES, ""], {}, ["ok", "warning: n2: no shards"]),
        ([GRES, "gpu:t4:1,shard:t4:4"], {}, ["error: n2: shards of type t4...[[gpu_model]]"]),
        ([GRES, "gpu:2,shard:16"], {}, ["error: n2: shards of no type"]),
        (["gpu:a100:2,shard:a100:12"], {}, ["error...12 shards on 2 x a100...shard:a100:16"]),
        (["gpu:a100:2,shard:a100:24"], {}, ["error...24 shards on 2 x a100...shard:a100:16"]),
        ([], {"models": [MODEL, T4]}, ["error...share has shards of T4...take the [[gpu_model]]"]),
        (
            [f"{GRES} share,more", "gpu:t4:1,shard:t4:4 more"],
            {"models": [MODEL, T4], "gpus": TWO},
            ["error...partition share has shards of T4...partitions to more"],
        ),
        (
            [f"{GRES} share,more"],
            {"models": [MODEL | {"partitions": ["share"]}], "gpus": TWO},
            ["error: n1: a100 is in partition more...add more"],
        ),
        ([], OLD | {"gpus": {"shares_only": False}}, ["error...23.11.4...shares_only = true"]),
        ([f"{GRES} whole,share"], OLD, ["error...wants it whole...take n1 out of whole"]),
        (
            [f"{GRES} whole,share"],
            {"SLURM_VERSION": "23.11.10", "gpus": {"shares_only": False}},
            ["ok"],
        ),
        ([], {"pairing": {"mode": "enforce"}}, ["ok", "note...add LL_SHARED_GRES"]),
        ([], {"pairing": {"mode": "enforce"}, "SelectTypeParameters": "LL_SHARED_GRES"}, ["ok"]),
        ([], {"pairing": {"mode": "enforce"}, "SLURM_VERSION": "23.02.7"}, ["ok"]),
    ],
)
def test_slurms_shards_are_compared_with_the_models(tmp_path, nodes, options, expected):
    assert_says(lines(sharing(tmp_path, *nodes, **options), "shares"), *expected)


def test_a_partition_that_is_exclusive_or_missing_is_named_once(tmp_path):
    host = sharing(tmp_path, gpus={"partitions": ["share", "mroe"]})
    host.partitions["share"] = {"OverSubscribe": "EXCLUSIVE"}
    assert_says(
        lines(host, "partitions", "shares"),
        "error: gpus.partitions names mroe...did you mean more?",
        "error: partition share gives each job a whole node...OverSubscribe=EXCLUSIVE",
    )


def test_shards_with_no_type_are_found_in_slurm_conf_and_what_it_includes(tmp_path):
    nodes = (
        "NodeName=DEFAULT Gres=gpu:a100:2,shard:16\nNodeName=n[1-2] CPUs=4\n"
        "NodeName=n3 \\\n  gres=gpu:a100:2,shard:a100:16\nNodeName=other\n"
    )
    write(tmp_path, {"etc/slurm/slurm.conf": "Include nodes.conf\n", "etc/slurm/nodes.conf": nodes})
    host = sharing(tmp_path, GRES, GRES, GRES)
    host.conf = slurm_conf.read(Tree(tmp_path), None)
    assert_says(alarms(host, "shares"), "warning: n[1-2]: slurm.conf gives shards no type")


@pytest.fixture
def node(tmp_path, built_stand_in):
    def make(*gres, has=(MODEL, MODEL), total_mib=10240, files=CGROUP_V2, **options):
        gpus = stand_in.Gpus(tmp_path / "gpus", built_stand_in, [has], total_mib)
        write(tmp_path, files)
        host = sharing(tmp_path, *gres, **options)
        host.environment |= gpus.environment | {"SLURMD_NODENAME": "n1"}
        return host

    return make


FITS = "ok...a100 stand for 8.0 GiB...has 10.0 GiB for jobs...2.0 GiB for leases"


def test_a_node_lists_its_means_and_sets_no_limit(node, tmp_path):
    host = node(gpus={"mode": "enforce"}, files=CGROUP_V2 | {"gpus/n1/0/limits": ""})
    assert_says(lines(host, "limits"), FITS, "ok: shares are held by: driver, allocator, watch")
    assert (tmp_path / "gpus/n1/0/limits").read_text() == ""
    host.live["cgroupplugin"] = ["cgroup/v1"]
    assert_says(lines(host, "limits"), FITS, "note...cgroup v2", "ok...by: allocator, watch")


def test_a_model_may_not_have_the_memory_that_the_driver_keeps(node):
    found = alarms(node(total_mib=8160), "limits")
    assert_says(found, 'error...stand for 8.0 GiB...gpu_model.memory to "8160M"')


def test_each_model_of_a_mixed_node_is_set_against_its_own_gpus(node):
    gres = "gpu:a100:1,gpu:t4:1,shard:a100:8,shard:t4:4"
    host = node(gres, has=[MODEL, T4 | {"memory": "3G"}], total_mib=None, models=[MODEL, T4])
    assert_says(alarms(host, "limits"), "error...one T4 stand for 4.0 GiB...has 3.0 GiB")


def test_a_lost_gpu_and_an_exclusive_one_are_errors(node):
    host = node(files={"gpus/n1/0/lost": "", "gpus/n1/1/exclusive": ""})
    assert_says(alarms(host, "limits"), "error...read GPU 0", "error...nvidia-smi -i 1 -c DEFAULT")


def test_mps_must_answer_and_then_may_have_an_exclusive_gpu(node, tmp_path, monkeypatch):
    terms = {"mode": "enforce", "means": ["mps"], "mps_dir": "/proc/self/cwd"}
    host = node(gpus=terms, files={"gpus/n1/1/exclusive": ""})
    # A socket's path is short.
    monkeypatch.chdir(tmp_path)
    assert_says(lines(host, "limits"), FITS, "warning: no MPS control daemon", "ok...by: watch")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.bind("control")
        control.listen()
        assert_says(lines(host, "limits"), FITS, "note...multiuser-server", "ok...by: mps, watch")
        host.site = sharing(tmp_path, gpus=terms | {"mode": "observe"}).site
        assert not alarms(host, "limits")


def test_a_driver_that_hangs_is_a_finding(node, tmp_path):
    host = node()
    (tmp_path / "gpus/n1/0/total").unlink()
    os.mkfifo(tmp_path / "gpus/n1/0/total")
    assert_says(lines(replace(host, timeout_s=1), "limits"), "error: NVML fails...no answer in 1")


def test_a_node_without_shards_is_not_asked(node):
    assert lines(node("gpu:a100:2"), "limits") == []


def test_a_unit_that_hides_the_gpus_is_an_error_until_a_drop_in_opens_it(node, tmp_path):
    unit = "etc/systemd/system/moorage-node.service"
    host = node(files={unit: "PrivateDevices=yes\n"})
    assert_says(alarms(host, "limits"), "error...access to the GPUs...`moorage install`")
    write(tmp_path, {f"{unit}.d/site.conf": "PrivateDevices=no\n"})
    assert alarms(host, "limits") == []


def test_real_slurm_shows_what_the_checks_read(gpu_cluster):
    untyped = {"NodeName=n2": "Gres=gpu:T4:1,shard:4"}
    exclusive = {"PartitionName=alone": "Nodes=n1 OverSubscribe=EXCLUSIVE"}
    models = [MODEL, T4 | {"partitions": ["main"]}]
    cluster = gpu_cluster(
        [MODEL, MODEL],
        [T4],
        slurm_conf=untyped | exclusive,
        gpus={"partitions": ["main", "alone"]},
        gpu_model=models,
    )
    host = replace(host_of(cluster), node="n1")
    host.environment["SLURMD_NODENAME"] = "n1"
    assert_says(
        alarms(host, "partitions", "shares", "limits"),
        "warning: devices are not constrained",
        "error: partition alone gives each job a whole node",
        "error: n2: slurm.conf gives shards no type",
    )
    assert "leaves 0 B for leases" in lines(host, "limits")[0]
