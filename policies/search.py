"""The dynamic program: decide the jobs in turn, keeping the partial plans that can still win."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moorage.policies.choices import Choices, Found, Ints, Losses, Mask
from moorage.policies.frontier import undominated
from moorage.policies.loss_bound import Judge

# Jobs times nodes, for the table of jobs that can only be killed. A cell keeps one byte.
_MOST_CELLS = 200_000_000
_WIDEST_TABLE = 100_000
# So few partial plans are carried along more cheaply than they are sifted.
_UNSIFTED = 48
# Plans times jobs.
_MOST_TRACED = 40_000_000

Judges = Callable[[Sequence[Ints], Ints], Iterator[Judge]]


def search(
    choices: Choices, alive: Mask, judges: Judges | None, may_weigh: Callable[[int], bool]
) -> list[Found] | None:
    """The best plans of `alive` choices, quickest first; None once `may_weigh` refuses a step."""
    fixed, steps, last = _parted(choices, alive)
    kills = _KillTable(choices, last)
    short = np.array([max(0, choices.need - choices.nodes[fixed].sum())])  # nodes still to free
    seconds = choices.seconds[fixed].sum(keepdims=True)
    loss = choices.loss[fixed].sum(keepdims=True)
    victims = np.zeros(1, dtype=np.int64)
    sizes = [int(choices.nodes[entries[-1]]) for entries in steps]
    undecided = sum(sizes) + kills.nodes
    each_judge = judges(steps, last) if judges else None
    trail = []
    for entries, size in zip(steps, sizes, strict=True):
        before = len(short)
        if not may_weigh(before * len(entries)):
            return None
        undecided -= size
        nodes = choices.nodes[entries, None]
        short = np.maximum(short - nodes, 0).ravel()
        seconds = (seconds + choices.seconds[entries, None]).ravel()
        loss = (loss + choices.loss[entries, None]).ravel()
        victims = (victims + (nodes > 0)).ravel()

        kept = ((seconds <= choices.deadline_s) & (short <= undecided)).nonzero()[0]
        if each_judge:
            kept = kept[next(each_judge)(short[kept], seconds[kept], loss[kept])]
        if len(kept) > _UNSIFTED:
            kept = kept[undominated(short[kept], seconds[kept], loss[kept], victims[kept])]
        if not len(kept):
            return []
        short, seconds, loss, victims = short[kept], seconds[kept], loss[kept], victims[kept]
        trail.append((before, kept.astype(np.int32)))

    at = ((seconds <= choices.deadline_s) & (short <= kills.nodes)).nonzero()[0]
    if not len(at):
        return []
    loss, victims = loss[at] + kills.loss[short[at]], victims[at] + kills.victims[short[at]]
    order = np.lexsort((victims, loss, seconds[at]))
    drops = order[np.append(True, loss[order][1:] < np.minimum.accumulate(loss[order])[:-1])]
    at, loss = at[drops], loss[drops]
    if len(at) * (len(steps) + len(last) + len(fixed)) > _MOST_TRACED:
        return None

    seconds = seconds[at]
    taken = np.zeros((len(steps), len(at)), dtype=np.int32)
    killed = kills.taken(short[at])
    for number in reversed(range(len(steps))):
        before, origin = trail[number]
        row, at = np.divmod(origin[at], before)
        taken[number] = steps[number][row]
    every = np.vstack([taken, killed, np.repeat(fixed[:, None], len(at), axis=1)], dtype=np.int32)
    every = np.sort(every.T, axis=1)
    return [
        Found(plan_s, plan_loss, entries[is_victim])
        for plan_s, plan_loss, entries, is_victim in zip(
            seconds.tolist(), loss.tolist(), every, (choices.nodes > 0)[every], strict=True
        )
    ]


def _parted(choices: Choices, alive: Mask) -> tuple[Ints, list[Ints], Ints]:
    """The victims that are settled, the entries of each job for a step, and the kills to end on."""
    starts, kills = choices.starts[:-1], choices.kills
    counts = np.add.reduceat(alive, starts, dtype=np.int64)
    fixed = (alive & (counts[choices.job] == 1) & (choices.nodes > 0)).nonzero()[0]
    plain = (counts == 2) & alive[starts] & alive[kills]
    if choices.need > _WIDEST_TABLE or choices.need * plain.sum() > _MOST_CELLS:
        plain[:] = False
    jobs = ((counts > 1) & ~plain).nonzero()[0]
    # Largest first: few node counts are reachable early on, and bounds on small jobs are tight.
    jobs = jobs[np.lexsort((choices.loss[kills[jobs]], -choices.nodes[kills[jobs]]))]
    entries, ends = alive.nonzero()[0], counts.cumsum()
    spans = zip((ends - counts)[jobs].tolist(), ends[jobs].tolist(), strict=True)
    return fixed, [entries[start:end] for start, end in spans], kills[plain]


class _KillTable:
    """The least loss, and then the fewest victims, for each count of nodes, by kills alone."""

    def __init__(self, choices: Choices, entries: Ints) -> None:
        self._entries, self._sizes = entries, choices.nodes[entries].tolist()
        self.nodes = min(sum(self._sizes), choices.need)
        # To the left of zero are plans that free more than they must, at no further loss.
        pad = max(self._sizes, default=0)
        loss: Losses = np.zeros(pad + self.nodes + 1, dtype=choices.loss.dtype)
        victims = np.zeros(len(loss), dtype=np.int32)
        self.loss, self.victims = loss[pad:], victims[pad:]
        self._took = []
        reach = 0
        for size, price in zip(self._sizes, choices.loss[entries], strict=True):
            held, reach = reach, min(reach + size, self.nodes)
            without = slice(pad - size, pad - size + reach + 1)
            new_loss, new_victims = loss[without] + price, victims[without] + 1
            old_loss, old_victims = self.loss[: reach + 1], self.victims[: reach + 1]
            took = (new_loss < old_loss) | ((new_loss == old_loss) & (new_victims < old_victims))
            took[held + 1 :] = True
            np.copyto(old_loss, new_loss, where=took)
            np.copyto(old_victims, new_victims, where=took)
            self._took.append(took)

    def taken(self, short: Ints) -> Ints:
        """For each job and plan, its kill's entry or else 0, which leaves a job alone."""
        taken = np.zeros((len(self._took), len(short)), dtype=np.bool_)
        for number in reversed(range(len(self._took))):
            took = taken[number] = self._took[number][short]
            short = np.maximum(short - self._sizes[number] * took, 0)
        return taken * self._entries[:, None]
