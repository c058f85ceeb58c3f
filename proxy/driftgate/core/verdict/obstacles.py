"""The reasons why a run that has not failed cannot pass yet, and how many audits it still needs."""

from collections import Counter
from collections.abc import Collection, Iterator

from driftgate.core.checks.surprise import CHECK as SURPRISE
from driftgate.core.evidence import CONTROL, SAMPLED_PER_CONTROL
from driftgate.core.verdict.baseline import one_server_obstacles
from driftgate.core.verdict.bets import audits_until, under_budget
from driftgate.core.verdict.coverage import NOTABLE_SHARE, Coverage
from driftgate.core.verdict.passing import ControlResult, PassEvidence, lapse_rule
from driftgate.core.verdict.situation import ReasonEntry, Situation, percent, reason
from driftgate.core.verdict.slices import ALL
from driftgate.core.verdict.surprise import group_words
from driftgate.core.verdict.tally import CONVERSATION_SHARE, Tally

_SAMPLER_ODDS = 2
"""These odds of a wrong sampler block a pass. A low bar is safe: an honest sampler's soon fall near 0."""
_SURPRISE_ODDS = 2
_MAX_FLAGGED_CONTROLS, _MAX_FLAGGED_SHARE = 2, 0.25
_FEWEST_FOR_OVERDUE = 250
"""The least denominator for the share of overdue requests, so that one slow request cannot block a pass."""


def obstacles(tally: Tally, situation: Situation, coverage: Coverage) -> Iterator[ReasonEntry]:
    rules = tally.policy.verdict
    if situation.why_no_pass:
        yield reason("doubt", situation.why_no_pass)
    if lacking := list(_shortfalls(tally, tally.as_audited, coverage)):
        yield from lacking
    elif any(_shortfalls(tally, tally.as_arrived, Coverage(tally.as_arrived.traffic, rules, situation))):
        yield reason("in_flight", _describe_wait(tally, situation))
    if situation.overdue > rules.budget * max(len(tally.order.waiting), _FEWEST_FOR_OVERDUE):
        message = f"{situation.overdue:,} sampled requests have been open far longer than is usual."
        yield reason("in_flight", f"{message} The candidate or the reference may be hanging.")
    yield from one_server_obstacles(tally, situation)
    if (odds := tally.sampler.wealth) >= _SAMPLER_ODDS:
        message = f"The odds are {odds:,.0f} to 1 that tokens are not drawn as asked. More replies will tell."
        yield reason("sampler_in_doubt", message, "sampling", "sampled")
    yield from _surprise_in_doubt(tally)
    if tally.since_gross is not None and tally.since_gross < rules.recent_audits:
        wait = rules.recent_audits - tally.since_gross
        yield reason("recent_gross", f"After a gross violation, a pass needs {wait:,} more clean audits.")
    if tally.last_clean is not None and (age := situation.now - tally.last_clean) > rules.max_age_seconds:
        needed = f"a pass needs one within {rules.max_age_seconds:,g} s"
        yield reason("stale", f"The last clean audit is {age:,.0f} s old, and {needed}.")
    for check in sorted(set(tally.waived) - set(tally.policy.waived(situation.build, situation.now))):
        message = f"The audits so far left out the {check} check, and its waiver has ended."
        yield reason("waiver_expired", message, check)


def _surprise_in_doubt(tally: Tally) -> Iterator[ReasonEntry]:
    """The reasons why the surprise tests hold a pass back.

    Replies that only `surprise` judged support a pass once their excess is shown to be within bounds. Until
    then they block it, unless they are few and the pass holds without them.
    """
    rules, limit = tally.policy.verdict, 2 * tally.policy.limits(SURPRISE).max_excess_nats
    unproven = sum(test.supporting for test in tally.surprise.values() if not test.within)
    can_spare = unproven <= NOTABLE_SHARE * tally.evidence and under_budget(
        tally.evidence - unproven, tally.against, rules.budget, rules.alpha
    )
    for group, test in tally.surprise.items():
        found = f"Over {test.tokens:,.0f} tokens of replies to {group_words(group)}, "
        found += f"the excess surprise is {test.mean:.3f} nats"
        if test.odds >= _SURPRISE_ODDS:
            message = (
                f"{found}. The odds are {test.odds:,.0f} to 1 that the reference would not draw such tokens."
            )
            yield reason("surprise_in_doubt", message, "surprise", "sampled")
        elif test.supporting and not (test.within or can_spare):
            needed = test.tokens_needed()
            pace = f"That takes about {needed:,} more tokens." if needed else "More replies will tell."
            message = f"{found}. They support a pass once it is shown to be within {limit:g}. {pace}"
            yield reason("surprise_unproven", message, "surprise", "sampled")


def clean_audits_needed(tally: Tally, coverage: Coverage) -> int | None:
    rules, needed = tally.policy.verdict, audits_until(tally.as_audited.proves_budget)
    after_gross = 0 if tally.since_gross is None else rules.recent_audits - tally.since_gross
    controls, more = tally.as_audited.controls.copy(), 0
    while _control_problem(controls, rules.budget):
        controls.append("clean")
        more += SAMPLED_PER_CONTROL
    return None if needed is None else max(needed, after_gross, coverage.requests_needed(), more, 1)


def _shortfalls(tally: Tally, evidence: PassEvidence, coverage: Coverage) -> Iterator[ReasonEntry]:
    rules = tally.policy.verdict
    yield from coverage.obstacles()
    if trouble := _control_problem(evidence.controls, rules.budget):
        message = f"{trouble} Controls are requests that are relayed untouched, like most of the traffic."
        yield reason("controls", message, name=CONTROL)
    if not (evidence.replies.shown_overall() and evidence.requests.shown_overall()):
        yield reason("evidence", _describe_evidence(tally, evidence, coverage))
    elif not evidence.proves_budget():
        count, window = lapse_rule(rules.budget, rules.recent_audits)
        message = (
            f"{count:,} of {window:,} recent audits were violations or failures, so the rate may have gone "
            f"over the budget of {percent(rules.budget)}. A pass needs {_audits_wanted(evidence)}."
        )
        yield reason("lapsed", message)


def _control_problem(controls: Collection[ControlResult], budget: float) -> str | None:
    """Says why the recent controls block a pass, or returns None if they do not.

    A control's tokens are guessed from its text. A wrong guess can flag an honest reply, so allow a few.
    """
    counts = Counter(controls)
    judged = counts["clean"] + counts["violation"]
    allowed = f"and a pass allows {percent(budget)}."
    if counts["violation"] > budget * judged:
        return f"{counts['violation']:,} of the last {judged:,} judged controls were violations, {allowed}"
    if counts["failed"] > budget * len(controls):
        return f"The candidate failed {counts['failed']:,} of the last {len(controls):,} controls, {allowed}"
    if counts["flagged"] > max(_MAX_FLAGGED_CONTROLS, _MAX_FLAGGED_SHARE * (judged + counts["flagged"])):
        return (
            f"{counts['flagged']:,} recent controls disagree with the reference, though their text alone "
            f"cannot prove a violation, and {counts['clean']:,} agree."
        )
    return None


def _describe_wait(tally: Tally, situation: Situation) -> str:
    waiting, oldest = len(tally.order.waiting), tally.order.oldest_open
    if not waiting or oldest is None:
        return "In the order in which their requests arrived, the audits are not yet enough for a pass."
    age = situation.now - oldest
    return (
        f"{waiting:,} audits wait for a request that arrived {age:,.0f} s ago, and whose audit has not "
        "ended. Audits count in order of arrival, so that a pass cannot rest on the quick replies alone."
    )


def _audits_wanted(evidence: PassEvidence) -> str:
    needed = audits_until(evidence.proves_budget)
    if needed is None:
        return "more audits than is practical"
    return f"about {needed:,} more clean audits of distinct replies"


def _describe_evidence(tally: Tally, evidence: PassEvidence, coverage: Coverage) -> str:
    replies, requests = evidence.replies, evidence.requests
    if not replies.audits:
        return f"No reply has been checked against the reference. A pass needs {_audits_wanted(evidence)}."
    found = f"{replies.against:,} violating or unresolved" if replies.against else "all clean"
    sentences = [f"{replies.audits:,} distinct replies so far, {found}."]
    if requests.against > replies.against:
        sentences.append(
            f"With repeats and the candidate's own failures, {requests.against:,} of {requests.audits:,} "
            "requests count against a pass."
        )
        if coverage.overall.failed and not any(coverage.obstacles()):
            sentences.append(coverage.describe_failures())
    elif tally.repeats:
        sentences.append(f"{tally.repeats:,} repeated replies added no evidence.")
    if tally.steps_over_share:
        sentences.append(
            f"{tally.steps_over_share:,} steps of long conversations added no evidence, since one "
            f"conversation may give only {percent(CONVERSATION_SHARE)} of it."
        )
    sentences.append(f"A pass needs {_audits_wanted(evidence)}.")
    if requests.against:
        sentences.append(_forecast(tally, evidence))
    return " ".join(sentences)


def _forecast(tally: Tally, evidence: PassEvidence) -> str:
    if to_pass := audits_to_pass(evidence):
        return f"At the present rate that takes about {to_pass:,} audits."
    if to_fail := tally.fail.slices[ALL].audits_to_show():
        return f"At the present rate the run fails in about {to_fail:,} more audit{'s' * (to_fail > 1)}."
    return "At the present rate the run may never be decided."


def audits_to_pass(evidence: PassEvidence) -> int | None:
    """How many more audits a pass takes if bad ones keep coming at the rate so far. None if impractical."""
    rates = evidence.replies, evidence.requests
    return audits_until(lambda more: all(each.shown(more, each.against / each.audits) for each in rates))
