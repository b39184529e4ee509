"""The live view on a small terminal."""

import io

import pytest
from rich.console import Console

from moorage.demo import drawing, logs
from moorage.demo.queue import Entry
from moorage.demo.scene import Moment, Scene
from moorage.demo.workload import BACKFILL, BATCH, NODES, URGENT
from moorage.policies.cluster import Job
from moorage.protocol.questions import CurvePoint, PlannedVictim, Quote

NAMES = tuple(f"n{number + 1}" for number in range(NODES))


def drawn(events):
    """The urgent job was submitted at 100, and now runs on the first four nodes."""
    entries = {
        task.name: Entry(task, Job(str(n), restarts=1, state="PENDING"), logs.Log(), 0)
        for n, task in enumerate(BATCH + BACKFILL, 1)
    }
    entries["urgent"] = Entry(URGENT, Job("8", parts={8: NAMES[:4]}), logs.Log(), 100)
    curve = (CurvePoint(10, 20.6), CurvePoint(11, 8.5), CurvePoint(12, 4.4))
    quote = Quote(True, "", victims=(PlannedVictim("2", "save", ""),), curve=curve)
    scene = Scene("under Moorage", nodes=NAMES, entries=entries, quote=quote)
    for n in range(events):
        scene.add(Moment(100 + n / 10, "solver", f"event {n} " + "and more " * 30, True))
    console = Console(file=io.StringIO(), width=80, height=24)
    console.print(drawing.frame(scene, console.height))
    return console.file.getvalue().splitlines()


def test_nodes_plan_and_a_whole_handover_fit_on_80_by_24():
    lines = drawn(events=8)
    assert len(lines) < 24
    assert any("urgent" in line and "██ ██ ██ ██ ·  ·  ·  ·" in line for line in lines)
    assert any(line.endswith("save solver") for line in lines)
    assert any(line.endswith("10 s: 20.6, 11 s: 8.5, 12 s: 4.4") for line in lines)
    for n, line in enumerate(lines[-8:]):
        assert line.startswith(f"+0.{n}0 s solver: event {n}")


@pytest.mark.parametrize("events", [11, 40])
def test_longer_handover_keeps_its_latest_events_on_the_screen(events):
    lines = drawn(events)
    assert len(lines) < 24
    assert f"event {events - 1} " in lines[-1]
