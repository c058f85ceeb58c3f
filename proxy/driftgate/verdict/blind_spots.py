"""What a run's audits could not see. A pass repeats all of it."""

from collections.abc import Iterator

from driftgate.evidence import Reason
from driftgate.policy.traffic import kind_words
from driftgate.verdict.coverage import Coverage
from driftgate.verdict.tally import Tally

_BY_LEVEL = {
    "ids": "Token ids alone do not show drift, KL or the sampler, and only greedy replies can be clean.",
    "text": (
        "Text alone shows only the agreement of greedy replies: "
        "not drift, KL, the sampler, the prompt's tokens, decoding or stopping."
    ),
}
_WHY_CONTROLS = (
    "Asking for logprobs turns speculation and other fast paths off on some engines, "
    "and only controls take them."
)
_STAGES = {
    "prompt": "the making of the prompt",
    "model": "the later part of the reply",
    "pick": "the choice of each token, as opposed to its probability,",
    "delivery": "the step from the model's tokens to what the client got",
}
_NEUTRAL: dict[str, str] = {
    Reason.CLIENT_LEFT: "whose client left",
    Reason.CLIENT_ERROR: "that were bad or unauthorised",
    Reason.QUEUE_FULL: "that were shed",
}


def blind_spots(tally: Tally, coverage: Coverage) -> Iterator[str]:
    yield from (_BY_LEVEL[level] for level in sorted(tally.levels & _BY_LEVEL.keys()))
    judged, unjudged = tally.controls["judged"], tally.controls["unjudged"]
    if tally.levels - {"text"} and not judged:
        yield f"No untouched request (control) has been judged. {_WHY_CONTROLS}"
    elif judged and unjudged:
        yield (
            f"Only {judged:,} of {judged + unjudged:,} untouched requests (controls) could be judged, since "
            f"text alone shows only greedy replies. {_WHY_CONTROLS}"
        )
    for key, count in sorted(tally.unverified.items()):
        api, stage = key.split()
        yield f"In {count:,} clean {kind_words(f'api={api}')}, {_STAGES[stage]} could not be verified."
    for kind, count in coverage.breakdown.waived.items():
        yield f"The policy waives {kind_words(kind)}, and {count:,} of them were not judged."
    holding_back = coverage.holding_back
    for kind in coverage.telling(coverage.gaps):
        if kind not in holding_back:
            counts = coverage.breakdown.kinds[kind]
            yield f"{counts.unjudged.total():,} of {counts.requests:,} {kind_words(kind)} were not judged."
    if tally.policy.verdict.failures_tolerated and coverage.overall.failed:
        yield f"The policy tolerates failures. {coverage.failures()}"
    if tally.neutral:
        parts = [f"{count:,} {_NEUTRAL.get(why, why)}" for why, count in tally.neutral.most_common()]
        yield f"Sampled requests that count neither way: {', '.join(parts)}."
