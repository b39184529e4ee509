"""What is read from a real Slurm is what was asked of it."""

import pytest

from moorage.policies.cluster import Resources
from moorage.slurm import holdings, values
from moorage.slurm.commands import Commands
from moorage.slurm.queries import Queries


def test_demands_and_nodes_are_read_whatever_the_callers_defaults(start_cluster):
    cluster = start_cluster(
        3,
        slurm_conf={
            "SelectTypeParameters": "CR_Core_Memory",
            "GresTypes": "scratch",
            "PartitionName=main": "Nodes=ALL Default=YES MaxTime=2:00:00 OverTimeLimit=2",
            "OverTimeLimit": "UNLIMITED",
            "PartitionName=hidden": "Nodes=n3 Hidden=YES State=DOWN OverSubscribe=EXCLUSIVE",
            **{f"NodeName=n{n}": "Gres=scratch:4 Features=a,b" for n in (1, 2)},
        },
    )
    queries = Queries(Commands(cluster.env | {"SQUEUE_STATES": "CD", "SINFO_PARTITION": "hidden"}))

    def demand(*flags):
        # Not held: until its scheduler has seen a job, 24.11 shows a guess as its most nodes.
        job = cluster.sbatch("true", "--begin=now+1day", *flags)
        return queries.demand(queries.jobs()[job.id])

    def shape(*flags):
        asked = demand(*flags)
        return asked.nodes, asked.tasks, asked.memory_per_cpu_mb, asked.per_node

    assert shape("-n6", "--mem=1G") == (1, 6, 0, Resources(1, 1024))
    assert shape("-N2", "-n4", "--mem-per-cpu=300") == (2, 4, 300, Resources(1))
    assert shape("-n6", "--ntasks-per-node=2", "--mem=1")[1:] == (6, 0, Resources(2, 1))
    assert shape("-n2", "-c3", "--sockets-per-node=2")[1:] == (2, 0, Resources(3, layout=(2, 0, 0)))
    assert shape("-N1-2", "--mem=10", "--gres=scratch:3")[3] == Resources(1, 10, 0, {"scratch": 3})
    assert shape("-N2", "--mem-per-cpu=300")[2] == 300
    assert (demand("-n9", "-O").tasks, demand("-n9", "-O").overcommits) == (9, True)
    assert not demand("-N1-2", "-c2").overcommits
    assert (demand("-n4").max_nodes, demand("-N1", "-n4").max_nodes) == (None, 1)
    fussy = demand("-N2", "-wn1", "-xn3", "-Ca&b", "--exclusive", "-t90")
    assert (fussy.required, fussy.excluded, fussy.constraint) == ({"n1"}, {"n3"}, "a&b")
    assert (fussy.exclusive, fussy.time_limit_s, demand().exclusive) == (True, 5400, False)

    cluster.sleeper("-wn1", "--mem=500", "--gres=scratch:1")
    main, hidden = (queries.machine().partitions[name] for name in ("main", "hidden"))
    assert (main.default, main.up, main.exclusive, main.max_time_s) == (True, True, False, 7200)
    assert (hidden.default, hidden.up, hidden.exclusive) == (False, False, True)
    assert (main.over_time_s, hidden.over_time_s) == (120, float("inf"))
    assert main.nodes[0].features == {"a", "b"}
    assert main.nodes[0].free == Resources(3, 3500, 0, {"scratch": 3}, (4, 1, 1))


@pytest.mark.parametrize("one_by_one", [0, 99])
def test_holdings_are_read_and_no_jobs_text_can_forge_one(start_cluster, monkeypatch, one_by_one):
    monkeypatch.setattr(holdings, "_ONE_BY_ONE", one_by_one)
    shared = {
        "SelectTypeParameters": "CR_Core_Memory",
        "PartitionName=main": "Nodes=ALL Default=YES",
    }
    cluster = start_cluster(slurm_conf=shared)
    forged = "x\nJobId={} x\n     Nodes={} CPU_IDs=0-3 Mem=9 GRES=\n".format
    plain = cluster.sleeper("-wn1", "-c2", "--mem=500")
    liar = cluster.sleeper("-wn1", "--mem=1", f"--comment={forged(plain.id, 'n1')}")
    wide = cluster.sleeper("-N2", "-n3", "--mem-per-cpu=100")
    bomb = cluster.sleeper("-wn2", "--mem=1", f"--job-name={forged(99, 'n[1-99999999999]')}")
    array = cluster.sbatch("exec sleep 300", "-wn2", "--mem=7", "--array=3").wait("RUNNING")
    queries = Queries(Commands(cluster.env))

    read = queries.machine(queries.jobs().values()).holdings
    assert read.pop(liar.id) in ({}, {"n1": Resources(1, 1)})
    assert read == {
        plain.id: {"n1": Resources(2, 500)},
        wide.id: {"n1": Resources(1, 100), "n2": Resources(2, 200)},
        bomb.id: {},
        f"{array.id}_3": {"n2": Resources(1, 7)},
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("gres:gpu", {"gpu": 1}),
        ("gres/gpu:a100:2", {"gpu": 2, "gpu:a100": 2}),
        (
            "gpu:a100:2(S:0-1),gpu:t4:1(IDX:0,2),shard:8",
            {"gpu": 3, "gpu:a100": 2, "gpu:t4": 1, "shard": 8},
        ),
        ("gpu:(null):0(IDX:N/A)", {"gpu": 0}),
        ("bandwidth:no_consume:4K", {"bandwidth": 4096}),
        ("solver@db:2,viewer", {"solver@db": 2, "viewer": 1}),
    ],
)
def test_resource_counts_as_slurms_releases_print_them(text, expected):
    assert dict(values.counts(text)) == expected
