"""The profile's page."""

from pathlib import Path
from xml.etree.ElementTree import Element

from moorage.llm.profile import wording
from moorage.llm.profile.advice import CHECKED, Advice, Check
from moorage.llm.profile.report import plots
from moorage.llm.profile.study import DETAILED, Profile, RunProfile
from moorage.pages import card, document, section
from moorage.pages.markup import Child, table, tag
from moorage.units import printable

_ROWS, _NOTES = 64, 20


def page(profile: Profile) -> str:
    main = profile.main
    name = printable(Path(main.file if main else profile.files[0]).name, 80)
    if name == "-":
        name = "standard input"
    if len(profile.files) > 1:
        name += f" and {len(profile.files) - 1:,} more"
    cautions = [tag("p.caution", note) for note in wording.some(profile.notes, _NOTES)]
    if main is None:
        parts = [
            tag("header", tag("h1", "Nothing was served"), tag("p", wording.NOTHING), *cautions)
        ]
    else:
        eyebrow = tag("p.eyebrow", tag("b", name), f": {wording.about(main)}")
        title = tag("h1", "This server is ", tag("em", wording.BOUNDS[main.verdict.bound]))
        among = wording.among(profile, main)
        others = tag("p", among) if among else None
        parts = [tag("header", eyebrow, title, *_opening(main), others, *cautions), *_body(main)]
    parts.append(section("Totals", _totals(profile)))
    if len(profile.runs) > 1:
        parts.append(section("Every run", *_runs(profile)))
    return document(f"a profile of {name}", "moorage llm profile", __name__, *parts)


def _opening(found: RunProfile) -> list[Child]:
    verdict, totals = found.verdict, found.totals
    cards = tag(
        "dl.cards",
        card(
            "Tokens generated a second",
            f"{totals.generated_tokens / (found.span_s or found.usage.working_s):,.0f}",
            f"requests: {totals.requests:,}",
        ),
        card(
            "Cache in use",
            wording.share(verdict.mean_cache_share),
            f"peak: {wording.share(verdict.peak_cache_share)}",
        ),
        card(
            "Tokens recomputed",
            wording.share(verdict.recomputed_share),
            f"preemptions: {totals.preemptions:,}",
        ),
        card("Time spent waiting", wording.share(verdict.waiting_share), "of requests' time"),
    )
    return [tag("p.lead", wording.evidence(found)), cards, tag("p.note", wording.settings(found))]


def _body(found: RunProfile) -> list[Element]:
    advice = found.advice
    if found.digest is None or advice is None:
        return []
    title = tag("h2", "What would help ", tag("span.badge", "modelled"))
    parts = [tag("section", title, *_advice(found, advice)), *plots.sections(found, found.digest)]
    if advice.check:
        parts.append(section("The model against the record", *_check(advice.check)))
    return parts


def _advice(found: RunProfile, advice: Advice) -> list[Child]:
    trust = wording.trust(found, advice)
    if advice.check is None or not advice.what_ifs:
        return [tag("p.caution", trust)]
    heads, cells = wording.what_if_rows(advice, advice.check)
    rows = []
    for what_if, (title, *figures) in zip([None, *advice.tried], cells, strict=True):
        flags = what_if and tag("code", what_if.change.flags)
        name = tag("th", title, flags, scope="row")
        kind = "tr.ours" if what_if and what_if.helps else "tr"
        rows.append(tag(kind, name, *(tag("td", figure) for figure in figures)))
    is_good = advice.trust == "good"
    notes = [
        trust if is_good else "",
        wording.stand_in(found, advice.check),
        wording.pace(advice.check),
        wording.coverage(found, advice.check),
        wording.caveats(advice),
    ]
    answers = [tag("li", tag("b", answer), f" {why}") for answer, why in wording.answers(advice)]
    return [
        None if is_good else tag("p.caution", trust),
        tag("ul.answers", *answers),
        table("what-ifs", [*heads], rows) if advice.tried else None,
        tag("p.note", " ".join(filter(None, notes))),
    ]


def _check(check: Check) -> list[Child]:
    def row(title: str, cells: list[str]) -> Element:
        return tag("tr", tag("th", title, scope="row"), *(tag("td", cell) for cell in cells))

    rows = [
        row(title, [wording.figure(name, getattr(outcome, name)) for name in wording.FIGURES])
        for title, outcome in (("recorded", check.recorded), ("modelled", check.modelled))
    ]
    errors = [f"{check.error_of(name):+.1%}" if name in CHECKED else "" for name in wording.FIGURES]
    opening = (
        "The recorded requests were run through a model of vLLM's scheduler, with the recorded "
        "settings and the fitted cost. The worst error decides whether advice is given."
    )
    heads: list[Child] = ["", *wording.FIGURES.values()]
    return [tag("p", opening), table("check", heads, [*rows, row("error", errors)])]


def _totals(profile: Profile) -> Element:
    rows = [
        tag("tr", tag("th", name, scope="row"), tag("td", count), tag("td", tag("code", counter)))
        for name, count, counter in wording.totals(profile.totals)
    ]
    return table("totals", ["", "", "vLLM's counter"], rows)


def _runs(profile: Profile) -> list[Child]:
    heads, cells = wording.run_rows(profile, _ROWS)
    rows = [tag("tr", *(tag("td", cell) for cell in row)) for row in cells]
    parts: list[Child] = [table("runs", [*heads], rows)]
    if len(profile.runs) > DETAILED:
        listed = f"The {_ROWS} longest are listed. " if len(profile.runs) > _ROWS else ""
        parts.append(tag("p.note", f"{listed}Only the {DETAILED} longest are plotted."))
    main = profile.main
    for number, each in enumerate(profile.runs, 1):
        if each.digest and each is not main:
            words = f"Run {number}, engine {each.run.engine}: {wording.BOUNDS[each.verdict.bound]}"
            about = tag("p.eyebrow", f"{printable(Path(each.file).name)}: {wording.about(each)}")
            parts.append(
                tag("details", tag("summary", words), about, *_opening(each), *_body(each))
            )
    return parts
