"""The requests that are modelled: a whole run's, or its busiest stretch's if it has too many."""

from dataclasses import dataclass, field

import numpy as np

from moorage.llm.profile.usage import Usage
from moorage.llm.record import Finished
from moorage.policies.llm.batching import Load, Request

# Enough that a stretch's edges hardly matter, and few enough to model in a second.
REQUESTS = 10_000
# Clients that wait for answers ask again within this share of a request's time in the server.
_PROMPTLY = 0.02
# Arrivals set the pace if they go on for this share of the time.
_THROUGHOUT = 0.9


@dataclass
class Stretch:
    """The requests that ran and left after `began_s`, and the steps meanwhile."""

    began_s: float = 0.0
    requests: list[Finished] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    def arrived_s(self, request: Finished) -> float:
        return max(request.arrived_s, self.began_s)

    @property
    def first_s(self) -> float:
        return min(map(self.arrived_s, self.requests))

    @property
    def last_s(self) -> float:
        return max(each.ended_s for each in self.requests)

    @property
    def waited_s(self) -> float:
        return sum(max(0, (each.admitted_s or 0) - self.arrived_s(each)) for each in self.requests)

    @property
    def stayed_s(self) -> float:
        return sum(max(0, each.ended_s - self.arrived_s(each)) for each in self.requests)

    def load(self) -> tuple[Load, str]:
        """With what sets its pace: "arrivals", "clients" or "backlog"."""
        ordered = sorted(self.requests, key=lambda each: (each.arrived_s, each.admitted_s))
        arrivals = np.array([self.arrived_s(each) for each in ordered])
        ends = np.sort([each.ended_s for each in ordered])
        clients: int | None = None
        most = int((np.arange(1, len(ends) + 1) - ends.searchsorted(arrivals, "right")).max())
        pace = "backlog"
        if arrivals[-1] - arrivals[0] >= _THROUGHOUT * (ends[-1] - arrivals[0]):
            pace = "arrivals"
        if 0 < most <= len(ends) - 10:
            # If never more than `most` are there, each arrival comes after one particular end.
            lags = arrivals[most:] - ends[:-most]
            if np.quantile(lags, 0.75) <= _PROMPTLY * self.stayed_s / len(ends):
                clients, pace, arrivals[most:] = most, "clients", lags
        requests = [
            Request(
                at_s, max(1, each.prompt_tokens), max(1, each.output_tokens), each.cached_tokens
            )
            for at_s, each in zip(arrivals.tolist(), ordered, strict=True)
        ]
        return Load(requests, clients), pace


def busier(first: Stretch | None, second: Stretch) -> Stretch:
    return second if first is None or second.stayed_s > first.stayed_s else first
