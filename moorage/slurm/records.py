"""Turns one row of Slurm's output into a job, a demand or a node."""

import grp
import math
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moorage.policies.cluster import Demand, Job, Node, Resources
from moorage.policies.needs import GPU
from moorage.slurm import values
from moorage.slurm.request import parse_request

JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "RestartCnt", "Name", "UserName"),
    *("UserID", "Account", "QOS", "Partition", "State", "Reason", "NodeList", "StartTime"),
    *("EndTime", "EligibleTime", "TimeLimit", "PriorityLong", "Dependency", "Reservation"),
    *("BatchFlag", "Requeue", "admin_comment", "OverSubscribe", "MCSLabel", "NumTasks"),
    *("tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task"),
)
_LAYOUT = ("Sockets", "Cores", "Threads")
DEMAND_FIELDS = (
    *("NumCPUs", "MinCpus", "cpus-per-task", "NTPerNode", "NTPerCore", "NTPerSocket"),
    *("MinMemory", "MinTmpDisk", "tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task"),
    *("OverSubscribe", "Feature", "ReqNodes", "Contiguous", "Licenses", *_LAYOUT),
    *("tres-per-socket", "cpus-per-tres", "mem-per-tres", "ReqSwitch", "NumTasks"),
)
NODE_FIELDS = (
    *("NodeList", "Partition", "Available", "OverSubscribe", "Time", "StateComplete"),
    *("CPUsState", "Memory", "AllocMem", "Disk", "features_act", "Gres", "GresUsed", *_LAYOUT),
)
_ASLEEP_STATES = {"powered_down", "powering_up", "power_up"}
# Any other word in a node's state (down, drain, fail, not_responding...) makes it unusable.
_USABLE_STATES = _ASLEEP_STATES | {
    *("idle", "mixed", "allocated", "completing", "reserved", "planned", "cloud", "dynamic_norm")
}


def read_job(row: dict[str, str]) -> Job:
    if row["ArrayTaskID"].isdecimal():
        # One element's raw id is also the whole array's, so commands must never be given it.
        address = f"{row['ArrayJobID']}_{row['ArrayTaskID']}"
    elif row["HetJobID"].strip("0"):
        address = row["HetJobID"]
    else:
        address = row["JobID"]
    batch = row["BatchFlag"] != "0"
    pending = row["State"] == "PENDING"
    waiting = "" if row["ArrayTaskID"].isdecimal() else row["ArrayTaskID"].partition("%")[0]
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::([1-9]\d*))?", waiting)
    return Job(
        id=address,
        restarts=int(row["RestartCnt"]),
        name=row["Name"],
        user=row["UserName"],
        uid=int(row["UserID"]),
        account=row["Account"].lower(),
        # 24.11 shows it as it was typed, and `--qos=LOW` must not escape a rule for `low`.
        qos=row["QOS"].lower(),
        partitions=tuple(row["Partition"].split(",")),
        state=row["State"],
        reason=row["Reason"],
        parts={int(row["JobID"]): values.node_names(row["NodeList"])},
        # For a pending job these two are the backfill scheduler's guesses.
        started_at=None if pending else values.instant(row["StartTime"]),
        ends_at=None if pending else values.instant(row["EndTime"]),
        eligible_at=values.instant(row["EligibleTime"]),
        time_limit_s=values.limit_s(row["TimeLimit"]),
        held=row["PriorityLong"] == "0",
        dependency=row["Dependency"],
        reservation=row["Reservation"],
        batch=batch,
        # An salloc shows Requeue=1 too.
        requeueable=batch and row["Requeue"] == "1",
        request=parse_request(row["admin_comment"]),
        shares_with=_shares_with(row),
        mcs_label=row["MCSLabel"],
        priority=int(row["PriorityLong"]),
        next_element=f"{row['ArrayJobID']}_{spans[0][0]}" if spans else "",
        elements=sum(len(range(int(a), int(b or a) + 1, int(by or 1))) for a, b, by in spans) or 1,
    )


def _shares_with(row: dict[str, str]) -> str:
    return row["OverSubscribe"].lower() if row["OverSubscribe"] in ("USER", "MCS") else ""


def may_share(row: dict[str, str]) -> bool:
    return bool(row["NodeList"]) and row["OverSubscribe"] != "NO"


def read_share(row: dict[str, str], nodes: Sequence[Resources], counts_memory: bool) -> float:
    """The largest part that a running job holds of its nodes' CPUs, memory or GPUs."""
    held = values.pairs(row["tres-alloc"].replace(",", " "))
    # GPUs are among its allocated resources only where the site accounts for them.
    gpus = max(
        values.number(held.get(GPU, "")),
        values.counts(row["tres-per-node"])[GPU] * len(nodes),
        values.counts(row["tres-per-job"])[GPU],
        values.counts(row["tres-per-task"])[GPU] * values.number(row["NumTasks"]),
    )
    parts = [
        (values.number(held.get("cpu", "")), sum(node.cpus for node in nodes)),
        (values.megabytes(held.get("mem", "")), counts_memory * sum(n.memory_mb for n in nodes)),
        (gpus, sum(node.gres.get(GPU, 0) for node in nodes)),
    ]
    return min(1, max((part / whole for part, whole in parts if whole), default=0) or 1)


def read_demand(job: Job, row: dict[str, str], shown: str, counts_memory: bool) -> Demand:
    """`shown` is scontrol's line. A job's name could imitate its fields, but to its own cost."""
    asked = values.pairs(row["tres-alloc"].replace(",", " "))
    # NumNodes is no minimum: for a range it is the most that Slurm would give.
    nodes = int(asked.get("node", 1))
    memory_mb = values.megabytes(row["MinMemory"])
    per_cpu = counts_memory and " MinMemoryCPU=" in shown
    cpus_per_task = values.number(row["cpus-per-task"]) or 1
    tasks = math.ceil((int(row["NumCPUs"]) or 1) / cpus_per_task)
    named_tasks = values.number(row["NumTasks"])
    # Past MaxMemPerCPU, Slurm widens the tasks and may leave its count of CPUs as it was.
    paid_for = values.megabytes(asked.get("mem", "")) // memory_mb if per_cpu and memory_mb else 0
    gres_per_task = values.counts(row["tres-per-task"])
    # Later releases of Slurm list --cpus-per-task here too.
    del gres_per_task["cpu"]
    gres = values.counts(row["tres-per-node"])
    for name, count in values.counts(row["tres-per-socket"]).items():
        gres[name] = max(gres[name], count * (_layout(row)[0] or 1))
    gres_in_all = values.counts(row["tres-per-job"])
    tasks_per_gpu = max(map(int, re.findall(r" NtasksPerTRES=(\d+)", shown)), default=0)
    if tasks_per_gpu:
        # Slurm then works out a count of nodes of its own.
        nodes = max([nodes, *map(int, re.findall(r" NumNodes=(\d+)", shown))])
    if tasks_per_gpu and not gres[GPU]:
        gres_in_all[GPU] = max(gres_in_all[GPU], math.ceil(named_tasks / tasks_per_gpu))
    return Demand(
        nodes=nodes,
        partitions=job.partitions,
        per_node=Resources(
            cpus=values.number(row["MinCpus"]),
            memory_mb=0 if per_cpu else memory_mb,
            disk_mb=values.megabytes(row["MinTmpDisk"]),
            gres=+gres,
            layout=_layout(row),
        ),
        waiting_since=job.eligible_at,
        # squeue shows a job that set no maximum as if it had.
        max_nodes=min(map(int, re.findall(r" NumNodes=\d+-(\d+) ", shown)), default=None),
        tasks=max(tasks, named_tasks),
        overcommits=max(int(row["NumCPUs"]), paid_for) < named_tasks * cpus_per_task,
        cpus_per_task=cpus_per_task,
        max_tasks_per_node=values.number(row["NTPerNode"]) or None,
        max_tasks_per_socket=values.number(row["NTPerSocket"]) or None,
        max_tasks_per_core=values.number(row["NTPerCore"]) or None,
        memory_per_cpu_mb=memory_mb if per_cpu else 0,
        cpus_per_gpu=max(values.counts(row["cpus-per-tres"])[GPU], tasks_per_gpu * cpus_per_task),
        memory_per_gpu_mb=values.counts(row["mem-per-tres"])[GPU],
        gres_per_task=+gres_per_task,
        gres_in_all=+gres_in_all,
        exclusive=row["OverSubscribe"] == "NO",
        shares_with=_shares_with(row),
        uid=job.uid,
        mcs_label=job.mcs_label,
        bound_to_gres=bool(row["tres-per-socket"] or tasks_per_gpu)
        or " GresEnforceBind=Yes" in shown,
        max_switches=values.number(row["ReqSwitch"]) or None,
        constraint=row["Feature"],
        required=frozenset(values.node_names(row["ReqNodes"])),
        excluded=frozenset(values.node_names(row["%x"])),
        contiguous=row["Contiguous"] == "1",
        time_limit_s=job.time_limit_s,
        licenses=values.counts(row["Licenses"]),
    )


def default_memory_mb(rules: Mapping[str, str]) -> tuple[int, int] | None:
    """For each CPU and for each node, of a partition or of the cluster."""
    per_cpu, per_node = (rules.get(key, "") for key in ("DefMemPerCPU", "DefMemPerNode"))
    if per_cpu.isdecimal():
        return int(per_cpu), 0
    return (0, int(per_node)) if per_node.isdecimal() else None


def admits(rules: dict[str, str], job: Job) -> bool:
    try:
        gids = os.getgrouplist(job.user, pwd.getpwuid(job.uid).pw_gid)
        groups = {grp.getgrgid(gid).gr_name for gid in gids}
    except KeyError:
        groups = set()
    mine = {"Accounts": {job.account}, "Qos": set(job.qos.split(",")), "Groups": groups}
    for kind, own in mine.items():
        fold = str if kind == "Groups" else str.lower
        allowed = set(fold(rules.get(f"Allow{kind}", "ALL")).split(","))
        denied = set(filter(None, fold(rules.get(f"Deny{kind}", "")).split(",")))
        if own & denied or not (own | {fold("ALL")}) & allowed:
            return False
    return True


def _layout(row: dict[str, str]) -> tuple[int, int, int]:
    sockets, cores, threads = (values.number(row[name]) for name in _LAYOUT)
    return sockets, cores, threads


def threads_per_cpu(row: dict[str, str]) -> int:
    """More than one on a node whose CPUs, as Slurm counts them, are its cores."""
    sockets, cores, threads = _layout(row)
    return threads if row["CPUsState"].endswith(f"/{sockets * cores}") and threads else 1


def read_node(row: dict[str, str], details: Mapping[str, str], switch: str) -> Node:
    """`details` are scontrol's, which alone tells what the system keeps for itself."""
    busy_cpus, _, _, cpus = map(int, row["CPUsState"].split("/"))
    sockets, cores, threads = _layout(row)
    gres = values.counts(row["Gres"])
    total = Resources(
        cpus=values.number(details.get("CPUEfctv", "")) or cpus,
        memory_mb=int(row["Memory"]) - values.megabytes(details.get("MemSpecLimit", "")),
        disk_mb=int(row["Disk"]),
        gres=dict(gres),
        layout=(sockets, cores, threads // threads_per_cpu(row)),
    )
    states = set(row["StateComplete"].lower().split("+"))
    return Node(
        name=row["NodeList"],
        up=states <= _USABLE_STATES,
        asleep=bool(states & _ASLEEP_STATES),
        features=frozenset(row["features_act"].split(",")),
        total=total,
        free=replace(
            total,
            cpus=total.cpus - busy_cpus,
            memory_mb=total.memory_mb - int(row["AllocMem"]),
            gres=dict(gres - values.counts(row["GresUsed"])),
        ),
        switch=switch,
    )
