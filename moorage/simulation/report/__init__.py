"""The report: one HTML page that needs no script, no network and no other file."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from moorage.pages import card, document, section
from moorage.pages.markup import Child, legend, table, tag
from moorage.simulation import assumptions, wording
from moorage.simulation.report import curve, timeline
from moorage.simulation.rivals import MOORAGE, NONE, POLICIES, SLURM
from moorage.simulation.study import Run, Study
from moorage.simulation.trace import Trace, format_span
from moorage.simulation.wording import amount, met, percent, roughly
from moorage.units import format_count, printable


def page(name: str, trace: Trace, study: Study) -> str:
    """The study has Slurm's default order and Moorage among its policies."""
    name, run = printable(name, 120), study.runs[0]
    story: list[Child] = [
        tag("p", "Every urgent job found idle nodes, or no job could be evicted.")
    ]
    if study.story:
        story = timeline.section(study.story, run.scenario)
    waiting = "Given longer, more victims can save and more jobs end by themselves."
    return document(
        f"a replay of {name}",
        "moorage simulate",
        __name__,
        _headline(name, trace, run),
        section("The policies side by side", *_policies(trace, run)),
        section(
            "Delay against loss",
            tag("p", f"{waiting} Each dot is a replay of the whole log with another deadline."),
            curve.chart(study),
        ),
        section("One hand-over", *story),
        section("Other scenarios", *_sweep(study.runs)) if len(study.runs) > 1 else None,
        section("What was assumed", *_assumptions(trace, run)),
    )


def _headline(name: str, trace: Trace, run: Run) -> Element:
    ours, stock, saved = run.figures[MOORAGE], run.figures[SLURM], run.saved(MOORAGE)
    hours = abs(stock.lost_node_hours - ours.lost_node_hours)
    urgent = format_count(ours.urgent_jobs, "urgent job")
    lead = f"The replay takes {urgent} from the log. "
    if nodes := run.scenario.urgent_nodes:
        lead = f"The replay adds {urgent} of {format_count(nodes, 'node')} to the log. "
    if saved is None:
        title = tag("h1", "Slurm's default order loses no work here")
        lead += "There is nothing for Moorage to save."
    else:
        words = (
            ("saved about ", " node-hours") if saved >= 0 else ("lost about ", " node-hours more")
        )
        title = tag("h1", f"Moorage would have {words[0]}", tag("em", roughly(hours) + words[1]))
        lead += (
            f"Making room for {'them' if ours.urgent_jobs > 1 else 'it'}, Moorage loses "
            f"{wording.less_or_more(saved)} work than Slurm's default preemption, if "
            f"{'every job' if run.scenario.checkpointing == 1 else _able(run)} can checkpoint "
            f"when asked, and {_unasked(run)}."
        )
        if (share := hours / ours.useful_node_hours) >= 0.0005:
            lead += f" The difference is {share:.1%} of all the work that was done."

    cards = tag(
        "dl.cards",
        card(
            "Node-hours lost", amount(ours.lost_node_hours), _slurms(amount(stock.lost_node_hours))
        ),
        card("Deadlines met", met(ours), _slurms(met(stock))),
        card(
            "Urgent jobs' mean delay",
            format_span(ours.urgent_delay_s.mean),
            _slurms(format_span(stock.urgent_delay_s.mean)),
        ),
        card(
            "Batch jobs' mean wait",
            format_span(ours.batch_wait_s.mean),
            _slurms(format_span(stock.batch_wait_s.mean)),
        ),
    )
    smaller = " ".join(wording.smaller_savings(run))
    return tag(
        "header",
        tag("p.eyebrow", tag("b", "Simulated"), f" replay of {name}: {wording.about_log(trace)}"),
        title,
        tag("p.lead", lead),
        cards,
        tag("p", smaller) if smaller else None,
        *(tag("p.caution", caution) for caution in wording.cautions(trace)),
    )


def _able(run: Run) -> str:
    return f"{assumptions.options(run.scenario)['checkpointing']} of jobs"


def _unasked(run: Run) -> str:
    every_s = run.scenario.saves_every_s
    if not every_s:
        return "none does so unasked"
    return f"each also does every {assumptions.say_time(every_s)}"


def _slurms(figure: str) -> str:
    return f"Slurm's default: {figure}"


def _policies(trace: Trace, run: Run) -> list[Child]:
    most = max(each.lost_node_hours for each in run.figures.values()) or 1
    rows = []
    for policy, each in run.figures.items():
        parts = {"redone": each.redone_node_hours, "saving": each.checkpoint_node_hours}
        bars = [
            tag(f"i.{kind}", style=f"width:{100 * hours / most:.2f}%", title=amount(hours))
            for kind, hours in parts.items()
            if hours
        ]
        figures = (
            "" if policy in (NONE, SLURM) else percent(run.saved(policy)),
            met(each),
            format_span(each.urgent_delay_s.mean),
            format_span(each.batch_wait_s.mean),
            f"{each.useful_utilisation:.1%}",
            f"{each.utilisation:.1%}",
        )
        rows.append(
            tag(
                "tr.ours" if policy == MOORAGE else "tr",
                tag("th", POLICIES[policy].title, scope="row"),
                tag("td", amount(each.lost_node_hours)),
                tag("td.bar", tag("div", *bars)),
                *(tag("td", figure) for figure in figures),
            )
        )
    heads: list[Child] = ["", "node\u2011hours lost", "", "saved", "deadlines met", "urgent delay"]
    note = (
        "Savings are against Slurm's default order; delays and waits are means. The last two "
        "columns are utilisation, without and with lost work. "
        "Each policy makes its own history, so another seed can move a saving by tens of points."
    )
    return [
        legend(redone="work thrown away", saving="checkpointing and restoring"),
        table("policies", [*heads, "batch wait", "useful work", "nodes busy"], rows),
        tag("p.note", " ".join(filter(None, [note, wording.recorded_wait(trace)]))),
    ]


def _sweep(runs: Sequence[Run]) -> list[Child]:
    swept = assumptions.swept([run.scenario for run in runs])
    rows = []
    for run in runs:
        spelled, ours = assumptions.options(run.scenario), run.figures[MOORAGE]
        cells = (
            *(spelled[flag] for flag in swept),
            amount(run.figures[SLURM].lost_node_hours),
            amount(ours.lost_node_hours),
            percent(run.saved(MOORAGE)),
            met(ours),
            format_span(ours.urgent_delay_s.mean),
        )
        rows.append(tag("tr.ours" if run is runs[0] else "tr", *(tag("td", c) for c in cells)))
    heads: list[Child] = [tag("code", f"--{flag}") for flag in swept]
    heads += ["Slurm's default loses", "Moorage loses", "saved", "deadlines met", "urgent delay"]
    return [tag("p", "The rest of this page is about the first."), table("sweep", heads, rows)]


def _assumptions(trace: Trace, run: Run) -> list[Child]:
    items = [
        tag("li", tag("span", words), tag("span", *(tag("code", f) for f in _each(flags))))
        for words, flags in assumptions.in_words(trace, run.scenario, run.left_out)
    ]
    opening = (
        "A job log has sizes and times, and nothing about checkpoints or urgency. "
        "These were assumed, and the options beside them change them."
    )
    return [tag("p", opening), tag("ul.assumptions", *items)]


def _each(flags: str) -> list[str]:
    return [f"--{flag}" for flag in f" {flags}".split(" --")[1:]]
