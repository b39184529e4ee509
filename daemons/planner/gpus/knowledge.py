"""What nodes have measured of pairs of jobs. It is kept in pairs.json, by GPU model."""

import logging
from collections.abc import Container, Iterable
from pathlib import Path

import msgspec

from moorage.daemons.planner.state import read_versioned, write_whole
from moorage.policies.cluster import Job
from moorage.policies.gpus.pairs import Measured, Pairs, correct, learn

log = logging.getLogger(__name__)

VERSION = 1
_NAME_CHARACTERS = 80

# A job, its restarts, and the job beside it.
Meeting = tuple[int, int, int]


class _File(msgspec.Struct):
    version: int = VERSION
    # A kind, the kind beside it, its speed there, and how often that was measured; oldest first.
    models: dict[str, list[tuple[str, str, float, int]]] = {}


def kind_of(job: Job) -> str:
    """Jobs of one kind are taken to behave alike. No user's jobs can pass for another's."""
    share = job.request.share
    assert share
    role = "infer" if share.infers else "train"
    return f"{job.user}/{role}/{share.size_bytes >> 20}M/{job.name[:_NAME_CHARACTERS]}"


class Knowledge:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "pairs.json"
        self.models: dict[str, Pairs] = {
            model: {(kind, beside): Measured(speed, count) for kind, beside, speed, count in rows}
            for model, rows in read_versioned(self._path, _File, VERSION).models.items()
        }
        self._counted: dict[Meeting, float] = {}

    def add(
        self, measurements: Iterable[tuple[Meeting, str, str, str, float]], live: Container[int]
    ) -> None:
        """Each is a meeting, a model, a kind, the kind beside it, and a speed.

        A meeting counts once, so that a long one does not outweigh the others. It counts with its
        latest speed, since the first is taken while a job warms up.
        """
        before = dict(self.models)
        self._counted = {each: speed for each, speed in self._counted.items() if each[0] in live}
        for meeting, model, kind, beside, speed in measurements:
            pairs, was = self.models.get(model, {}), self._counted.get(meeting)
            if was is None:
                changed = learn(pairs, kind, beside, speed)
            else:
                changed = correct(pairs, kind, beside, was, speed)
            if changed is not pairs:
                self.models[model], self._counted[meeting] = changed, speed
        if all(before.get(model) is pairs for model, pairs in self.models.items()):
            return
        rows = {
            model: [(*pair, round(each.speed, 4), each.count) for pair, each in pairs.items()]
            for model, pairs in self.models.items()
        }
        try:
            write_whole(self._path, msgspec.json.encode(_File(models=rows)))
        except OSError as error:
            log.error("cannot write %s: %s", self._path, error.strerror)
