"""The profile as JSON, whose keys docs/llm-profile.md lists."""

from moorage.llm.profile import wording
from moorage.llm.profile.advice import Advice, WhatIf
from moorage.llm.profile.study import Profile, RunProfile
from moorage.policies.llm.batching import Outcome

Json = dict[str, object]


def summary(profile: Profile) -> Json:
    main = profile.main
    return {
        "totals": profile.totals._asdict(),
        "verdict": _verdict(main) if main else None,
        "advice": _advice(main, main.advice) if main and main.advice else None,
        "runs": [_run(each) for each in profile.runs],
        "notes": profile.notes,
    }


def _run(found: RunProfile) -> Json:
    run, fit = found.run, found.fit
    cost = fit and {**fit.cost._asdict(), "error": fit.error, "undetermined": fit.undetermined}
    return {
        "file": found.file.encode(errors="backslashreplace").decode(),
        **{key: getattr(run, key) for key in ("started", "engine", "model", "policy", "modelled")},
        "span_s": found.span_s,
        "totals": found.totals._asdict(),
        "verdict": _verdict(found) if found.verdict.bound else None,
        "step_cost": cost,
        "advice": found.advice and _advice(found, found.advice),
    }


def _verdict(found: RunProfile) -> Json:
    return {"capacity_bound": found.verdict.bound == "cache", **found.verdict._asdict()}


def _advice(found: RunProfile, advice: Advice) -> Json:
    check = advice.check
    return {
        "modelled": True,
        "trust": advice.trust,
        "reason": wording.trust(found, advice),
        "check": check
        and {
            "error": check.error,
            "requests": len(check.load.requests),
            "pace": check.pace,
            "recorded": _figures(check.recorded),
            "modelled": _figures(check.modelled),
        },
        "what_ifs": [_what_if(each) for each in advice.what_ifs],
    }


def _what_if(what_if: WhatIf) -> Json:
    return {
        "name": what_if.change.name,
        "flags": what_if.change.flags,
        "helps": what_if.helps,
        "throughput_ratio": what_if.throughput_ratio,
        "latency_ratio": what_if.latency_ratio,
        **_figures(what_if.outcome),
    }


def _figures(outcome: Outcome) -> Json:
    return {name: getattr(outcome, name) for name in ("span_s", *wording.FIGURES)}
