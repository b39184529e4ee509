"""Figures in words, the same in the terminal and in the report."""

from moorage.simulation.figures import Figures
from moorage.simulation.rivals import MOORAGE, MOORAGE_KILL, SLURM, SLURM_CKPT, YOUNGEST
from moorage.simulation.study import Run
from moorage.simulation.trace import DAMAGE, Trace, format_span
from moorage.units import format_count


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 or not value else f"{value:.2g}"


def roughly(value: float) -> str:
    """A simulation has no more than three digits to give."""
    return amount(float(f"{value:.3g}"))


def percent(share: float | None) -> str:
    """Never 100% for less than all."""
    if share is None:
        return "-"
    return f"{min(share, 0.999):.1%}" if 0.99 < share < 1 else f"{round(share * 100):,}%"


def less_or_more(saved: float) -> str:
    share = f"{abs(saved):.1%}" if abs(saved) < 0.0095 else percent(abs(saved))
    return f"{share} {'less' if saved >= 0 else 'more'}"


def met(figures: Figures) -> str:
    return f"{figures.deadlines_met:,} of {figures.urgent_jobs:,}"


def about_log(trace: Trace) -> str:
    period = trace.period()
    return f"{format_count(len(trace), 'job')}{'' if period.startswith('over') else ','} {period}"


def cautions(trace: Trace) -> list[str]:
    """What a reader should know of the log before trusting its replay."""
    damaged = [
        f"{format_count(count, 'row')} skipped: {why}, first at {trace.first_skipped[why]}."
        for why, count in trace.skipped.items()
        if why in DAMAGE
    ]
    return [*trace.remarks(), *damaged]


def recorded_wait(trace: Trace) -> str | None:
    """For judging how like the site's scheduler the simulated one is."""
    waits_s = trace.wait_s[trace.wait_s >= 0]
    if not waits_s.any():
        return None
    return f"In the log itself, jobs waited {format_span(float(waits_s.mean()))} on average."


def verdict(run: Run) -> str | None:
    if not {SLURM, MOORAGE} <= run.figures.keys():
        return None
    if (saved := run.saved(MOORAGE)) is None:
        return "Slurm's default order loses no work here, so there is nothing to save."
    hours = abs(run.figures[SLURM].lost_node_hours - run.figures[MOORAGE].lost_node_hours)
    return (
        f"Moorage loses {less_or_more(saved)} work than Slurm's default order: "
        f"a difference of about {roughly(hours)} node-hours."
    )


def smaller_savings(run: Run) -> list[str]:
    """The headline is against Slurm's weakest setting, so these always stand beside it."""
    said = []
    if (saved := run.saved(MOORAGE_KILL)) is not None:
        said.append(f"With no checkpoints at all, it loses {less_or_more(saved)}.")
    rivals = {
        YOUNGEST: "Slurm set to preempt the youngest first",
        SLURM_CKPT: "Slurm's own victims given the same checkpoints",
        "greedy": "a good greedy choice",
    }
    against = [
        f"{less_or_more(saved)} than {what}"
        for rival, what in rivals.items()
        if (saved := run.saved(MOORAGE, rival)) is not None
    ]
    if against:
        listed = ", ".join(against[:-1]) + " and " * (len(against) > 1) + against[-1]
        said.append(f"With checkpoints, Moorage loses {listed}.")
    return said
