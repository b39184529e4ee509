"""The thread that asks for a process's turn on a device, and gives it back."""

import contextlib
import time
from collections.abc import Callable

from moorage.offload.turns.gate import Gate
from moorage.offload.turns.lines import LINE_ERRORS, Line, Lines
from moorage.policies.offload.turns import PULSE_S

# How soon the thread notices that it is no longer used.
_LOOK_S = 0.1
# Whoever keeps the queue is taken to be stopped.
_SILENCE_S = 5 * PULSE_S


def hold_turns(device: int, gate: Gate, is_used: Callable[[], bool]) -> None:
    with contextlib.closing(Lines(device)) as lines:
        while is_used():
            if line := lines.best():
                try:
                    _take_turns(line, gate, lambda: is_used() and lines.best() is line)
                except LINE_ERRORS:
                    lines.drop(line)
            else:
                gate.open()
                time.sleep(_LOOK_S)


def _take_turns(line: Line, gate: Gate, goes_on: Callable[[], bool]) -> None:
    gate.shut()
    while goes_on():
        if not gate.is_needed(_LOOK_S):
            continue
        line.say("want")
        while (word := line.hear(_SILENCE_S)) != "granted":
            if word is None:
                raise TimeoutError
        until = time.monotonic() + line.quantum_s
        line.say("taken")
        gate.open()
        while line.hear(_LOOK_S) != "wanted":
            if not goes_on():
                return
        gate.wind_down(until)
        line.say("given")
