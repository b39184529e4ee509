"""Reads Slurm's state into the values that policies take."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from moorage.policies.cluster import Demand, Job, Machine, Partition, Reservation
from moorage.slurm import records, values
from moorage.slurm.commands import Commands, SlurmError


@dataclass(frozen=True)
class Settings:
    """The parts of slurm.conf that bear on planning."""

    kill_wait_s: int
    boot_s: int
    counts_memory: bool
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
        rows = self._commands.table(["squeue", *selection], records.JOB_FIELDS)
        # By raw id, so that a heterogeneous job's leader comes before its other parts.
        for row in sorted(rows, key=lambda row: int(row["JobID"])):
            job = records.read_job(row)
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
        rows = self._commands.table(only, records.DEMAND_FIELDS) + self._commands.table(
            only, ["%x"]
        )
        if len(rows) != 2:
            raise SlurmError(f"job {job.id} has left the queue")
        demand = records.read_demand(job, rows[0] | rows[1], self.settings.counts_memory)
        return replace(demand, max_nodes=self._max_nodes(job), partitions=self._open_to(job))

    def _open_to(self, job: Job) -> tuple[str, ...]:
        """Slurm accepts a job in several partitions if it may use any one of them."""
        if len(job.partitions) == 1:
            return job.partitions
        rules = self._partition_rules()
        return tuple(name for name in job.partitions if records.admits(rules.get(name, {}), job))

    def _partition_rules(self) -> dict[str, dict[str, str]]:
        return {r["PartitionName"]: r for r in self._show("partition") if "PartitionName" in r}

    def _max_nodes(self, job: Job) -> int | None:
        """squeue shows a job that set no maximum as if it had. scontrol does not."""
        text = self._commands.run("scontrol", "--oneliner", "show", "job", job.id)
        # A job's name could imitate the field, but only to its own cost.
        maxima = re.findall(r" NumNodes=\d+-(\d+) ", text)
        return min(map(int, maxima), default=None)

    def machine(self) -> Machine:
        rows = defaultdict(list)
        for row in self._commands.table(["sinfo", "--Node"], records.NODE_FIELDS):
            rows[row["Partition"]].append(row)
        rules = defaultdict(dict, self._partition_rules())
        partitions = [
            Partition(
                name=name.rstrip("*"),
                nodes=tuple(records.read_node(row) for row in members if row["NodeList"]),
                up=members[0]["Available"] in ("up", "drain"),
                default=name.endswith("*"),
                exclusive=members[0]["OverSubscribe"] == "EXCLUSIVE",
                max_time_s=values.limit_s(members[0]["Time"]),
                min_nodes=values.number(rules[name.rstrip("*")].get("MinNodes", "")),
                max_nodes=values.number(rules[name.rstrip("*")].get("MaxNodes", "")) or None,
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

    @cached_property
    def settings(self) -> Settings:
        text = self._commands.run("scontrol", "show", "config")
        config = dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))
        enforced = config.get("AccountingStorageEnforce", "")
        return Settings(
            kill_wait_s=int(config["KillWait"].split()[0]),
            boot_s=int(config["ResumeTimeout"].split()[0]),
            counts_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
            enforces_accounts="associations" in enforced,
            enforces_qos="qos" in enforced,
            private_jobs="jobs" in config.get("PrivateData", ""),
        )

    def _show(self, entity: str) -> list[dict[str, str]]:
        text = self._commands.run("scontrol", "--all", "--oneliner", "show", entity)
        return [values.pairs(line) for line in text.splitlines()]
