"""`moorage status` and `moorage why`: what the planner is doing, and its reasons."""

import re
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import ConfigOption, JsonFlag, print_json, print_table
from moorage.errors import BadInputError
from moorage.protocol.questions import (
    AskStatus,
    AskWhy,
    Event,
    GpuStatus,
    MemoryStatus,
    Status,
    Why,
    ask,
)
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_size, format_time, printable

JobArgument = Annotated[
    str, typer.Argument(metavar="JOB", help="A job's id, or an array element's, as in 12_3.")
]


def job_id(text: str) -> str:
    if not (match := re.fullmatch(r"(\d{1,9}(?:_\d{1,9})?)(?:\+\d+)?", text, re.ASCII)):
        raise BadInputError(f"{printable(text)}: not a job id; write 12 or 12_3")
    return match[1]


def status(config_path: ConfigOption = None, as_json: JsonFlag = False) -> None:
    """Show urgent jobs, hand-overs, checkpoints, memory tiers and GPUs. Exits 1 if unhealthy."""
    answer = ask(config.load(config_path), AskStatus(), Status)
    if as_json:
        print_json(answer)
    else:
        _print_status(answer)
    if answer.problems:
        raise typer.Exit(1)


def why(job: JobArgument, config_path: ConfigOption = None, as_json: JsonFlag = False) -> None:
    """Say why a job was chosen as a victim, would be, or is late."""
    question = AskWhy(job_id(job))
    answer = ask(config.load(config_path), question, Why)
    if as_json:
        print_json(answer)
        return
    print(f"Job {answer.job}: {answer.summary}.")
    _print_events(answer.events, named=False)


def _print_status(answer: Status) -> None:
    off = "Moorage is switched off (cluster.enabled = false)"
    standing = f"Preemption: {answer.mode}" if answer.enabled else off
    print(f"{standing}. Node daemons connected: {answer.nodes_connected}.")
    for problem in answer.problems:
        print(f"Problem: {problem}.")
    if not answer.urgent:
        print("No urgent job is waiting.")
    for job in answer.urgent:
        due = f", due {format_clock(job.deadline)}" if job.deadline else ""
        print(f"\nUrgent job {job.id} ({printable(job.user)}{due}) is {job.state}: {job.summary}.")
        for victim in job.victims:
            print(f"  victim {victim.id} ({victim.action}): {victim.state}")
    for held in answer.flushing:
        print(
            f"Job {held.id} ({printable(held.user)}) is captured, and has been held since "
            f"{format_clock(held.since)} while {hostlist(held.nodes)} flushes it."
        )
    if answer.checkpointing:
        rows = [
            (
                *(job.id, printable(job.user), job.nodes, job.asked_by),
                format_time(job.unsaved_seconds),
                "not measured" if job.save_seconds is None else format_time(job.save_seconds),
            )
            for job in answer.checkpointing
        ]
        headers = ("job", "user", "nodes", "asked by", "unsaved work", "time to save")
        print_table("\nJobs that can save", headers, rows)
    if answer.memory:
        _print_memory(answer.memory)
    if answer.gpus:
        _print_gpus(answer.gpus)
    if answer.events:
        print("\nLately")
        _print_events(answer.events, named=True)


def _print_memory(jobs: Sequence[MemoryStatus]) -> None:
    levels = max(len(job.tier_bytes) for job in jobs)
    rows = []
    for job in jobs:
        sizes = [*job.tier_bytes, *[0] * (levels - len(job.tier_bytes)), job.swapped_bytes]
        sizes += [job.promoted_bytes, job.demoted_bytes, sum(job.failed_bytes.values())]
        rows.append((job.id, printable(job.user), job.mem_tier, *map(format_size, sizes)))
    tiers = (f"tier {level}" for level in range(levels))
    headers = ("job", "user", "class", *tiers, "swapped", "promoted", "demoted", "not moved")
    print_table("\nMemory by tier, the fastest first", headers, rows)


def _print_gpus(gpus: Sequence[GpuStatus]) -> None:
    rows = []
    for gpu in gpus:
        for job in gpu.tenants:
            pace = f"{job.steps_per_second:.3g} steps/s" if job.steps_per_second else ""
            if job.latency_seconds:
                pace = format_time(job.latency_seconds)
                pace += f" of {format_time(job.budget_seconds)}" if job.budget_seconds else ""
            sharing = gpu.verdict + (f" ({gpu.summed_speed:.2f})" if gpu.summed_speed else "")
            rows.append(
                (
                    *(f"{gpu.node}:{gpu.index}", sharing, job.id, printable(job.user), job.role),
                    *map(format_size, (job.share_bytes, job.used_bytes, job.peak_bytes)),
                    *(job.enforcement, job.state, pace),
                )
            )
    headers = ("GPU", "sharing", "job", "user", "role", "share", "used", "peak", "limit by")
    print_table("\nShared GPUs", (*headers, "state", "pace"), rows)


def _print_events(events: Sequence[Event], named: bool) -> None:
    for event in events:
        day = time.strftime("%b %d", time.localtime(event.time))
        job = f"job {event.job}: " if named else ""
        print(f"  {day} {format_clock(event.time)}  {job}{event.text}")
