"""The requests that are modelled: a whole run's, or its busiest stretch's if it has too many."""

import random
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from moorage.llm.profile.usage import Usage
from moorage.llm.record import Finished
from moorage.policies.llm.batching import Load, Request

# Enough that a stretch's edges hardly matter, and few enough to model in a second.
REQUESTS = 10_000
# Clients that wait for answers ask again within this share of a request's time in the server.
_PROMPTLY = 0.02
# A server has a backlog if it is empty for less than this share of the time,
_EMPTY = 0.02
# and all have arrived by this share of it, or this share of them still queue at the last arrival.
_EARLY, _QUEUED = 0.5, 0.1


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
        # A replay's requests arrive at one instant. Those that came later were preempted more,
        # and the order of their lines, which is shortest first, must not count.
        ordered = random.Random(0).sample(self.requests, len(self.requests))
        ordered.sort(key=attrgetter("arrived_s", "number", "admitted_s", "preemptions"))
        arrivals = np.array([self.arrived_s(each) for each in ordered])
        ends = np.sort([each.ended_s for each in ordered])
        clients: int | None = None
        most = int((np.arange(1, len(ends) + 1) - ends.searchsorted(arrivals, "right")).max())
        span_s, empty_s = ends[-1] - arrivals[0], np.maximum(arrivals[1:] - ends[:-1], 0).sum()
        queued = np.mean([(each.admitted_s or 0) > arrivals[-1] for each in ordered[:-1]])
        is_behind = arrivals[-1] - arrivals[0] <= _EARLY * span_s or queued >= _QUEUED
        pace = "backlog" if is_behind and empty_s < _EMPTY * span_s else "arrivals"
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
