"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterable, Sequence

from moorage.simulation.trace import EPOCH_ABOVE, UNREADABLE, Collector, Trace
from moorage.units import printable

FIELDS = 18
_HEADER = re.compile(r";\s*(MaxNodes|MaxProcs|UnixStartTime)\s*:\s*(\d{1,12})", re.IGNORECASE)
_ROW = re.compile(rf"\s*(?:-?[\d.]+\s+){{{FIELDS - 1}}}-?[\d.]+(?:\s|$)")


def recognises(head: Sequence[str]) -> bool:
    return any(_ROW.match(line) or _HEADER.match(line.strip()) for line in head)


def read(lines: Iterable[str]) -> Trace:
    jobs = Collector(("user", "account", "partition", "qos", "name"))
    header: dict[str, int] = {}
    origin = 0
    for number, line in enumerate(lines, 1):
        cells = line.split()
        if not cells:
            continue
        if cells[0][0] in ";#":
            if match := _HEADER.match(line.strip()):
                header.setdefault(match[1].lower(), int(match[2]))
                origin = header.get("unixstarttime", 0)
            continue
        if len(cells) < FIELDS:
            jobs.skip("wrong number of fields", number, f"{len(cells)}, not {FIELDS}")
            continue
        try:
            submit, wait_s, run_s, size = map(float, cells[1:5])
            limit_s = float(cells[8])
        except ValueError:
            jobs.skip(UNREADABLE, number, printable(line.strip(), 60))
            continue
        # Some logs give Unix times although their header has a start too.
        if 0 <= submit < EPOCH_ABOVE:
            submit += origin
        # User, group, partition, queue and executable.
        labels = tuple("" if cells[at] == "-1" else cells[at] for at in (11, 12, 15, 14, 13))
        jobs.add(number, cells[0], submit, wait_s, run_s, limit_s, size, labels)
    nodes, processors = header.get("maxnodes"), header.get("maxprocs")
    if nodes and (processors or nodes) == nodes:
        return jobs.trace("SWF", "node", nodes)
    per_node = processors / nodes if nodes and processors else None
    return jobs.trace("SWF", "processor", processors or None, per_node)
