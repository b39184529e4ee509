"""The requests of a trace, and gathering them row by row."""

import math
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from moorage.errors import BadInputError
from moorage.units import format_count

# No model has such a context, so a larger number is a time or an id in the wrong column.
MOST_TOKENS = 100_000_000


@dataclass(frozen=True, eq=False)
class Traffic:
    """At least one request, each with a token or more of both kinds, in the order of arrival."""

    name: str
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    # From 0. None if there are no times.
    arrived_s: NDArray[np.float64] | None = None
    synthetic: bool = False
    # By reason: how many rows of the whole file, and where the first is.
    skipped: Mapping[str, int] = field(default_factory=dict)
    first_skipped: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    def first(self, count: int | None) -> "Traffic":
        return replace(
            self,
            prompt_tokens=self.prompt_tokens[:count],
            output_tokens=self.output_tokens[:count],
            arrived_s=None if self.arrived_s is None else self.arrived_s[:count],
        )

    def remarks(self) -> list[str]:
        """A sentence for each reason to skip."""
        return [
            f"Skipped {format_count(rows, 'row')} of {self.name}: {why}, "
            f"first at {self.first_skipped[why]}."
            for why, rows in self.skipped.items()
        ]


class Collector:
    """An unknown value is NaN."""

    def __init__(self, place: str = "line") -> None:
        self._place = place
        # A trace may have tens of millions of rows.
        self._prompts, self._outputs, self._times = array("q"), array("q"), array("d")
        self._skipped: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._first_untimed = 0

    def skip(self, why: str, at: int, detail: str = "", rows: int = 1) -> None:
        self._skipped[why] += rows
        self._first.setdefault(why, f"{self._place} {at:,}" + (f" ({detail})" if detail else ""))

    def add(self, at: int, prompt: float, output: float, arrived_s: float) -> None:
        # Not `math.isnan`, which fails on an integer that is too large for a float.
        if prompt != prompt or output != output:
            self.skip("a length is missing", at)
        elif not (0 <= prompt <= MOST_TOKENS and 0 <= output <= MOST_TOKENS):
            self.skip("a length is negative or absurd", at)
        elif prompt % 1 or output % 1:
            self.skip("a length is not whole", at)
        elif not (prompt and output):
            self.skip("no output" if prompt else "no prompt", at)
        else:
            self._prompts.append(int(prompt))
            self._outputs.append(int(output))
            self._times.append(arrived_s)
            if not math.isfinite(arrived_s):
                self._first_untimed = self._first_untimed or at

    def finish(self, name: str) -> Traffic:
        if not self._prompts:
            why = "".join(f"; {why} at {where}" for why, where in self._first.items())
            raise BadInputError(f"it has no requests{why}")
        prompts, outputs = np.array(self._prompts, np.int64), np.array(self._outputs, np.int64)
        times, arrived_s = np.array(self._times), None
        timed = np.flatnonzero(np.isfinite(times))
        # Otherwise the column is something else, such as a latency, and the lengths still hold.
        if 2 * len(timed) > len(times):
            if untimed := len(times) - len(timed):
                self.skip("no time", self._first_untimed, rows=untimed)
            order = timed[np.argsort(times[timed], kind="stable")]
            prompts, outputs = prompts[order], outputs[order]
            arrived_s = times[order] - times[order[0]]
        return Traffic(name, prompts, outputs, arrived_s, False, dict(self._skipped), self._first)
