"""Does the searches that a folder of results lacks."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from moorage.llm.search.backend import Backend
from moorage.llm.search.batching import rounds
from moorage.llm.search.extra import package
from moorage.llm.search.inquiry import Inquiry, Tools
from moorage.llm.search.local import Local
from moorage.llm.search.prompt import prompter
from moorage.llm.search.results import Writer
from moorage.llm.search.scorers import load_scorer
from moorage.llm.search.server import Server
from moorage.llm.search.settings import Settings
from moorage.llm.search.similarity import Embedder
from moorage.llm.search.tasks import Task
from moorage.policies.reasoning import STRATEGIES


class Means(NamedTuple):
    """How the work is done, which may change from run to run."""

    server: str | None
    device: str | None
    batch: int
    timeout_s: float
    retries: int


def run(
    tasks: Sequence[Task],
    settings: Settings,
    means: Means,
    out: Path,
    may_begin: Callable[[], bool],
    tell: Callable[[float], None],
) -> list[str]:
    """Returns why each search that failed did so. Those are not stored."""
    package("math_verify")
    writer = Writer(out, settings)
    backend: Backend
    if means.server is None:
        backend = Local(settings, means.batch, means.device)
    else:
        backend = Server(means.server, settings, means.batch, means.timeout_s, means.retries)
    strategies = {STRATEGIES[task.strategy] for task in tasks}
    scorer = embedder = None
    if any(each.needs_scores for each in strategies):
        scorer = load_scorer(settings.scorer, means.device, means.batch)
    if any(each.needs_similarity for each in strategies):
        embedder = Embedder(settings.embedder, means.device)
    tools = Tools(prompter(settings.prompt, settings.template), scorer, embedder)

    waiting = (Inquiry(task, settings, tools) for task in takewhile(lambda _: may_begin(), tasks))
    faults, count = [], 0
    for inquiries in rounds(waiting, backend, means.batch):
        done = [each for each in inquiries if not each.requests]
        if results := [each.result() for each in done if not each.fault]:
            writer.add(results)
        faults += [
            f"problem {each.task.problem.number}: {each.fault}" for each in done if each.fault
        ]
        count += len(done)
        tell((count + sum(each.spent_share for each in inquiries if each.requests)) / len(tasks))
    return faults
