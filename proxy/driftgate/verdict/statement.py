"""The verdict object: what a tally shows at one moment, in words that an operator can act on."""

from collections.abc import Iterator
from typing import Any

from driftgate.evidence import CONTROL, SAMPLING_BETS
from driftgate.policy import CHECKS
from driftgate.verdict.bets import OverBudget
from driftgate.verdict.blind_spots import blind_spots
from driftgate.verdict.coverage import Coverage
from driftgate.verdict.diagnosis import suggestion
from driftgate.verdict.obstacles import clean_audits_needed, obstacles
from driftgate.verdict.situation import Explanation, Situation, percent, reason
from driftgate.verdict.slices import ALL, REPEATED, words
from driftgate.verdict.tally import Tally

MAX_SLICES_NAMED = 3

_FOR_RECORDINGS = ("equality", "divergence")
_TRIPPED = "The run failed and tripped the breaker. The audits that the ledger has left no longer show why."


def statement(tally: Tally, situation: Situation) -> dict[str, Any]:
    rules = tally.policy.verdict
    coverage = Coverage(tally.as_audited.traffic, rules, situation)
    unseen = {
        "slices": [
            name
            for name, test in tally.fail.slices.items()
            if not test.audits and name not in (ALL, REPEATED, CONTROL)
        ],
        "checks": [check for check in CHECKS if not tally.applied[check] and check not in _FOR_RECORDINGS],
    }
    spots = [*situation.blind_spots, *blind_spots(tally, coverage)]
    waivers = tally.policy.waiver_states(situation.build, situation.now)
    if situation.unsure:
        verdict, reasons = "undecided", [reason("unsure", situation.unsure)]
    elif tally.fail.failed or situation.tripped:
        verdict, reasons = "fail", list(_failures(tally)) or [reason("tripped", _TRIPPED)]
    elif reasons := list(obstacles(tally, situation, coverage)):
        verdict = "undecided"
    else:
        verdict, reasons = "pass", [_claim(tally, coverage, [*_waived_checks(waivers), *spots], unseen)]
    requests = tally.as_audited.requests
    return {
        "verdict": verdict,
        "reasons": reasons,
        "audits": dict(tally.outcomes),
        "audits_needed": clean_audits_needed(tally, coverage) if verdict == "undecided" else 0,
        "bound": {"violation_rate": rules.budget, "confidence": 1 - rules.alpha}
        if verdict == "pass"
        else None,
        "coverage": round(coverage.overall.coverage, 4),
        "evidence": {"replies": tally.evidence, "against": tally.against, "repeats": tally.repeats},
        "requests": {
            "counted": requests.audits,
            "against": requests.against,
            "neutral": tally.neutral.total(),
            "waiting": len(tally.order.waiting),
        },
        "traffic": _traffic(coverage),
        "controls": {name: tally.controls[name] for name in ("judged", "failed", "unjudged")},
        "unaudited": dict(tally.unaudited.most_common()),
        "slices": {
            name: {"audits": test.audits, "violations": test.violations, "failed": test.shown_at is not None}
            for name, test in tally.fail.slices.items()
            if test.audits
        },
        "unseen": unseen,
        "blind_spots": spots,
        "suggestion": _suggestion(tally, reasons[0]) if verdict == "fail" and tally.fail.failed else None,
        "scoring": _scoring(tally),
        "waivers": waivers,
    }


def _traffic(coverage: Coverage) -> dict[str, dict[str, Any]]:
    holding_back = coverage.holding_back
    return {
        kind: {
            "requests": counts.requests,
            "unjudged": counts.unjudged.total(),
            "failed": counts.failed.total(),
            "holds_back": kind in holding_back,
        }
        for kind, counts in coverage.breakdown.kinds.items()
    }


def _failures(tally: Tally) -> Iterator[Explanation]:
    """The most telling first.

    A slice is named only if the fault is concentrated there, or nothing else failed.
    """
    overall, gross = tally.fail.slices[ALL], tally.fail.gross
    failed = {name: test for name, test in tally.fail.slices.items() if test.shown_at is not None}
    worst_first = sorted(failed, key=lambda name: -failed[name].rate)
    names = [name for name in worst_first if _concentrated(failed[name], overall)][:MAX_SLICES_NAMED]
    for name in names + [ALL] * (ALL in failed) or worst_first[:1]:
        yield _failure("over_budget", failed[name], name, "violations")
    if gross.shown_at is not None:
        yield _failure("gross", gross, ALL, "gross violations")
    if way := tally.sampler.shown:
        message = f"Over {tally.sampler.replies:,} sampled replies, tokens were drawn {SAMPLING_BETS[way]}."
        yield reason("sampler", message, "sampling", "sampled")


def _suggestion(tally: Tally, first: Explanation) -> str:
    """A slice need not have failed on its own to show where the violations gather."""
    overall = tally.fail.slices[ALL]
    gathered = {
        name: test
        for name, test in tally.fail.slices.items()
        if test.violations > 1 and _concentrated(test, overall)
    }
    slices = sorted(gathered, key=lambda name: (name != first["slice"], -gathered[name].rate))
    at_first, overall_kl = tally.first_token_kl
    return suggestion(str(first["check"]), slices, first_token_sound=at_first < overall_kl / 20)


def _concentrated(test: OverBudget, overall: OverBudget) -> bool:
    elsewhere = overall.audits - test.audits
    return elsewhere > 0 and (overall.violations - test.violations) / elsewhere < test.rate / 2


def _failure(code: str, test: OverBudget, name: str, what: str) -> Explanation:
    check = test.checks.most_common(1)[0][0]
    counts = f"{test.violations:,} of {test.audits:,} audited {words(name)} are {what}"
    lately = "" if test.rate > test.budget else " They came close together."
    message = (
        f"{counts}, led by the {check} check. That shows a rate over the budget of "
        f"{percent(test.budget)}.{lately}"
    )
    return reason(code, message, check, name)


def _claim(tally: Tally, coverage: Coverage, caveats: list[str], unseen: dict[str, list[str]]) -> Explanation:
    """A gate may show nothing but this message, so it holds every caveat."""
    rules, requests = tally.policy.verdict, tally.as_audited.requests
    sentences = [
        f"Among distinct replies, the violation rate is under {percent(rules.budget)}, with "
        f"{percent(1 - rules.alpha)} confidence: {tally.against:,} in {tally.evidence:,}, with "
        f"{percent(coverage.overall.coverage)} of recent sampled requests checked."
    ]
    if (requests.against, requests.audits) != (tally.against, tally.evidence):
        sentences.append(
            "The same holds among requests, with repeats and the candidate's own failures: "
            f"{requests.against:,} in {requests.audits:,}."
        )
    scored, tokens = tally.tokens_scored
    if scored < tokens:
        sentences.append(f"The reference scored {scored:,} of the clean replies' {tokens:,} tokens.")
    sentences += ["No rate is claimed for any one slice.", *caveats]
    sentences += [
        f"{kind.capitalize()} not seen: {', '.join(names)}." for kind, names in unseen.items() if names
    ]
    return reason("within_budget", " ".join(sentences))


def _waived_checks(waivers: list[dict[str, str]]) -> Iterator[str]:
    for each in waivers:
        if each["state"] == "active":
            yield f"The policy waives the {each['check']} check through {each['expires']}."


def _scoring(tally: Tally) -> dict[str, Any]:
    if tally.scoring_fault is None:
        return {"trusted": True, "message": None}
    message = (
        f"The reference's scoring is not trusted, so replies are audited by probes: {tally.scoring_fault}."
    )
    return {"trusted": False, "message": message}
