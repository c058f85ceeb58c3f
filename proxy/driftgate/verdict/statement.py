"""The verdict object: what a tally shows at one moment, in words that an operator can act on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from driftgate.evidence import SAMPLING_BETS
from driftgate.policy import CHECKS
from driftgate.verdict.bets import OverBudget, audits_until
from driftgate.verdict.diagnosis import suggestion
from driftgate.verdict.slices import ALL, REPEATED, words
from driftgate.verdict.tally import Tally

Reason = dict[str, str | None]

MAX_SLICES_NAMED = 3

BLIND_SPOTS = {
    "logprobs": "Asking for logprobs turns speculation off on some engines. That path is then not audited.",
    "ids": "Token ids alone do not show drift, KL or the sampler, and only greedy replies can be clean.",
    "text": (
        "Text alone shows only the agreement of greedy replies: "
        "not drift, KL, the sampler, the prompt's tokens, decoding or stopping."
    ),
}

_FOR_RECORDINGS = ("equality", "divergence")


@dataclass(frozen=True, slots=True)
class Situation:
    """What the records do not tell."""

    now: float
    build: tuple[str, ...] = ()
    """The names that the candidate's build goes by, for waivers."""
    unsure: str | None = None
    """Why the tally may not be about the server that is there now. Nothing is decided while this holds."""
    doubt: str | None = None
    """A lesser reason, which holds back only a pass."""


def statement(tally: Tally, situation: Situation) -> dict[str, Any]:
    rules = tally.policy.verdict
    unseen = {
        "slices": [
            name
            for name, test in tally.fail.slices.items()
            if not test.audits and name not in (ALL, REPEATED)
        ],
        "checks": [check for check in CHECKS if not tally.applied[check] and check not in _FOR_RECORDINGS],
    }
    if situation.unsure:
        verdict, reasons = "undecided", [reason("unsure", situation.unsure)]
    elif tally.fail.failed:
        verdict, reasons = "fail", list(_failures(tally))
    elif reasons := list(_obstacles(tally, situation)):
        verdict = "undecided"
    else:
        verdict, reasons = "pass", [_claim(tally, unseen)]
    return {
        "verdict": verdict,
        "reasons": reasons,
        "audits": dict(tally.outcomes),
        "audits_needed": _clean_audits_needed(tally) if verdict == "undecided" else 0,
        "bound": {"violation_rate": rules.budget, "confidence": 1 - rules.alpha}
        if verdict == "pass"
        else None,
        "coverage": round(tally.checked.share, 4),
        "evidence": {"replies": tally.evidence, "against": tally.against, "repeats": tally.repeats},
        "unaudited": dict(tally.unaudited.most_common()),
        "slices": {
            name: {"audits": test.audits, "violations": test.violations, "failed": test.shown_at is not None}
            for name, test in tally.fail.slices.items()
            if test.audits
        },
        "unseen": unseen,
        "blind_spots": [BLIND_SPOTS[level] for level in sorted(tally.levels)],
        "suggestion": _suggestion(tally, reasons[0]) if verdict == "fail" else None,
        "scoring": _scoring(tally),
        "waivers": tally.policy.waiver_states(situation.build, situation.now),
    }


def reason(code: str, message: str, check: str | None = None, name: str = ALL) -> Reason:
    return {"check": check, "slice": name, "message": message, "code": code}


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _failures(tally: Tally) -> Iterator[Reason]:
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


def _suggestion(tally: Tally, first: Reason) -> str:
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


def _failure(code: str, test: OverBudget, name: str, what: str) -> Reason:
    check = test.checks.most_common(1)[0][0]
    counts = f"{test.violations:,} of {test.audits:,} audited {words(name)} are {what}"
    lately = "" if test.rate > test.budget else " They came close together."
    message = (
        f"{counts}, led by the {check} check. That shows a rate over the budget of "
        f"{_percent(test.budget)}.{lately}"
    )
    return reason(code, message, check, name)


def _obstacles(tally: Tally, situation: Situation) -> Iterator[Reason]:
    """Everything that stands between the run and a pass."""
    rules, checked, failures = tally.policy.verdict, tally.checked, tally.candidate_failures
    if situation.doubt:
        yield reason("doubt", situation.doubt)
    if failures.share > rules.max_candidate_error_rate:
        yield reason(
            "candidate_errors",
            f"The candidate failed or broke off {failures.count:,} of the last {len(failures):,} sampled "
            "requests, "
            f"and a pass allows {_percent(rules.max_candidate_error_rate)}.",
        )
    if len(checked) and checked.share < rules.min_coverage:
        causes = ", ".join(f"{why} ({count:,})" for why, count in tally.unaudited.most_common(3))
        yield reason(
            "coverage",
            f"Only {checked.count:,} of the last {len(checked):,} sampled requests were checked, and a "
            "pass needs "
            f"{_percent(rules.min_coverage)}."
            + (f" The main causes in this run: {causes}." if causes else ""),
        )
    if not tally.proves_budget():
        yield reason("evidence", _more_evidence(tally))
    if tally.since_gross is not None and tally.since_gross < rules.recent_audits:
        wait = rules.recent_audits - tally.since_gross
        yield reason("recent_gross", f"A gross violation holds a pass back for {wait:,} more clean audits.")
    if tally.last_clean is not None and (age := situation.now - tally.last_clean) > rules.max_age_seconds:
        yield reason(
            "stale",
            f"The last clean audit is {age:,.0f} s old, and a pass needs one within "
            f"{rules.max_age_seconds:,g} s.",
        )
    for check in sorted(set(tally.waived) - set(tally.policy.waived(situation.build, situation.now))):
        yield reason(
            "waiver_expired", f"The evidence was gathered without {check}, whose waiver has ended.", check
        )


def _clean_audits_needed(tally: Tally) -> int | None:
    rules, needed = tally.policy.verdict, audits_until(tally.proves_budget)
    waits = (
        0 if tally.since_gross is None else rules.recent_audits - tally.since_gross,
        tally.checked.steps_until(True, lambda share: share >= rules.min_coverage),
        tally.candidate_failures.steps_until(False, lambda share: share <= rules.max_candidate_error_rate),
    )
    return None if needed is None else max(needed, *waits, 1)


def _more_evidence(tally: Tally) -> str:
    needed = audits_until(tally.proves_budget)
    to_pass = (
        f"about {needed:,} more clean audits of distinct replies"
        if needed
        else "more audits than is practical"
    )
    if not tally.evidence:
        return f"No reply has been checked against the reference. A pass needs {to_pass}."
    found = f"{tally.against:,} violating or unresolved" if tally.against else "all clean"
    repeats = f" {tally.repeats:,} repeats added nothing." if tally.repeats else ""
    message = f"{tally.evidence:,} distinct replies so far, {found}.{repeats} A pass needs {to_pass}."
    if not tally.against:
        return message
    if at_this_rate := audits_until(lambda more: tally.proves_budget(more, tally.against / tally.evidence)):
        return f"{message} At the present rate that takes about {at_this_rate:,} audits."
    if to_fail := tally.fail.slices[ALL].audits_to_show():
        return f"{message} At the present rate it fails in about {to_fail:,} more."
    return f"{message} At the present rate it may never be decided."


def _claim(tally: Tally, unseen: dict[str, list[str]]) -> Reason:
    rules = tally.policy.verdict
    message = (
        f"Among distinct replies, the violation rate is under {_percent(rules.budget)}, with "
        f"{_percent(1 - rules.alpha)} confidence: {tally.against:,} in {tally.evidence:,}, with "
        f"{_percent(tally.checked.share)} of recent sampled requests checked. No rate is claimed for any "
        "one slice."
    )
    if tally.repeats:
        audits = tally.outcomes["clean"] + tally.outcomes["violation"]
        message += f" Counting repeats, {tally.outcomes['violation']:,} of {audits:,} audits were violations."
    for kind, names in unseen.items():
        message += f" {kind.capitalize()} not seen: {', '.join(names)}." if names else ""
    return reason("within_budget", message)


def _scoring(tally: Tally) -> dict[str, Any]:
    if tally.scoring_fault is None:
        return {"trusted": True, "message": None}
    message = (
        f"The reference's scoring is not trusted, so replies are audited by probes: {tally.scoring_fault}."
    )
    return {"trusted": False, "message": message}
