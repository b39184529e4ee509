"""What evicting one job would cost, in node-seconds of work."""

import math
from dataclasses import dataclass

from moorage.policies.cluster import Job

# Even a job that always answered may fail to save. This also breaks a tie between two equal
# savers in favour of the one with less at stake.
_FIRST_TRUST = 0.98
# Each unanswered notice halves the trust that is left.
_TRUST_AFTER_MISS = 0.5


@dataclass(frozen=True)
class SaveTerms:
    margin: float = 1.5
    default_s: float = 60
    max_s: float = 600


@dataclass(frozen=True)
class Standing:
    """What is known of a running job's checkpoints."""

    askable: bool = False
    durable_at: float | None = None
    # From a notice until durable, as measured.
    save_s: float | None = None
    misses: int = 0
    # From a notice until captured, as measured, and whether its nodes can be given away then.
    capture_s: float | None = None
    flushes_behind: bool = False


@dataclass(frozen=True)
class Price:
    nodes: int
    # The work that a kill would lose began this long ago.
    unsaved_s: float
    checkpointed: bool
    kill_loss: float
    # None for a job that cannot be asked to save.
    save_s: int | None
    save_loss: float | None
    measured: bool
    trust: float
    requeueable: bool
    # Whether `save_s` ends with the capture.
    flushes_behind: bool = False
    share: float = 1


def time_to_save_s(standing: Standing, terms: SaveTerms) -> int:
    """From a notice until durable."""
    return _allowed_s(standing.save_s, terms)


def _allowed_s(measured_s: float | None, terms: SaveTerms) -> int:
    """The job's own measurement is a claim, so the site's cap bounds it."""
    wanted_s = terms.default_s if measured_s is None else measured_s * terms.margin
    return max(1, math.ceil(min(wanted_s, terms.max_s)))


def price(job: Job, standing: Standing, terms: SaveTerms, now: float) -> Price:
    nodes = len(job.nodes)
    started_at = job.started_at or now
    # Nothing will resume a job that cannot be requeued, so its checkpoints lower no loss.
    durable_at = standing.durable_at if job.requeueable else None
    unsaved_s = max(0.0, now - max(started_at, durable_at or started_at))
    kill_loss = nodes * job.share * unsaved_s
    trust = _FIRST_TRUST * _TRUST_AFTER_MISS**standing.misses
    # Only a job that will start again can be held until it is durable.
    behind = standing.askable and standing.flushes_behind and job.requeueable
    measured_s = (
        standing.capture_s if behind and standing.capture_s is not None else standing.save_s
    )
    save_s = _allowed_s(measured_s, terms) if standing.askable else None
    save_loss = None
    if save_s is not None and job.requeueable:
        save_loss = nodes * job.share * save_s + (1 - trust) * kill_loss
    return Price(
        nodes=nodes,
        unsaved_s=unsaved_s,
        checkpointed=durable_at is not None,
        kill_loss=kill_loss,
        save_s=save_s,
        save_loss=save_loss,
        measured=measured_s is not None,
        trust=trust,
        requeueable=job.requeueable,
        flushes_behind=behind,
        share=job.share,
    )
