"""The lines with which a job's log ends."""

from collections.abc import Iterable, Iterator

from moorage.daemons.node.tiers.records import Standing, Use
from moorage.protocol.cluster import Migrations
from moorage.units import format_size


def summary(node: str, standing: Standing, enforced: bool, inputs: Iterable[str]) -> str:
    observed = "" if enforced else " (only observed)"
    lines = [
        f"--mem-tier={kind} on {node}{observed}: {'; '.join(_clauses(use))}"
        for kind, use in standing.uses.items()
    ]
    lines += [f"in memory on {node}: {said}" for said in inputs]
    return "".join(f"moorage: {line}\n" for line in lines)


def _clauses(use: Use) -> Iterator[str]:
    if not (total := sum(use.peak)):
        yield "it ended before its memory was measured"
        return
    tiers = (
        f"{size / total:.0%} in tier {level}{' (the fastest)' * (level == 0)}"
        for level, size in enumerate(use.peak)
    )
    yield f"{format_size(total)} at its largest, {', '.join(tiers)}"
    moves = use.migrations
    yield f"{format_size(moves.promoted)} promoted, {format_size(moves.demoted)} demoted"
    if moves.failed:
        yield f"could not move {_failures(moves)}"
    if use.peak_swapped_bytes:
        yield f"{format_size(use.peak_swapped_bytes)} swapped"


def _failures(moves: Migrations) -> str:
    causes = {
        "pinned or busy": moves.pinned,
        "shared": moves.shared,
        "for lack of room": moves.no_room,
    }
    return ", ".join(f"{format_size(size)} {cause}" for cause, size in causes.items() if size)
