"""Makes the profile of some records: every run is judged, and the longest are modelled."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from moorage.llm.profile.advice import Advice, advise
from moorage.llm.profile.digest import Digest
from moorage.llm.profile.reading import Reader
from moorage.llm.profile.totals import Totals, total
from moorage.llm.profile.usage import Usage
from moorage.llm.profile.verdict import Verdict, judge
from moorage.llm.record import Run
from moorage.policies.llm.cost_fit import Fit, fit_cost
from moorage.units import printable

# So many runs are plotted and modelled, as for a node's GPUs. It bounds memory and the page.
DETAILED = 8


@dataclass(eq=False)
class RunProfile:
    file: str
    run: Run
    totals: Totals
    usage: Usage
    span_s: float
    fit: Fit | None
    verdict: Verdict
    # None unless the run is one of the longest, and has steps.
    digest: Digest | None
    advice: Advice | None = None


@dataclass(frozen=True)
class Profile:
    files: Sequence[str]
    totals: Totals
    # In order of their starts.
    runs: Sequence[RunProfile]
    notes: Sequence[str]

    @property
    def main(self) -> RunProfile | None:
        """The longest run with the verdict that holds for most of the working time."""
        seconds: Counter[str | None] = Counter()
        for each in self.runs:
            seconds[each.verdict.bound] += round(1e6 * each.usage.working_s)
        return max(
            (each for each in self.runs if each.digest),
            key=lambda each: (seconds[each.verdict.bound], each.usage.working_s),
            default=None,
        )


def read(files: Sequence[str], tell: Callable[[float], None]) -> Profile:
    reader = Reader(tell)
    runs: dict[object, RunProfile] = {}
    detailed: list[RunProfile] = []
    for file, run, digest in reader.runs(files):
        found = _judged(file, run, digest)
        # A copy, such as one that was taken while the server ran, has the same first line.
        key = (run, found.totals if run.modelled else None)
        if copy := runs.get(key):
            copy, found = sorted([found, copy], key=lambda each: each.totals.steps)
            copy.digest = None
            note = f"{printable(copy.file)} repeats a run of {printable(found.file)}"
            reader.notes.append(f"{note}, which counts once.")
        runs[key] = found
        detailed = [each for each in dict.fromkeys([*detailed, found]) if each.digest]
        if len(detailed) > DETAILED:
            min(detailed, key=lambda each: each.usage.working_s).digest = None
    ordered = sorted(runs.values(), key=lambda each: (each.run.started, each.run.engine))
    totals = total([reader.stray, *(each.totals for each in ordered)])
    return Profile(files, totals, ordered, list(dict.fromkeys(reader.notes)))


def _judged(file: str, run: Run, digest: Digest) -> RunProfile:
    tokens, context_tokens, took_s, _ = digest.batches.sample.T
    fit = fit_cost(tokens, context_tokens, took_s)
    usage, span_s = digest.usage, digest.series.span_s
    verdict = judge(run, usage, span_s, fit.cost if fit and not fit.undetermined else None)
    kept = digest if verdict.bound else None
    return RunProfile(file, run, digest.tally.totals(), usage, span_s, fit, verdict, kept)


def model(profile: Profile, swap_bytes_s: float, tell: Callable[[float], None]) -> None:
    """Gives the longest runs their advice."""
    detailed = [(each, each.digest) for each in profile.runs if each.digest]

    def told(done: int, share: float) -> None:
        tell((done + share) / len(detailed))

    for done, (each, digest) in enumerate(detailed):
        each.advice = advise(each.run, digest.busiest, each.fit, swap_bytes_s, partial(told, done))
