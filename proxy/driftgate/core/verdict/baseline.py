"""What a baseline, and the lack of a second server, mean for a verdict.

A baseline's replies can fail a run, as a slice of their own, and can hold a pass back. They are not traffic,
so they are no evidence for one.
"""

from collections import Counter
from collections.abc import Iterator

from driftgate.core.evidence import BASELINE
from driftgate.core.verdict.situation import ReasonEntry, Situation, reason
from driftgate.core.verdict.tally import Tally

_ALONE = "The candidate was its own reference, so its weights, their quantisation and its chat template were"


def baseline_obstacles(tally: Tally, situation: Situation) -> Iterator[ReasonEntry]:
    counts = Counter(tally.baseline.values())
    bad = counts["violation"] + counts["unjudged"]
    if bad > tally.policy.verdict.budget * counts.total():
        found = f"{counts['violation']:,} differ, and {counts['unjudged']:,} could not be compared"
        yield reason("baseline", f"Of {counts.total():,} prompts of the baseline, {found}.", name=BASELINE)
    elif situation.awaits_baseline or (counts and not counts["clean"]):
        yield reason("baseline", "The candidate has not yet been held against its baseline.", name=BASELINE)


def what_was_not_compared(tally: Tally) -> Iterator[str]:
    compared = sum(state != "unjudged" for state in tally.baseline.values())
    if tally.audited_itself:
        how = (
            f"compared only on {compared:,} prompts of the baseline"
            if compared
            else "not compared with anything"
        )
        yield f"{_ALONE} {how}. Its refusals, its default settings and its end tokens were taken on trust."
