"""Each assumption as an option: how it is read, written back, and put in words."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moorage.errors import BadInputError
from moorage.simulation.costs import CheckpointCosts
from moorage.simulation.scenario import Scenario
from moorage.simulation.trace import MOST_SECONDS, MOST_SIZE, Trace
from moorage.units import format_count, parse_time_s, printable

_MOST_SCENARIOS = 10_000


def _count(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        # The second half of 1,024 is no count of a sweep.
        if not re.fullmatch(r"0|[1-9][0-9]{0,8}", text) or not least <= int(text) <= MOST_SIZE:
            raise ValueError(f"write a whole number from {least}, without separators")
        return int(text)

    return read


def _time(least_s: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            seconds = parse_time_s(text)
        except BadInputError:
            raise ValueError("not a time; write 90s, 5m or 1:30:00") from None
        if not least_s <= seconds <= MOST_SECONDS:
            raise ValueError(f"write a time from {least_s:g}s to 20 years")
        return seconds

    return read


def _number(least: float, most: float, unit: str = "") -> Callable[[str], float]:
    def read(text: str) -> float:
        spelled = re.fullmatch(rf"([0-9]*\.?[0-9]+) ?(?:{unit})?", text, re.IGNORECASE)
        if re.match("0[0-9]", text):
            raise ValueError("commas part the values of a sweep; write a number without separators")
        if not spelled or not least <= float(spelled[1]) <= most:
            raise ValueError(f"write a number from {least:g} to {most:,.0f}")
        return float(spelled[1])

    return read


def _share(text: str) -> float:
    spelled = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", text)
    if not spelled or (share := float(spelled[1]) / (100 if spelled[2] else 1)) > 1:
        raise ValueError("write a share such as 50% or 0.5")
    return share


def _shares(text: str) -> tuple[float, float]:
    least, _, most = text.partition("-")
    if most.endswith("%") and not least.endswith("%"):
        least += "%"
    try:
        shares = _share(least), _share(most or least)
    except ValueError:
        shares = 1, 0
    if shares[0] > shares[1]:
        raise ValueError("write a share of memory such as 50%, or a range such as 40-90%")
    return shares


def _or_none(word: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text == word else read(text)


def _place(text: str) -> bool:
    if text not in ("in-place", "last"):
        raise ValueError("write in-place or last")
    return text == "last"


def spell_time(seconds: float) -> str:
    """As an option takes it, and exactly."""
    for unit, unit_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds and not seconds % unit_s:
            return f"{seconds // unit_s:.0f}{unit}"
    return f"{seconds:.12g}s"


def say_time(seconds: float) -> str:
    count, unit = spell_time(seconds)[:-1], spell_time(seconds)[-1]
    return format_count(int(count), "day") if unit == "d" else f"{count} {unit.replace('m', 'min')}"


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _range(shares: tuple[float, float]) -> str:
    least, most = shares
    return _percent(most) if least == most else f"{least * 100:g}-{_percent(most)}"


@dataclass(frozen=True)
class _Option:
    # Of a Scenario, or of its costs.
    field: str
    read: Callable[[str], Any]
    spell: Callable[[Any], str] = "{:.12g}".format
    unset: str = ""


_OPTIONS = {
    "nodes": _Option("nodes", _count(1)),
    "urgent-nodes": _Option("urgent_nodes", _count(1)),
    "urgent-every": _Option("urgent_every_s", _time(1), spell_time),
    "urgent-time": _Option("urgent_run_s", _time(1), spell_time),
    "deadline": _Option("deadline_s", _time(0), spell_time),
    "clearing-time": _Option("clearing_s", _time(0), spell_time),
    "min-run-time": _Option("min_run_s", _time(0), spell_time),
    "max-evictions": _Option("max_evictions", _or_none("any", _count(0)), unset="any"),
    "requeue": _Option("requeue_last", _place, lambda last: "last" if last else "in-place"),
    "checkpointing": _Option("checkpointing", _share, _percent),
    "saves-every": _Option("saves_every_s", _or_none("never", _time(1)), spell_time, "never"),
    "node-memory": _Option("node_memory_gb", _number(0.001, 1e6, "GB?")),
    "checkpoint-size": _Option("shares", _shares, _range),
    "node-bandwidth": _Option("node_gb_per_s", _number(0.001, 1e6, "GB/s")),
    "total-bandwidth": _Option("total_gb_per_s", _number(0.001, 1e9, "GB/s")),
    "margin": _Option("margin", _number(1, 100)),
    "delay-price": _Option("delay_price", _number(0, 1e9)),
    "seed": _Option("seed", _count(0)),
}
FLAGS = tuple(_OPTIONS)
_GENERATING = ("urgent-nodes", "urgent-every", "urgent-time")


def scenarios(
    given: Mapping[str, str], urgent: Sequence[str], victims: Sequence[str]
) -> list[Scenario]:
    """One for each combination of the options' values, which commas part."""
    if urgent and (both := [flag for flag in _GENERATING if flag in given]):
        raise BadInputError(
            f"--urgent picks urgent jobs from the log, and --{both[0]} is for generated ones; "
            "give only one"
        )
    values = {flag: _values(flag, text) for flag, text in given.items()}
    if (count := math.prod(map(len, values.values()))) > _MOST_SCENARIOS:
        raise BadInputError(f"that sweeps {count:,} scenarios, and the most is {_MOST_SCENARIOS:,}")
    made = []
    for combination in itertools.product(*values.values()):
        scenario = Scenario(urgent=tuple(urgent), victims=tuple(victims))
        for flag, value in zip(values, combination, strict=True):
            scenario = _with(scenario, _OPTIONS[flag].field, value)
        made.append(scenario)
    return made


def _values(flag: str, text: str) -> list[Any]:
    values: list[Any] = []
    for part in text.lower().split(","):
        seeds = flag == "seed" and re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", part.strip())
        try:
            if seeds and int(seeds[1]) <= int(seeds[2]):
                values += range(int(seeds[1]), int(seeds[2]) + 1)
            else:
                values.append(_OPTIONS[flag].read(part.strip()))
        except ValueError as error:
            raise BadInputError(f"--{flag}={printable(text)}: {error}") from None
    return list(dict.fromkeys(values))


def _with(scenario: Scenario, field: str, value: Any) -> Scenario:
    if field == "shares":
        costs = replace(scenario.costs, least_share=value[0], most_share=value[1])
        return replace(scenario, costs=costs)
    if hasattr(CheckpointCosts, field):
        return replace(scenario, costs=replace(scenario.costs, **{field: value}))
    return replace(scenario, **{field: value})


def _value(scenario: Scenario, field: str) -> Any:
    if field == "shares":
        return scenario.costs.least_share, scenario.costs.most_share
    return getattr(scenario.costs if hasattr(CheckpointCosts, field) else scenario, field)


def options(scenario: Scenario) -> dict[str, str]:
    """As they would be typed. Filters are not among them."""
    return {
        flag: option.unset if value is None else option.spell(value)
        for flag, option in _OPTIONS.items()
        if not (scenario.urgent and flag in _GENERATING)
        for value in [_value(scenario, option.field)]
    }


def swept(among: Sequence[Scenario]) -> list[str]:
    """The options in which they differ."""
    spelled = [options(scenario) for scenario in among]
    return [flag for flag in spelled[0] if len({each[flag] for each in spelled}) > 1]


def in_words(trace: Trace, scenario: Scenario, left_out: int) -> list[tuple[str, str]]:
    """Each assumption, and the options that set it."""
    costs, spelled = scenario.costs, options(scenario)

    def flags(*names: str) -> str:
        return " ".join(f"--{name}={spelled[name]}" for name in names)

    def filters(flag: str, texts: Sequence[str]) -> str:
        return " ".join(f"--{flag}='{printable(text, 80)}'" for text in texts)

    words = [(_machine(trace, scenario, left_out), flags("nodes"))]
    if scenario.urgent:
        words += [("The log's jobs that match are urgent.", filters("urgent", scenario.urgent))]
    else:
        size = format_count(scenario.urgent_nodes or 0, "node")
        said = (
            f"Urgent jobs are added at random, {say_time(scenario.urgent_every_s)} apart on "
            f"average. Each needs {size} for {say_time(scenario.urgent_run_s)}."
        )
        words += [(said, flags(*_GENERATING, "seed"))]
    said = (
        f"An urgent job should start within {say_time(scenario.deadline_s)}. Clearing nodes and "
        f"launching it takes {say_time(scenario.clearing_s)} under every policy."
    )
    words += [(said, flags("deadline", "clearing-time"))]
    said = "A batch job that matches" if scenario.victims else "Any batch job"
    said += " may be a victim"
    if scenario.min_run_s:
        said += f" once it has run for {say_time(scenario.min_run_s)}"
    if scenario.max_evictions is not None:
        said += f", up to {format_count(scenario.max_evictions, 'time')}"
    said += ". It then " + (
        "goes to the back of the queue."
        if scenario.requeue_last
        else "keeps its place in the queue."
    )
    rules = flags("min-run-time", "max-evictions", "requeue")
    words += [(said, f"{filters('victims', scenario.victims)} {rules}".strip())]
    said = "Every job" if scenario.checkpointing == 1 else f"{spelled['checkpointing']} of jobs"
    said += " can checkpoint when asked. " + (
        f"Those also save every {say_time(scenario.saves_every_s)}, so a kill loses no more."
        if scenario.saves_every_s
        else "None saves unasked, so a killed job starts over."
    )
    words += [(said, flags("checkpointing", "saves-every", *["seed"] * bool(scenario.urgent)))]
    said = (
        f"A checkpoint is {spelled['checkpoint-size']} of {costs.node_memory_gb:g} GB a node. "
        f"It is written and read at {costs.node_gb_per_s:g} GB/s a node and "
        f"{costs.total_gb_per_s:g} GB/s in all."
    )
    words += [(said, flags("checkpoint-size", "node-memory", "node-bandwidth", "total-bandwidth"))]
    said = f"Plans allow {scenario.margin:g} times a save's length. " + (
        f"A second of delay is as bad as {scenario.delay_price:g} node-seconds of loss."
        if scenario.delay_price
        else "Delay within the deadline is free."
    )
    words += [(said, flags("margin", "delay-price"))]
    return [*words, ("Jobs start first come, first served, with EASY backfill.", "")]


def _machine(trace: Trace, scenario: Scenario, left_out: int) -> str:
    said = f"The machine has {format_count(scenario.nodes or 0, 'node')}, all alike"
    if trace.per_node:
        said += f", each of {trace.per_node:g} processors that jobs share"
        said += " as one pool, so that an urgent job needs no whole nodes"
    elif trace.unit == "processor":
        said += "; each processor of the log counts as a node (see --cpus-per-node)"
    if not trace.capacity and scenario.nodes == math.ceil(trace.peak() / (trace.per_node or 1)):
        said += ". That is the most that the log shows in use"
    if left_out:
        said += f". Left out as larger than that: {format_count(left_out, 'job')}"
    return said + "."
