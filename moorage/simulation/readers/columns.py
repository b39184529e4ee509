"""What a table's column names mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SACCT_LINE = (
    "SLURM_TIME_FORMAT=%s sacct --allusers --allocations --duplicates --parsable2 --noconvert "
    "--starttime=now-365days --format=JobID,User,Account,Partition,QOS,Submit,Eligible,Start,End,"
    "ElapsedRaw,Timelimit,NNodes,NCPUS,State,JobName"
)

# For each role its names without case or punctuation, the most telling first.
_NAMES = {
    "id": "jobid idjob jobidraw jobnumber jobnum jobno job id jid",
    "submit": "submit submittime timesubmit submitted submittedat submittedtime submission "
    "submissiontime submitdate submitts submittimestamp queuedtimestamp queued queuedat qtime "
    "arrival arrivaltime arrivedat created createdat",
    "eligible": "eligible eligibletime timeeligible",
    "start": "start starttime timestart started startedat startdate startts starttimestamp begin "
    "begintime dispatchtime",
    "end": "end endtime timeend ended endedat enddate endts endtimestamp finish finishtime "
    "finished finishedat completed completedat completiontime",
    "wait": "wait waittime waitingtime waited queuewait queuedwait queuetime",
    "run": "elapsedraw elapsed elapsedtime runtime run duration runduration actualruntime "
    "executiontime exectime usedwalltime walltimeused resourcesusedwalltime wallclock",
    "limit": "timelimit timelimitraw limit requestedtime reqtime timerequested requestedwalltime "
    "reqwalltime walltimerequested walltimereq wallclockreq walltimelimit resourcelistwalltime "
    "estimate estimatedruntime walltime",
    "nodes": "allocnodes nnodes nodesalloc allocatednodes numnodesalloc nodesused nodenum numnodes "
    "nodecount numberofnodes nodect nodes size jobsize reqnodes requestednodes nodesrequested "
    "nodesreq numnodesreq",
    "processors": "alloccpus ncpus cpusalloc allocatedprocessors numberofallocatedprocessors "
    "coresused cpunum numcpus cpucount numcores ncores corecount numprocs nprocs numprocessors "
    "cpus cores procs processors slots reqcpus cpusreq requestedprocessors",
    "tres": "alloctres tresalloc",
    "state": "state jobstate status",
    "user": "user username userid iduser uid owner",
    "account": "account project projectname group groupid",
    "partition": "partition queue queuename",
    "qos": "qos qosname",
    "name": "jobname name",
}
_ROLES = {
    name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names.split())
}
_UNITS_S = {
    **dict.fromkeys(("milliseconds", "ms"), 0.001),
    **dict.fromkeys(("seconds", "secs", "sec", "s"), 1),
    **dict.fromkeys(("minutes", "mins", "min"), 60),
    **dict.fromkeys(("hours", "hrs", "hr", "h"), 3600),
    "days": 86400,
    **dict.fromkeys(("utc", "epoch", "unix"), 1),
}
_WALL_TIME = re.compile(f"walltime(in)?({'|'.join(_UNITS_S)})?")
_TIMED = ("submit", "eligible", "start", "end", "wait", "run", "limit")
_ONLY_SACCT = {"elapsedraw", "nnodes", "allocnodes", "alloccpus", "ncpus", "alloctres"}

# Any name of sacct's that has a role, for finding a delimiter that is made of letters.
SACCT_NAME = re.compile(
    "JobIDRaw|JobID|JobName|Submit|Eligible|Start|End|ElapsedRaw|Elapsed|TimelimitRaw|Timelimit|"
    "AllocNodes|NNodes|AllocCPUS|NCPUS|AllocTRES|State|User|Account|Partition|QOS"
)


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    # What a bare number counts, where the name tells.
    unit_s: float | None = None


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def roles(names: Sequence[str]) -> dict[str, Column]:
    """The best column for each role that the names fill."""
    found: dict[str, tuple[int, Column]] = {}
    for index, name in enumerate(names):
        if meaning := _meaning(plain(name)):
            role, rank, unit_s = meaning
            if role not in found or rank < found[role][0]:
                found[role] = rank, Column(index, name, unit_s)
    columns = {role: column for role, (_, column) in found.items()}
    # Beside a run time, a wall time is the limit. Alone, it is the run time.
    limit = columns.get("limit")
    if limit and _WALL_TIME.fullmatch(plain(limit.name)) and not has_run_time(columns):
        columns["run"] = columns.pop("limit")
    return columns


def _meaning(name: str) -> tuple[str, int, float | None] | None:
    if name in _ROLES:
        return *_ROLES[name], 60 if name == "timelimitraw" else None
    for suffix, unit_s in _UNITS_S.items():
        stem = name.removesuffix(suffix)
        role, rank = _ROLES.get(stem) or _ROLES.get(stem.removesuffix("in"), ("", 0))
        if stem != name and role in _TIMED:
            return role, rank, unit_s
    return None


def has_run_time(columns: dict[str, Column]) -> bool:
    has_start = "start" in columns or {"submit", "wait"} <= columns.keys()
    return "run" in columns or ("end" in columns and has_start)


def lacking(columns: dict[str, Column]) -> list[str]:
    """What no job can do without."""
    wanted = {
        "a run time (Elapsed or run_time, or Start with End)": has_run_time(columns),
        "a size (NNodes, nodes, NCPUS or cpus)": {"nodes", "processors", "tres"} & columns.keys(),
    }
    return [what for what, present in wanted.items() if not present]


def is_sacct(names: Sequence[str]) -> bool:
    known = {plain(name) for name in names}
    return bool(known & _ONLY_SACCT) and bool(known & {"jobid", "jobidraw", "submit", "start"})
