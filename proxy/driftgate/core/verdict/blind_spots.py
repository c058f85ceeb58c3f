"""Sentences that say what a run's audits could not see. The message of a pass includes them all."""

from collections.abc import Iterator

from driftgate.core.evidence import Reason
from driftgate.core.policy.traffic import kind_words
from driftgate.core.verdict.baseline import what_was_not_compared
from driftgate.core.verdict.coverage import Coverage
from driftgate.core.verdict.tally import SHARED, Tally

_BY_EVIDENCE_LEVEL = {
    "ids": "Token ids alone do not show drift or KL, so they miss milder faults than logprobs do.",
    "text": (
        "Text alone shows the agreement of greedy replies and the surprise of sampled ones: "
        "not drift, KL, the prompt's tokens, decoding or stopping."
    ),
}
_WHY_CONTROLS = (
    "Some engines turn off speculative decoding and other fast paths when asked for logprobs, "
    "so only controls test those paths."
)
_STAGES = {
    "prompt": "the step from the request to the prompt's tokens",
    "model": "the later part of the reply",
    "pick": "the choice of each token, as opposed to its probability,",
    "delivery": "the step from the model's tokens to what the client got",
}
_NEUTRAL: dict[str, str] = {
    Reason.CLIENT_LEFT: "whose client left",
    Reason.CLIENT_ERROR: "that were bad or unauthorised",
    Reason.QUEUE_FULL: "that were dropped because the audit queue was full",
    Reason.THROTTLED: "that were dropped to keep to --reference-tokens-per-second",
    SHARED: "whose only fault is shared with the reference",
}


def blind_spots(tally: Tally, coverage: Coverage) -> Iterator[str]:
    yield from what_was_not_compared(tally)
    if tally.drilled:
        yield "This is about the drill's own requests. Your traffic may meet faults that they do not."
    yield from (_BY_EVIDENCE_LEVEL[level] for level in sorted(tally.levels & _BY_EVIDENCE_LEVEL.keys()))
    judged, unjudged = tally.controls["judged"], tally.controls["unjudged"]
    if tally.levels - {"text"} and not judged:
        yield f"No untouched request (control) has been judged. {_WHY_CONTROLS}"
    elif judged and unjudged:
        yield (
            f"Only {judged:,} of {judged + unjudged:,} untouched requests (controls) could be judged "
            f"from their text. {_WHY_CONTROLS}"
        )
    for key, count in sorted(tally.unverified.items()):
        api, stage = key.split()
        yield f"In {count:,} clean {kind_words(f'api={api}')}, {_STAGES[stage]} could not be verified."
    if "tools" in coverage.kinds and any(key.endswith(" prompt") for key in tally.unverified):
        yield "Engines render tools differently, so between two engines a wrong list of tools is not seen."
    for kind, count in coverage.waived.items():
        yield f"The policy waives {kind_words(kind)}, and {count:,} of them were not judged."
    for kind in coverage.worth_naming(coverage.mostly_unjudged):
        if kind not in coverage.holding_back:
            counts = coverage.kinds[kind]
            yield f"{counts.unjudged.total():,} of {counts.requests:,} {kind_words(kind)} were not judged."
    if tally.policy.verdict.failures_tolerated and coverage.overall.failed:
        yield f"The policy tolerates failed requests. {coverage.describe_failures()}"
    if tally.shared:
        faults = ", ".join(f"{count:,} {what}" for what, count in tally.shared.most_common())
        yield f"These faults are shared with the reference, and do not count against the candidate: {faults}."
    if tally.neutral:
        parts = [f"{count:,} {_NEUTRAL.get(why, why)}" for why, count in tally.neutral.most_common()]
        yield f"Sampled requests that count neither for nor against a pass: {', '.join(parts)}."
