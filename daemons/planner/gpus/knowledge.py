"""What nodes have measured of pairs of jobs. It is kept in pairs.json, by GPU model."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

from moorage.daemons.planner.state import read_versioned, write_whole
from moorage.policies.cluster import Job
from moorage.policies.gpus.pairs import Measured, Pairs, learn

log = logging.getLogger(__name__)

VERSION = 1
_NAME_CHARACTERS = 80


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

    def add(self, measurements: Iterable[tuple[str, str, str, float]]) -> None:
        """Each is a model, a kind, the kind beside it, and a speed."""
        before = dict(self.models)
        for model, kind, beside, speed in measurements:
            self.models[model] = learn(self.models.get(model, {}), kind, beside, speed)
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
