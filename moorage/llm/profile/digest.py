"""Boils one run of one engine down as its lines come, in bounded memory."""

from moorage.llm.profile import stretch
from moorage.llm.profile.batches import Batches
from moorage.llm.profile.series import Series
from moorage.llm.profile.steps import columns
from moorage.llm.profile.totals import Tally
from moorage.llm.profile.usage import Usage
from moorage.llm.record import Finished, Step
from moorage.llm.record.lines import LARGEST

_AT_A_TIME = 8192
# The model keeps a table with a row for each length.
_LONGEST_TOKENS = 1 << 24


class Digest:
    def __init__(self) -> None:
        self.tally, self.usage = Tally(), Usage()
        self.series, self.batches = Series(), Batches()
        self.busiest: stretch.Stretch | None = None
        # Lines with impossible numbers, and lines that the server dropped.
        self.rejected = self.dropped = 0
        # Predictive admission's objections, and the sum of their risks.
        self.held, self.risks = 0, 0.0
        self._stretch = stretch.Stretch()
        self._steps: list[Step] = []

    def add_step(self, step: Step) -> None:
        self._steps.append(step)
        if len(self._steps) >= _AT_A_TIME:
            self._absorb()

    def add_request(self, request: Finished) -> None:
        counts = request.prompt_tokens, request.output_tokens, request.cached_tokens
        times = request.arrived_s, request.ended_s, request.admitted_s or 0
        if not (
            0 <= min(counts) <= sum(counts) < _LONGEST_TOKENS and max(map(abs, times)) < LARGEST
        ):
            self.rejected += 1
            return
        self.tally.add_request(request)
        if request.admitted_s is not None:
            self._stretch.requests.append(request)
            if len(self._stretch.requests) >= stretch.REQUESTS:
                self.close()

    def close(self) -> None:
        """Ends a stretch, as the run's end does."""
        self._absorb()
        if self._stretch.requests:
            self.busiest = stretch.busier(self.busiest, self._stretch)
            self._stretch = stretch.Stretch(self._stretch.last_s)

    def _absorb(self) -> None:
        steps = columns(self._steps)
        self.rejected += len(self._steps) - len(steps.took_s)
        self._steps.clear()
        if not len(steps.took_s):
            return
        usage = Usage.of(steps)
        self.usage += usage
        self._stretch.usage += usage
        self.tally.add_steps(steps)
        self.series.add(steps)
        self.batches.add(steps)
