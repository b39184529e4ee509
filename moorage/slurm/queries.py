"""Reads Slurm's state into the values that policies take."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Reservation, Resources
from moorage.slurm import records, values
from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.holdings import Holdings

# Nothing tells of an `scontrol reconfigure`, so Slurm's settings are read again this often.
_SETTINGS_S = 300


@dataclass(frozen=True)
class Settings:
    """The parts of slurm.conf that bear on planning."""

    kill_wait_s: int
    boot_s: int
    counts_memory: bool
    enforces_accounts: bool
    enforces_qos: bool
    private_jobs: bool
    over_time_s: float
    has_topology: bool
    # For each CPU and for each node.
    default_memory_mb: tuple[int, int]
    # Whether a job's shards go to a node's least loaded GPU, and not to the first with room.
    spreads_shards: bool = False


class Queries:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._holdings = Holdings(commands)
        # Each node's resources, as last read.
        self._sizes: dict[str, Resources] = {}
        # By their rows, few of which change between two looks at a long queue.
        self._last_read: dict[str, Job] = {}
        self._settings: Settings | None = None
        self._settings_read_at = 0.0

    def jobs(self) -> dict[str, Job]:
        """Every job that is pending, running or completing, by id."""
        return self._jobs()

    def job(self, job_id: str) -> Job | None:
        """One job, also if it ended in the last few minutes."""
        try:
            jobs = self._jobs(job_id)
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        by_raw_id = {str(raw_id): job for job in jobs.values() for raw_id in job.parts}
        return jobs.get(job_id) or by_raw_id.get(job_id)

    def _jobs(self, only: str | None = None) -> dict[str, Job]:
        jobs: dict[str, Job] = {}
        rows = self._commands.job_rows(only)
        known, read = self._last_read, {}
        # By raw id, so that a heterogeneous job's leader comes before its other parts.
        for row in sorted(rows, key=lambda row: int(row["JobID"])):
            text = "\0".join(row.values())
            job = read[text] = known.get(text) or records.read_job(row)
            if records.may_share(row):
                sizes = self._sizes_of(job.nodes)
                job = replace(
                    job, share=records.read_share(row, sizes, self.settings.counts_memory)
                )
            if leader := jobs.get(job.id):
                held = leader.share * len(leader.nodes) + job.share * len(job.nodes)
                job = replace(
                    leader,
                    share=min(1, held / len(leader.nodes | job.nodes))
                    if job.nodes
                    else leader.share,
                    parts={**leader.parts, **job.parts},
                    partitions=tuple(dict.fromkeys(leader.partitions + job.partitions)),
                    state="COMPLETING" if job.state == "COMPLETING" else leader.state,
                )
            jobs[job.id] = job
        if only is None:
            self._last_read = read
        return jobs

    def _sizes_of(self, nodes: frozenset[str]) -> list[Resources]:
        if not nodes <= self._sizes.keys():
            self.machine()
        return [self._sizes.setdefault(node, Resources()) for node in nodes]

    def demand(self, job: Job) -> Demand:
        only = ["squeue", f"--jobs={job.id}"]
        # Excluded nodes have a code but no name, and the two kinds cannot be mixed.
        rows = self._commands.table(only, records.DEMAND_FIELDS) + self._commands.table(
            only, ["%x"]
        )
        if len(rows) != 2:
            raise SlurmError(f"job {job.id} has left the queue")
        shown = self._commands.run("scontrol", "--oneliner", "show", "job", job.id)
        demand = records.read_demand(job, rows[0] | rows[1], shown, self.settings.counts_memory)
        return self._in_several_partitions(job, demand) if len(job.partitions) > 1 else demand

    def _in_several_partitions(self, job: Job, demand: Demand) -> Demand:
        every = self._partition_rules()
        rules = {name: every.get(name, {}) for name in job.partitions}
        defaults = {
            name: records.default_memory_mb(each) or self.settings.default_memory_mb
            for name, each in rules.items()
        }
        # A job that names no memory shows the default of whichever partition Slurm tried last.
        shown = demand.memory_per_cpu_mb, demand.per_node.memory_mb
        named = demand.memory_per_gpu_mb or shown not in defaults.values()
        return replace(
            demand,
            # Slurm accepts the job if it may use any one of them.
            partitions=tuple(name for name, each in rules.items() if records.admits(each, job)),
            memory_mb_in=defaults if self.settings.counts_memory and not named else {},
        )

    def _partition_rules(self) -> dict[str, dict[str, str]]:
        return {
            r["PartitionName"]: r for r in self._commands.show("partition") if "PartitionName" in r
        }

    def machine(self, jobs: Collection[Job] = ()) -> Machine:
        """With what each of `jobs` holds of the nodes that it shares."""
        table = self._commands.table(["sinfo", "--Node"], records.NODE_FIELDS)
        rows = defaultdict(list)
        for row in table:
            rows[row["Partition"]].append(row)
        details: dict[str, dict[str, str]] = {}
        if self.settings.counts_memory or any(r["OverSubscribe"] != "EXCLUSIVE" for r in table):
            details = {
                row["NodeName"]: row for row in self._commands.show("node") if "NodeName" in row
            }
        switches = self._switches()
        by_name = {row["NodeList"]: row for row in table if row["NodeList"]}
        nodes = {
            name: records.read_node(row, details.get(name, {}), switches.get(name, ""))
            for name, row in by_name.items()
        }
        self._sizes |= {name: node.total for name, node in nodes.items()}
        rules = self._partition_rules()
        partitions = [
            self._partition(name, members, rules.get(name.rstrip("*"), {}), nodes)
            for name, members in rows.items()
        ]
        holdings = {
            job: {
                node: replace(held, cpus=held.cpus // records.threads_per_cpu(by_name[node]))
                for node, held in holding.items()
                if node in by_name
            }
            for job, holding in (self._holdings.of_sharers(jobs) if jobs else {}).items()
        }
        return Machine({p.name: p for p in partitions}, self.reservations(), holdings)

    def _partition(
        self, name: str, rows: list[dict[str, str]], rules: dict[str, str], nodes: dict[str, Node]
    ) -> Partition:
        over_time_s = values.over_time_s(rules.get("OverTimeLimit", ""))
        return Partition(
            name=name.rstrip("*"),
            nodes=tuple(nodes[row["NodeList"]] for row in rows if row["NodeList"]),
            up=rows[0]["Available"] in ("up", "drain"),
            default=name.endswith("*"),
            exclusive=rows[0]["OverSubscribe"] == "EXCLUSIVE",
            max_time_s=values.limit_s(rows[0]["Time"]),
            min_nodes=values.number(rules.get("MinNodes", "")),
            max_nodes=values.number(rules.get("MaxNodes", "")) or None,
            exclusive_user=rules.get("ExclusiveUser") == "YES",
            over_time_s=self.settings.over_time_s if over_time_s is None else over_time_s,
            max_cpus_per_node=values.number(rules.get("MaxCPUsPerNode", "")) or None,
        )

    def _switches(self) -> dict[str, str]:
        """Each node's leaf switch, or its block."""
        return {
            node: row.get("SwitchName") or row.get("BlockName", "")
            for row in (self._commands.show("topology") if self.settings.has_topology else ())
            if row.get("Level", "0") == "0"
            for node in values.node_names(row.get("Nodes", ""))
        }

    def reservations(self) -> tuple[Reservation, ...]:
        return tuple(
            Reservation(
                name=row["ReservationName"],
                nodes=frozenset(values.node_names(row["Nodes"])),
                starts_at=values.instant(row["StartTime"]) or 0,
                ends_at=values.instant(row["EndTime"]) or math.inf,
            )
            for row in self._commands.reservation_rows()
        )

    def free_licenses(self) -> dict[str, int]:
        return self._commands.free_licenses()

    @property
    def settings(self) -> Settings:
        settings, now = self._settings, time.monotonic()
        if settings is None or now > self._settings_read_at + _SETTINGS_S:
            self._settings = settings = self._read_settings()
            self._settings_read_at = now
        return settings

    def forget_settings(self) -> None:
        self._settings = None

    def _read_settings(self) -> Settings:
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
            over_time_s=values.over_time_s(config.get("OverTimeLimit", "")) or 0,
            has_topology=config.get("TopologyPlugin", "").endswith(("tree", "block")),
            default_memory_mb=records.default_memory_mb(config) or (0, 0),
            spreads_shards="LL_SHARED_GRES" in config.get("SelectTypeParameters", "").upper(),
        )
