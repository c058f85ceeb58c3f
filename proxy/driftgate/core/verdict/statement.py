"""Builds the verdict object, which `GET /verdict` and `--json` give, from a tally."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from driftgate.core.checks import CHECKS
from driftgate.core.evidence import BASELINE, CONTROL, SAMPLING_BETS
from driftgate.core.policy import CHECK_NAMES
from driftgate.core.verdict.bets import OverBudget
from driftgate.core.verdict.blind_spots import blind_spots
from driftgate.core.verdict.coverage import Coverage
from driftgate.core.verdict.diagnosis import suggestion
from driftgate.core.verdict.obstacles import clean_audits_needed, obstacles
from driftgate.core.verdict.situation import ReasonEntry, Situation, percent, reason
from driftgate.core.verdict.slices import ALL, DEPTHS, REPEATED, listing, words
from driftgate.core.verdict.surprise import WAYS, group_words
from driftgate.core.verdict.tally import Tally

MAX_SLICES_NAMED = 3
_NEARLY_ALL = 0.9

_TRIPPED = "The run failed and tripped the breaker. The ledger has lost the audits that showed why."


def statement(tally: Tally, situation: Situation) -> dict[str, Any]:
    rules = tally.policy.verdict
    coverage = Coverage(tally.as_audited.traffic, rules, situation)
    empty_slices = [name for name, test in tally.fail.slices.items() if not test.audits]
    unseen = {
        "slices": [name for name in empty_slices if name not in (ALL, REPEATED, CONTROL, BASELINE)],
        "checks": [
            check for check in CHECK_NAMES if not tally.applied[check] and not CHECKS[check].for_recordings
        ],
    }
    spots = [*situation.blind_spots, *blind_spots(tally, coverage)]
    waivers = tally.policy.waiver_states(situation.build, situation.now)
    if situation.why_undecided:
        verdict, reasons = "undecided", [reason("unsure", situation.why_undecided)]
    elif tally.fail.failed or situation.tripped:
        verdict, reasons = "fail", list(_failures(tally)) or [reason("tripped", _TRIPPED)]
    elif reasons := list(obstacles(tally, situation, coverage)):
        verdict = "undecided"
    else:
        active = [each for each in waivers if each["state"] == "active"]
        waived = ["The policy waives the {check} check through {expires}.".format(**each) for each in active]
        verdict, reasons = "pass", [_claim(tally, coverage, [*waived, *spots], unseen)]
    requests = tally.as_audited.requests
    bound = {"violation_rate": rules.budget, "confidence": 1 - rules.alpha}
    return {
        "verdict": verdict,
        "reasons": reasons,
        "audits": dict(tally.outcomes),
        "audits_needed": clean_audits_needed(tally, coverage) if verdict == "undecided" else 0,
        "bound": bound if verdict == "pass" else None,
        "coverage": round(coverage.overall.coverage, 4),
        "evidence": {"replies": tally.evidence, "against": tally.against, "repeats": tally.repeats},
        "requests": {
            "counted": requests.audits,
            "against": requests.against,
            "neutral": tally.neutral.total(),
            "waiting": len(tally.order.waiting),
        },
        "traffic": {
            kind: {
                "requests": counts.requests,
                "unjudged": counts.unjudged.total(),
                "failed": counts.failed.total(),
                "holds_back": kind in coverage.holding_back,
            }
            for kind, counts in coverage.kinds.items()
        },
        "controls": {name: tally.controls[name] for name in ("judged", "failed", "unjudged")},
        "surprise": {
            group: {
                "replies": test.replies,
                "tokens": round(test.tokens),
                "excess": round(test.mean, 4),
                "within": test.within,
            }
            for group, test in tally.surprise.items()
            if test.replies
        },
        "baseline": dict(Counter(tally.baseline.values())),
        "shared": dict(tally.shared.most_common()),
        "unaudited": dict(tally.unaudited.most_common()),
        "slices": {
            name: {"audits": test.audits, "violations": test.violations, "failed": test.shown_at is not None}
            for name, test in tally.fail.slices.items()
            if test.audits
        },
        "unseen": unseen,
        "blind_spots": spots,
        "suggestion": _suggestion(tally, reasons[0]) if verdict == "fail" and tally.fail.failed else None,
        "scoring": _trust(tally.scoring_fault, "scoring is not trusted, so replies are audited by probes"),
        "cache": _trust(tally.cache_fault, "cache is not trusted, so long prompts are audited cold"),
        "waivers": waivers,
    }


def _failures(tally: Tally) -> Iterator[ReasonEntry]:
    """The reasons for a fail, the most specific first.

    A failed slice is named only if the violations are concentrated in it, or if nothing else failed.
    """
    overall, gross = tally.fail.slices[ALL], tally.fail.gross
    failed = {name: test for name, test in tally.fail.slices.items() if test.shown_at is not None}
    worst_first = sorted(_with_one_depth(failed), key=lambda name: -failed[name].rate)
    names = [name for name in worst_first if _concentrated(failed[name], overall)][:MAX_SLICES_NAMED]
    names += [BASELINE] * (BASELINE in failed and BASELINE not in names)
    for name in names + [ALL] * (ALL in failed) or worst_first[:1]:
        yield _failure("over_budget", failed[name], name, "violations")
    if gross.shown_at is not None:
        yield _failure("gross", gross, ALL, "gross violations")
    for name in [name for name in _blamed(tally) if name not in names][:MAX_SLICES_NAMED]:
        yield _culprit(tally.fail.slices[name], name)
    if way := tally.sampler.shown:
        message = f"Over {tally.sampler.replies:,} sampled replies, tokens were drawn {SAMPLING_BETS[way]}."
        yield reason("sampler", message, "sampling", "sampled")
    for group, test in tally.surprise.items():
        if test.shown:
            found = f"In {test.replies:,} sampled replies to {group_words(group)}, "
            found += f"the tokens are {WAYS[test.shown]}."
            size = f"The excess surprise is {test.mean:.3f} nats a token, over {test.tokens:,.0f} tokens."
            yield reason(
                "surprise", f"{found} {size}", "surprise", CONTROL if group == CONTROL else "sampled"
            )


def _blamed(tally: Tally) -> Iterator[str]:
    """The slices of the replicas and models that a failure was traced to, if they differ from the rest."""
    slices = tally.fail.slices
    for culprits in tally.culprits.values():
        for name in culprits.named if not culprits.everybody else ():
            if name in slices and slices[name].violations and _concentrated(slices[name], slices[ALL]):
                yield name


def _suggestion(tally: Tally, first: ReasonEntry) -> str | None:
    """Suggests a cause from the slices in which violations are concentrated, whether or not they failed."""
    overall = tally.fail.slices[ALL]
    gathered = {
        name: test
        for name, test in tally.fail.slices.items()
        if test.violations > 1 and _concentrated(test, overall)
    }
    if first["slice"] == BASELINE:
        gathered[BASELINE] = tally.fail.slices[BASELINE]
    slices = sorted(gathered, key=lambda name: (name != first["slice"], -gathered[name].rate))
    at_first, overall_kl = tally.first_token_kl
    return suggestion(str(first["check"]), slices, first_token_sound=at_first < overall_kl / 20)


def _with_one_depth(tests: dict[str, OverBudget]) -> list[str]:
    """The names in `tests`, keeping one of the nested `DEPTHS`: the deepest with nearly all violations."""
    depths = [name for name in DEPTHS.values() if name in tests]
    most = max((tests[name].violations for name in depths), default=0)
    kept = [name for name in depths if tests[name].violations >= _NEARLY_ALL * most][-1:]
    return [name for name in tests if name in kept or name not in depths]


def _concentrated(test: OverBudget, overall: OverBudget) -> bool:
    """Whether the slice's violation rate is more than twice the rate in the rest of the traffic."""
    elsewhere = overall.audits - test.audits
    return elsewhere > 0 and (overall.violations - test.violations) / elsewhere < test.rate / 2


def _failure(code: str, test: OverBudget, name: str, what: str) -> ReasonEntry:
    check = test.checks.most_common(1)[0][0]
    counts = f"{test.violations:,} of {test.audits:,} audited {words(name)} are {what}"
    lately = "" if test.rate > test.budget else " Their overall share is lower, but they came in a burst."
    meaning = f"That shows a rate over the budget of {percent(test.budget)}.{lately}"
    return reason(code, f"{counts}, most often in the {check} check. {meaning}", check, name)


def _culprit(test: OverBudget, name: str) -> ReasonEntry:
    counts = f"{test.violations:,} of {test.audits:,} audited {words(name)} are violations"
    return reason(
        "culprit", f"{counts}, and the failure rests on them.", test.checks.most_common(1)[0][0], name
    )


def _claim(tally: Tally, coverage: Coverage, caveats: list[str], unseen: dict[str, list[str]]) -> ReasonEntry:
    """The reason for a pass. A rollout tool may show only this message, so it includes every caveat."""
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
        sentences.append(
            f"The reference scored {scored:,} of the clean replies' {tokens:,} tokens "
            f"({percent(scored / tokens)}), and the rate is that of faults which show there."
        )
    sentences += ["No rate is claimed for any one slice.", *caveats]
    lists = {"Slices": listing(unseen["slices"]), "Checks": ", ".join(unseen["checks"])}
    sentences += [f"{kind} not seen: {names}." for kind, names in lists.items() if names]
    return reason("within_budget", " ".join(sentences))


def _trust(fault: str | None, consequence: str) -> dict[str, Any]:
    return {"trusted": fault is None, "message": fault and f"The reference's {consequence}: {fault}."}
