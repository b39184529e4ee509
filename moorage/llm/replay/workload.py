"""The requests of a trace that a server can take, and when they come."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.errors import BadInputError
from moorage.llm.traffic import Traffic
from moorage.units import format_count, printable


class Workload(NamedTuple):
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    arrived_s: NDArray[np.float64]
    # Prompts that vLLM would refuse, and answers that it would cut short.
    refused: int
    cut: int

    @property
    def least_tokens(self) -> int:
        """An answer's last token is never computed on."""
        return int((self.prompt_tokens + self.output_tokens - 1).sum())

    def remarks(self, max_model_len: int) -> list[str]:
        limit = f"at the cache's {max_model_len:,} tokens"
        notes = {
            f"Left out {format_count(self.refused, 'prompt')} too long, {limit}.": self.refused,
            f"Cut {format_count(self.cut, 'answer')} short, {limit}.": self.cut,
        }
        return [note for note, count in notes.items() if count]


def prepare(traffic: Traffic, max_model_len: int, arrivals: str = "all", seed: int = 0) -> Workload:
    room = max_model_len - traffic.prompt_tokens
    if not (fits := room > 0).any():
        raise BadInputError(
            f"{printable(traffic.name)}: its shortest prompt, of {traffic.prompt_tokens.min():,} "
            f"tokens, does not fit a cache of {max_model_len:,}; raise --cache-tokens"
        )
    return Workload(
        traffic.prompt_tokens[fits],
        np.clip(traffic.output_tokens, 1, room)[fits],
        _arrivals_s(traffic, arrivals, seed)[fits],
        refused=int((~fits).sum()),
        cut=int((traffic.output_tokens > room)[fits].sum()),
    )


def _arrivals_s(traffic: Traffic, arrivals: str, seed: int) -> NDArray[np.float64]:
    count, times = len(traffic.prompt_tokens), traffic.arrived_s
    if arrivals == "all":
        return np.zeros(count)
    if arrivals == "trace":
        if times is None:
            raise BadInputError(
                f"--arrivals=trace: {printable(traffic.name)} has no times that can be read, as "
                "dates or seconds; give a rate instead"
            )
        return times
    try:
        rate = float(arrivals.removesuffix("/s"))
    except ValueError:
        rate = math.nan
    if not 1e-6 <= rate < math.inf:
        raise BadInputError(
            f"--arrivals={printable(arrivals)}: write all, trace, or requests a second, such as 2.5"
        )
    if times is not None and times[-1] > 0:
        # Its bursts are kept.
        return times * ((count - 1) / rate / float(times[-1]))
    gaps_s = np.random.default_rng(seed).exponential(1 / rate, count)
    gaps_s[0] = 0
    return gaps_s.cumsum()
