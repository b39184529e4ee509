"""Makes pyslurm's calls in a process of its own, where a crash or a hang costs only that process.

Its standard input is a socket, with one line of JSON for each request and each answer. Rows have
the names and notations of Slurm's commands, so that one reader serves both backends.
"""

import importlib
import json
import math
import pwd
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

Row = dict[str, str]

# squeue lists every other state by default.
_ENDED = {
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
}
_SIZES = {
    "tres-alloc": "tres_alloc_str",
    "tres-per-node": "tres_per_node",
    "tres-per-job": "tres_per_job",
    "tres-per-task": "tres_per_task",
    "NumTasks": "num_tasks",
}
_GONE = ("already completing or completed", "Invalid job id")


class _DeclinedError(Exception):
    """This time the call is left to the command. Nothing has been changed."""


class Calls:
    """Each is the method of `Commands` that has its name."""

    def __init__(self) -> None:
        self._api: Any = importlib.import_module("pyslurm")
        self._sizes: dict[tuple[str, str, str, str], Row] = {}

    def version(self) -> str:
        return str(self._api.__version__)

    def job_rows(self, job: str | None) -> list[Row]:
        user_name = cache(_user_name)
        if job is None:
            jobs = [each for each in self._api.Jobs.load().values() if each.state not in _ENDED]
        else:
            jobs = [self._load(job)]
        rows = [_job_row(each, user_name) for each in jobs]
        self._add_sizes([row for row in rows if row["NodeList"] and row["OverSubscribe"] != "NO"])
        return rows

    def _add_sizes(self, sharers: list[Row]) -> None:
        """Only pyslurm's older call has these. They stand while an attempt keeps its nodes."""
        keys = [(r["JobID"], r["RestartCnt"], r["StartTime"], r["NodeList"]) for r in sharers]
        known = self._sizes
        if not all(key in known for key in keys):
            jobs = self._api.job().get()
            known = self._sizes = {
                key: {name: str(job[older] or "") for name, older in _SIZES.items()}
                for key in keys
                if (job := jobs.get(int(key[0]))) and job["nodes"] == key[-1]
            }
        for key, row in zip(keys, sharers, strict=True):
            row |= known.get(key, {})

    def reservation_rows(self) -> list[Row]:
        return [
            {
                "ReservationName": name,
                "Nodes": each["node_list"] or "",
                "StartTime": str(each["start_time"]),
                "EndTime": str(each["end_time"]),
            }
            for name, each in self._api.reservation().get().items()
        ]

    def free_licenses(self) -> dict[str, int]:
        return {name: each["available"] for name, each in self._api.licenses().get().items()}

    def create_reservation(self, name: str, hosts: str, uid: int, lease_s: float) -> None:
        api = self._api
        flags = api.RESERVE_FLAG_IGN_JOBS | api.RESERVE_FLAG_FLEX | api.RESERVE_FLAG_NO_HOLD_JOBS
        times = {"start_time": _after(0), "end_time": _after(lease_s)}
        api.slurm_create_reservation(
            {"name": name, "node_list": hosts, "users": str(uid), "flags": flags, **times}
        )

    def update_reservation(self, name: str, lease_s: float, hosts: str | None) -> None:
        changes = {"name": name, "end_time": _after(lease_s), "node_list": hosts and hosts.encode()}
        self._api.slurm_update_reservation(changes)

    def delete_reservation(self, name: str) -> None:
        self._api.slurm_delete_reservation(name)

    def set_reservation(self, job: str, name: str) -> None:
        self._modify(job, reservations=name)

    def set_start(self, jobs: Sequence[str], delay_s: float) -> None:
        for job in jobs:
            try:
                self._load(job)
            except self._api.RPCError as error:
                if "Invalid job id" not in str(error):
                    raise
        self._for_each(jobs, lambda job: self._modify(job, begin_time=_after(delay_s)))

    def requeue(self, jobs: Sequence[str]) -> None:
        # This flag is scontrol's `Incomplete`, which Job.requeue cannot pass.
        self._for_each(jobs, lambda job: self._api.slurm_requeue(int(job), self._api.JOB_RUNNING))

    def cancel(self, jobs: Sequence[str]) -> None:
        kill = self._api.slurm_kill_job2
        self._for_each(jobs, lambda job: kill(job.encode(), signal.SIGKILL, 0), ignore=_GONE)

    def send_signal(self, job: str, name: str, batch: bool) -> None:
        number = int(name) if name.isdecimal() else signal.Signals[f"SIG{name.removeprefix('SIG')}"]
        # Job.send_signal judges by errno, which an earlier call may have left set.
        self._api.slurm_kill_job2(job.encode(), number, self._api.KILL_JOB_BATCH if batch else 0)

    def notify(self, raw_id: int, text: str) -> None:
        self._api.slurm_notify_job(raw_id, text.encode())

    def _load(self, job: str) -> Any:
        loaded = self._api.Job.load(int(job))
        # pyslurm reads and changes only the first of a job's several records.
        if loaded.array_id or loaded.heterogeneous_id:
            raise _DeclinedError
        return loaded

    def _modify(self, job: str, **changes: object) -> None:
        self._api.Job(int(job)).modify(self._api.JobSubmitDescription(**changes))

    def _for_each(
        self, jobs: Sequence[str], act: Callable[[str], object], ignore: Sequence[str] = ()
    ) -> None:
        """As with Slurm's commands, one job's refusal does not keep the others waiting."""
        refusals = []
        for job in jobs:
            try:
                act(job)
            except Exception as error:
                if (said := _refusal(error)) is None:
                    raise
                if not any(words in said for words in ignore):
                    refusals.append(error)
        if refusals:
            raise refusals[0]


def _after(seconds: float) -> int:
    return int(time.time()) + math.ceil(seconds)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _text(job: Any, attribute: str) -> str:
    try:
        value = getattr(job, attribute)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    return "" if value is None else str(value)


def _job_row(job: Any, user_name: Callable[[int], str]) -> Row:
    """pyslurm gives None for zero, for what is unlimited, and for the word `None`."""
    return {
        "JobID": str(job.id),
        "ArrayJobID": str(job.array_id or job.id),
        "ArrayTaskID": _array_tasks(job),
        "HetJobID": _text(job, "heterogeneous_id"),
        "RestartCnt": str(job.requeue_count),
        "Name": _text(job, "name") or "None",
        "UserName": user_name(job.user_id),
        "UserID": str(job.user_id),
        "Account": _text(job, "account"),
        "QOS": _text(job, "qos"),
        "Partition": _text(job, "partition"),
        "State": job.state,
        "Reason": _text(job, "state_reason") or "None",
        "NodeList": _text(job, "allocated_nodes"),
        "StartTime": _text(job, "start_time"),
        # Slurm puts the end of a job without a limit a year ahead.
        "EndTime": _text(job, "end_time") if job.time_limit or _is_past(job.end_time) else "",
        "EligibleTime": _text(job, "eligible_time"),
        "TimeLimit": _text(job, "time_limit"),
        "PriorityLong": _text(job, "priority"),
        "Dependency": _dependency(job.dependencies),
        "Reservation": _text(job, "reservation"),
        "BatchFlag": str(int(job.is_batch_job)),
        "Requeue": str(int(job.is_requeueable)),
        "admin_comment": _text(job, "admin_comment"),
        "OverSubscribe": job.resource_sharing,
        "MCSLabel": _text(job, "mcs_label"),
        **dict.fromkeys(_SIZES, ""),
    }


def _is_past(instant: int | None) -> bool:
    return instant is not None and instant <= time.time()


def _array_tasks(job: Any) -> str:
    if not job.array_id:
        return ""
    if waiting := job.array_tasks_waiting:
        return f"{waiting}%{job.array_tasks_parallel}" if job.array_tasks_parallel else str(waiting)
    return str(job.array_task_id or 0)


def _dependency(kinds: dict[str, Any] | None) -> str:
    if kinds is None:
        return ""
    each = [f"{kind}:{job}" for kind, jobs in kinds.items() if type(jobs) is list for job in jobs]
    # pyslurm misses a singleton that has its state behind it.
    return ("?" if kinds["satisfy"] == "any" else ",").join(each) or "singleton(unfulfilled)"


def _refusal(error: Exception) -> str | None:
    """Slurm's own words, if that is what the error carries."""
    if type(error).__name__ == "RPCError":
        return str(error)
    match error:
        # From pyslurm's older calls.
        case ValueError(args=(str(said), int())):
            return said
    return None


def main() -> None:
    calls = cache(Calls)
    with socket.socket(fileno=0) as link:
        for line in link.makefile("rb"):
            name, arguments = json.loads(line)
            try:
                answer = {"value": getattr(calls(), name)(*arguments)}
            except _DeclinedError:
                answer = {}
            except Exception as error:
                if isinstance(error, ModuleNotFoundError) and error.name == "pyslurm":
                    answer = {"fault": "it is not installed"}
                elif (said := _refusal(error)) is None:
                    answer = {"fault": f"{type(error).__name__}: {error}"}
                else:
                    answer = {"refusal": said}
            try:
                link.sendall(json.dumps(answer).encode() + b"\n")
            except OSError:
                return


if __name__ == "__main__":
    main()
