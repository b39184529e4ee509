"""`sacct --json`, of Slurm 21.08 and later: one export, several in a row, or just their jobs."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from moorage.errors import BadInputError
from moorage.simulation.trace import LABELS, UNKNOWN, UNREADABLE, Collector, Trace
from moorage.units import printable

_OPENING = re.compile(r'^\s*(\{\s*["}]|\[\s*[{\]])', re.MULTILINE)
# Slurm's NO_VAL; INFINITE is one more.
_UNSET = 0xFFFF_FFFE


class _Settable(msgspec.Struct):
    """How later releases write a number that may be missing."""

    set: bool = True
    infinite: bool = False
    number: float = 0


_Number = float | _Settable | None


class _Time(msgspec.Struct):
    submission: _Number = None
    eligible: _Number = None
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None
    suspended: _Number = None
    limit: _Number = None


class _Resource(msgspec.Struct):
    type: str | None = None
    count: _Number = None


class _Resources(msgspec.Struct):
    allocated: list[_Resource] | None = None


class _Array(msgspec.Struct):
    job_id: _Number = None
    task_id: _Number = None


class _Job(msgspec.Struct):
    job_id: int
    time: _Time
    allocation_nodes: _Number = None
    array: _Array | None = None
    tres: _Resources | None = None
    user: Any = None
    account: Any = None
    partition: Any = None
    qos: Any = None
    name: Any = None


class _Export(msgspec.Struct):
    jobs: list[msgspec.Raw] | None = None
    errors: Any = None
    job_id: Any = None


def recognises(head: Sequence[str]) -> bool:
    """sacct's warnings or a comment may come first."""
    kept = "".join(line[:100] for line in head if not line.startswith(("sacct:", "//", "#", "```")))
    return bool(_OPENING.match(kept))


def read(text: str, by_processor: bool) -> Trace:
    jobs = Collector(LABELS, "record")
    decoder = msgspec.json.Decoder(_Job, strict=False)
    for at, record in enumerate(_records(text), 1):
        try:
            job = decoder.decode(record)
        except msgspec.ValidationError as error:
            jobs.skip(UNREADABLE, at, f"not a job of sacct's: {printable(str(error))}")
            continue
        submit, eligible, start, end, run_s, suspended_s, limit_min = map(
            _number, msgspec.structs.astuple(job.time)
        )
        if end > 0 and run_s > 0:
            # 21.08 gives the eligible time as the start.
            start = end - run_s - (suspended_s if suspended_s > 0 else 0)
        if submit < eligible <= start:
            submit = eligible
        labels = tuple(str(getattr(job, label) or "") for label in LABELS)
        size, cpus = _size(job, by_processor), UNKNOWN if by_processor else _size(job, True)
        wait_s, limit_s = start - submit, limit_min * 60
        jobs.add(at, _id(job), submit, wait_s, run_s, limit_s, size, labels, not end > 0, cpus)
    return jobs.trace("sacct JSON", "processor" if by_processor else "node", merge_repeats=True)


def _records(text: str) -> Iterator[msgspec.Raw]:
    opening = _OPENING.search(text)
    try:
        body = text[opening.start() if opening else 0 :]
        for document in msgspec.json.Decoder(msgspec.Raw).decode_lines(body):
            export = msgspec.json.decode(document, type=_Export | list[msgspec.Raw])
            if isinstance(export, list):
                yield from export
            elif export.errors and not export.jobs:
                raise BadInputError(f"sacct reported an error: {printable(str(export.errors))}")
            elif export.jobs is not None:
                yield from export.jobs
            elif export.job_id is not None:
                yield document
            else:
                raise BadInputError("it is JSON, but has no `jobs`, as that of sacct --json has")
    except msgspec.ValidationError as error:
        raise BadInputError(f"it is not the JSON of sacct --json ({error})") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInputError(f"the JSON is cut short or damaged ({error})") from None


def _number(value: _Number) -> float:
    if isinstance(value, _Settable):
        value = value.number if value.set and not value.infinite else None
    return UNKNOWN if value is None or value in (_UNSET, _UNSET + 1) else value


def _id(job: _Job) -> str:
    array = job.array or _Array()
    parent, task = _number(array.job_id), _number(array.task_id)
    return f"{parent:.0f}_{task:.0f}" if parent > 0 and task >= 0 else str(job.job_id)


def _size(job: _Job, by_processor: bool) -> float:
    if not by_processor and (nodes := _number(job.allocation_nodes)) > 0:
        return nodes
    kind = "cpu" if by_processor else "node"
    allocated = (job.tres and job.tres.allocated) or []
    return next((_number(each.count) for each in allocated if each.type == kind), UNKNOWN)
