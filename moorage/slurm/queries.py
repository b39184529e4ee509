"""Reads Slurm's state into the values that policies take."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Reservation, Resources
from moorage.slurm import values
from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.request import parse_request

_JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "RestartCnt", "Name", "UserName"),
    *("UserID", "Account", "QOS", "Partition", "State", "Reason", "NodeList", "StartTime"),
    *("EndTime", "EligibleTime", "TimeLimit", "PriorityLong", "Dependency", "Reservation"),
    *("BatchFlag", "Requeue", "admin_comment"),
)
_LAYOUT = ("Sockets", "Cores", "Threads")
_DEMAND_FIELDS = (
    *("NumNodes", "NumCPUs", "MinCpus", "cpus-per-task", "NTPerNode", "NTPerCore", "NTPerSocket"),
    *("MinMemory", "MinTmpDisk", "tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task"),
    *("OverSubscribe", "Feature", "ReqNodes", "Contiguous", "Licenses", *_LAYOUT),
)
_NODE_FIELDS = (
    *("NodeList", "Partition", "Available", "OverSubscribe", "Time", "StateComplete"),
    *("CPUsState", "Memory", "AllocMem", "Disk", "features_act", "Gres", "GresUsed", *_LAYOUT),
)
_ASLEEP_STATES = {"powered_down", "powering_up", "power_up"}
# Any other word in a node's state (down, drain, fail, not_responding...) makes it unusable.
_USABLE_STATES = _ASLEEP_STATES | {
    *("idle", "mixed", "allocated", "completing", "reserved", "planned", "cloud", "dynamic_norm")
}


@dataclass(frozen=True)
class Settings:
    """The parts of slurm.conf that bear on planning."""

    kill_wait_s: int
    boot_s: int
    enforces_accounts: bool
    enforces_qos: bool
    private_jobs: bool


class Queries:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def jobs(self) -> dict[str, Job]:
        """Every job that is pending, running or completing, by id."""
        return self._jobs()

    def job(self, job_id: str) -> Job | None:
        """One job, also if it ended in the last few minutes."""
        try:
            jobs = self._jobs("--states=all", f"--jobs={job_id}")
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        by_raw_id = {str(raw_id): job for job in jobs.values() for raw_id in job.parts}
        return jobs.get(job_id) or by_raw_id.get(job_id)

    def _jobs(self, *selection: str) -> dict[str, Job]:
        jobs: dict[str, Job] = {}
        rows = self._commands.table(["squeue", *selection], _JOB_FIELDS)
        # By raw id, so that a heterogeneous job's leader comes before its other parts.
        for row in sorted(rows, key=lambda row: int(row["JobID"])):
            job = _job(row)
            if leader := jobs.get(job.id):
                job = replace(
                    leader,
                    parts={**leader.parts, **job.parts},
                    partitions=tuple(dict.fromkeys(leader.partitions + job.partitions)),
                    state="COMPLETING" if job.state == "COMPLETING" else leader.state,
                )
            jobs[job.id] = job
        return jobs

    def demand(self, job: Job) -> Demand:
        only = ["squeue", f"--jobs={job.id}"]
        # Excluded nodes have a code but no name, and the two kinds cannot be mixed.
        rows = self._commands.table(only, _DEMAND_FIELDS) + self._commands.table(only, ["%x"])
        if len(rows) != 2:
            raise SlurmError(f"job {job.id} has left the queue")
        return _demand(job, rows[0] | rows[1], self._max_nodes(job))

    def _max_nodes(self, job: Job) -> int | None:
        """squeue shows a job that set no maximum as if it had. scontrol does not."""
        text = self._commands.run("scontrol", "--oneliner", "show", "job", job.id)
        # A job's name could imitate the field, but only to its own cost.
        maxima = re.findall(r" NumNodes=\d+-(\d+) ", text)
        return min(map(int, maxima), default=None)

    def machine(self) -> Machine:
        rows = defaultdict(list)
        for row in self._commands.table(["sinfo", "--Node"], _NODE_FIELDS):
            rows[row["Partition"]].append(row)
        partitions = [
            Partition(
                name=name.rstrip("*"),
                nodes=tuple(_node(row) for row in members if row["NodeList"]),
                up=members[0]["Available"] in ("up", "drain"),
                default=name.endswith("*"),
                exclusive=members[0]["OverSubscribe"] == "EXCLUSIVE",
                max_time_s=values.limit_s(members[0]["Time"]),
            )
            for name, members in rows.items()
        ]
        return Machine({p.name: p for p in partitions}, self.reservations())

    def reservations(self) -> tuple[Reservation, ...]:
        return tuple(
            Reservation(
                name=row["ReservationName"],
                nodes=frozenset(values.node_names(row["Nodes"])),
                starts_at=values.instant(row["StartTime"]) or 0,
                ends_at=values.instant(row["EndTime"]) or math.inf,
            )
            for row in self._show("reservation")
            if "ReservationName" in row
        )

    def free_licenses(self) -> dict[str, int]:
        return {r["LicenseName"]: int(r["Free"]) for r in self._show("licenses") if "Free" in r}

    def settings(self) -> Settings:
        text = self._commands.run("scontrol", "show", "config")
        config = dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))
        enforced = config.get("AccountingStorageEnforce", "")
        return Settings(
            kill_wait_s=int(config["KillWait"].split()[0]),
            boot_s=int(config["ResumeTimeout"].split()[0]),
            enforces_accounts="associations" in enforced,
            enforces_qos="qos" in enforced,
            private_jobs="jobs" in config.get("PrivateData", ""),
        )

    def _show(self, entity: str) -> list[dict[str, str]]:
        text = self._commands.run("scontrol", "--oneliner", "show", entity)
        return [values.pairs(line) for line in text.splitlines()]


def _job(row: dict[str, str]) -> Job:
    if row["ArrayTaskID"].isdecimal():
        # One element's raw id is also the whole array's, so commands must never be given it.
        address = f"{row['ArrayJobID']}_{row['ArrayTaskID']}"
    elif row["HetJobID"].strip("0"):
        address = row["HetJobID"]
    else:
        address = row["JobID"]
    batch = row["BatchFlag"] != "0"
    pending = row["State"] == "PENDING"
    return Job(
        id=address,
        restarts=int(row["RestartCnt"]),
        name=row["Name"],
        user=row["UserName"],
        uid=int(row["UserID"]),
        account=row["Account"],
        qos=row["QOS"],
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
    )


def _demand(job: Job, row: dict[str, str], max_nodes: int | None) -> Demand:
    asked = values.pairs(row["tres-alloc"].replace(",", " "))
    nodes = int(asked.get("node", 1))
    memory_mb = values.megabytes(row["MinMemory"])
    # squeue does not say whether that is per node or per CPU; the total tells.
    per_cpu = values.megabytes(asked.get("mem", "")) > 1.01 * memory_mb * nodes
    if values.number(row["NTPerCore"]) or values.number(row["NTPerSocket"]):
        # Slurm's own estimate, which is otherwise the most nodes that it would take.
        nodes = int(row["NumNodes"])
    cpus_per_task = values.number(row["cpus-per-task"]) or 1
    gres_per_task = values.counts(row["tres-per-task"])
    # Later releases of Slurm list --cpus-per-task here too.
    del gres_per_task["cpu"]
    return Demand(
        nodes=nodes,
        partitions=job.partitions,
        per_node=Resources(
            cpus=values.number(row["MinCpus"]),
            memory_mb=0 if per_cpu else memory_mb,
            disk_mb=values.megabytes(row["MinTmpDisk"]),
            gres=+values.counts(row["tres-per-node"]),
            layout=_layout(row),
        ),
        max_nodes=max_nodes,
        tasks=math.ceil((values.number(row["NumCPUs"]) or 1) / cpus_per_task),
        cpus_per_task=cpus_per_task,
        max_tasks_per_node=values.number(row["NTPerNode"]) or None,
        memory_per_cpu_mb=memory_mb if per_cpu else 0,
        gres_per_task=+gres_per_task,
        gres_in_all=+values.counts(row["tres-per-job"]),
        exclusive=row["OverSubscribe"] in ("NO", "USER", "MCS"),
        constraint=row["Feature"],
        required=frozenset(values.node_names(row["ReqNodes"])),
        excluded=frozenset(values.node_names(row["%x"])),
        contiguous=row["Contiguous"] == "1",
        time_limit_s=job.time_limit_s,
        licenses=values.counts(row["Licenses"]),
    )


def _layout(row: dict[str, str]) -> tuple[int, int, int]:
    sockets, cores, threads = (values.number(row[name]) for name in _LAYOUT)
    return sockets, cores, threads


def _node(row: dict[str, str]) -> Node:
    _, idle_cpus, _, cpus = map(int, row["CPUsState"].split("/"))
    gres = values.counts(row["Gres"])
    total = Resources(cpus, int(row["Memory"]), int(row["Disk"]), dict(gres), _layout(row))
    states = set(row["StateComplete"].lower().split("+"))
    return Node(
        name=row["NodeList"],
        up=states <= _USABLE_STATES,
        asleep=bool(states & _ASLEEP_STATES),
        features=frozenset(row["features_act"].split(",")),
        total=total,
        free=replace(
            total,
            cpus=idle_cpus,
            memory_mb=total.memory_mb - int(row["AllocMem"]),
            gres=dict(gres - values.counts(row["GresUsed"])),
        ),
    )
