"""What each job holds of each node that it shares. Only `scontrol --details` tells."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from moorage.policies.cluster import Job, Resources
from moorage.slurm import values
from moorage.slurm.commands import Commands, SlurmError

Holding = Mapping[str, Resources]

_RECORD = re.compile(r"^JobId=(\d+) ", re.MULTILINE)
_DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=([\d,-]*) Mem=(\d+) GRES=(\S*)$", re.MULTILINE)
# Up to this many jobs, asking for each is quicker than listing a whole queue.
_ONE_BY_ONE = 16


class Holdings:
    """An attempt's holding never changes while it keeps its nodes, so it is read once."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._known: dict[tuple[object, ...], Holding] = {}

    def of_sharers(self, jobs: Collection[Job]) -> dict[str, Holding]:
        """A job whose record cannot be trusted has no nodes in it. CPUs are hardware threads."""
        placed = [job for job in jobs if job.state != "COMPLETING"]
        crowds = Counter(node for job in placed for node in job.nodes)
        sharers = {_key(job): job for job in placed if any(crowds[node] > 1 for node in job.nodes)}
        earlier = self._known
        known = {key: earlier[key] for key in sharers.keys() & earlier.keys()}
        new = [job for key, job in sharers.items() if key not in known]
        listed = self._list() if len(new) > _ONE_BY_ONE else {}
        for job in new:
            records = [listed.get(raw_id, []) for raw_id in job.parts]
            # Users' text can imitate a record. It then stands beside the true one, or comes from
            # a line break early in the job's own.
            if all(len(each) == 1 for each in records) and "\n" not in job.name + job.account:
                known[_key(job)] = _read(job, "\n".join(each[0] for each in records))
            elif text := self._show(job):
                known[_key(job)] = _read(job, text)
        self._known = known
        return {job.id: known.get(key, {}) for key, job in sharers.items()}

    def _list(self) -> dict[int, list[str]]:
        parts = _RECORD.split(self._commands.run("scontrol", "--all", "--details", "show", "job"))
        records = defaultdict(list)
        for raw_id, text in zip(parts[1::2], parts[2::2], strict=True):
            records[int(raw_id[:20])].append(text)
        return records

    def _show(self, job: Job) -> str:
        try:
            return self._commands.run("scontrol", "--all", "--details", "show", "job", job.id)
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return ""
            raise


def _key(job: Job) -> tuple[object, ...]:
    return job.id, job.restarts, job.started_at, job.nodes


def _read(job: Job, text: str) -> Holding:
    holding = {}
    for hosts, cpu_ids, memory_mb, gres in _DETAIL.findall(text):
        try:
            nodes = values.node_names(hosts, most=len(job.nodes))
            spans = [[*map(int, span.split("-"))] for span in cpu_ids.split(",")]
            cpus = sum(span[-1] - span[0] + 1 for span in spans)
            held = Resources(cpus, int(memory_mb), gres=dict(+values.counts(gres)))
        except (ValueError, IndexError):
            return {}
        for node in nodes:
            if node in holding:
                return {}
            holding[node] = held
    return holding if holding.keys() == job.nodes else {}
