"""Everything that stands between a run and a pass."""

from collections import Counter
from collections.abc import Collection, Iterator

from driftgate.evidence import CONTROL, SAMPLED_PER_CONTROL
from driftgate.verdict.bets import audits_until
from driftgate.verdict.coverage import Coverage
from driftgate.verdict.passing import ControlResult, PassEvidence, UnderBudget, lapse_rule
from driftgate.verdict.situation import Explanation, Situation, percent, reason
from driftgate.verdict.slices import ALL
from driftgate.verdict.tally import Tally

_SAMPLER_ODDS = 2
"""Far less than it takes to fail. The odds against an honest sampler soon fall to almost nothing."""
_FLAGGED_CONTROLS, _FLAGGED_SHARE = 2, 0.25
_FEWEST_FOR_OVERDUE = 250
"""Overdue requests are held to the budget as a share of at least this many, so that one is not enough."""


def obstacles(tally: Tally, situation: Situation, coverage: Coverage) -> Iterator[Explanation]:
    rules = tally.policy.verdict
    if situation.doubt:
        yield reason("doubt", situation.doubt)
    if in_evidence := list(_in_evidence(tally, tally.as_audited, coverage)):
        yield from in_evidence
    elif any(_in_evidence(tally, tally.as_arrived, Coverage(tally.as_arrived.traffic, rules, situation))):
        yield reason("in_flight", _outrun(tally, situation))
    if situation.overdue > rules.budget * max(len(tally.order.waiting), _FEWEST_FOR_OVERDUE):
        yield reason(
            "in_flight",
            f"{situation.overdue:,} sampled requests have been open far longer than is usual. "
            "The candidate or the reference may be hanging.",
        )
    if (odds := tally.sampler.wealth) >= _SAMPLER_ODDS:
        message = f"The odds are {odds:,.0f} to 1 that tokens are not drawn as asked. More replies will tell."
        yield reason("sampler_in_doubt", message, "sampling", "sampled")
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


def clean_audits_needed(tally: Tally, coverage: Coverage) -> int | None:
    rules, needed = tally.policy.verdict, audits_until(tally.as_audited.proves_budget)
    after_gross = 0 if tally.since_gross is None else rules.recent_audits - tally.since_gross
    controls, more = tally.as_audited.controls.copy(), 0
    while _trouble_in(controls, rules.budget):
        controls.append("clean")
        more += SAMPLED_PER_CONTROL
    return None if needed is None else max(needed, after_gross, coverage.requests_needed(), more, 1)


def _in_evidence(tally: Tally, evidence: PassEvidence, coverage: Coverage) -> Iterator[Explanation]:
    rules = tally.policy.verdict
    yield from coverage.obstacles()
    if trouble := _trouble_in(evidence.controls, rules.budget):
        message = f"{trouble} Controls are relayed untouched, like most of the traffic."
        yield reason("controls", message, name=CONTROL)
    if not (evidence.replies.shown_overall() and evidence.requests.shown_overall()):
        yield reason("evidence", _more_evidence(tally, evidence, coverage))
    elif not evidence.proves_budget():
        count, window = lapse_rule(rules.budget, rules.recent_audits)
        message = (
            f"{count:,} of {window:,} recent audits were violations or failures, so the rate may have gone "
            f"over the budget of {percent(rules.budget)}. A pass needs {_to_pass(evidence)}."
        )
        yield reason("lapsed", message)


def _trouble_in(controls: Collection[ControlResult], budget: float) -> str | None:
    """Honest text may be flagged for being spelled with other tokens, so only many such flags count."""
    counts = Counter(controls)
    judged = counts["clean"] + counts["violation"]
    allowed = f"and a pass allows {percent(budget)}."
    if counts["violation"] > budget * judged:
        return f"{counts['violation']:,} of the last {judged:,} judged controls were violations, {allowed}"
    if counts["failed"] > budget * len(controls):
        return f"The candidate failed {counts['failed']:,} of the last {len(controls):,} controls, {allowed}"
    if counts["flagged"] > max(_FLAGGED_CONTROLS, _FLAGGED_SHARE * (judged + counts["flagged"])):
        return (
            f"{counts['flagged']:,} recent controls disagree with the reference, though their text alone "
            f"could not convict them, and {counts['clean']:,} agree."
        )
    return None


def _outrun(tally: Tally, situation: Situation) -> str:
    waiting, oldest = len(tally.order.waiting), tally.order.oldest_open
    if not waiting or oldest is None:
        return "In the order in which their requests arrived, the audits do not yet earn a pass."
    age = situation.now - oldest
    return (
        f"{waiting:,} audits wait for a request that arrived {age:,.0f} s ago, and whose audit has not "
        "ended. Evidence counts in order of arrival, so that quick replies cannot outrun slow ones."
    )


def _to_pass(evidence: PassEvidence) -> str:
    needed = audits_until(evidence.proves_budget)
    if needed is None:
        return "more audits than is practical"
    return f"about {needed:,} more clean audits of distinct replies"


def _more_evidence(tally: Tally, evidence: PassEvidence, coverage: Coverage) -> str:
    replies, requests = evidence.replies, evidence.requests
    if not replies.audits:
        return f"No reply has been checked against the reference. A pass needs {_to_pass(evidence)}."
    found = f"{replies.against:,} violating or unresolved" if replies.against else "all clean"
    sentences = [f"{replies.audits:,} distinct replies so far, {found}."]
    if requests.against > replies.against:
        sentences.append(
            f"With repeats and the candidate's own failures, {requests.against:,} of {requests.audits:,} "
            "requests count against a pass."
        )
        if coverage.overall.failed and not any(coverage.obstacles()):
            sentences.append(coverage.failures())
    elif tally.repeats:
        sentences.append(f"{tally.repeats:,} repeats added nothing.")
    sentences.append(f"A pass needs {_to_pass(evidence)}.")
    if requests.against:
        sentences.append(_outlook(tally, (replies, requests)))
    return " ".join(sentences)


def _outlook(tally: Tally, rates: tuple[UnderBudget, ...]) -> str:
    if to_pass := audits_until(
        lambda more: all(each.shown(more, each.against / each.audits) for each in rates)
    ):
        return f"At the present rate that takes about {to_pass:,} audits."
    if to_fail := tally.fail.slices[ALL].audits_to_show():
        return f"At the present rate it fails in about {to_fail:,} more."
    return "At the present rate it may never be decided."
