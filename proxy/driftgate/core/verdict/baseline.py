"""What a baseline, and the lack of a second server, mean for a verdict.

A baseline's replies can fail a run, as a slice of their own, and can hold a pass back. They are not real
traffic, so they never count as evidence for a pass.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from driftgate.core.evidence import BASELINE
from driftgate.core.verdict.situation import ReasonEntry, Situation, reason
from driftgate.core.verdict.tally import Tally

_ALONE = "The candidate was its own reference, so its weights, their quantisation and its chat template were"
_LEFT_OUT = "A prompt is left out if the candidate lacks its model (see --model-map), or room for it."


def one_server_obstacles(tally: Tally, situation: Situation) -> Iterator[ReasonEntry]:
    counts, wait = Counter(tally.baseline.values()), tally.policy.reference.recovery_audits
    found = f"{counts['violation']:,} differ, and {counts['unjudged']:,} could not be compared"
    if _some_kind_is_over_budget(tally):
        yield reason("baseline", f"Of {counts.total():,} prompts of the baseline, {found}.", name=BASELINE)
    elif situation.has_baseline and not tally.baseline_rounds:
        yield reason("baseline", "The candidate has not yet been compared with its baseline.", name=BASELINE)
    elif situation.has_baseline and not counts["clean"]:
        message = f"No logprobs of the baseline could be compared. {_LEFT_OUT}"
        yield reason("baseline", message, name=BASELINE)
    if tally.since_contradiction is not None and tally.since_contradiction < wait:
        fault = tally.scoring_fault or tally.cache_fault or "it has lately contradicted itself"
        yield reason("self_contradiction", f"The candidate is its own reference, and {fault}.")


def _some_kind_is_over_budget(tally: Tally) -> bool:
    """Holds each kind of baseline prompt to the budget separately, so a clean kind cannot hide a bad one."""
    kinds: dict[str, list[bool]] = defaultdict(list)
    for name, state in tally.baseline.items():
        if state != "left_out":
            kinds[name.partition("/")[0]].append(state in ("violation", "unjudged"))
    return any(sum(bad) > tally.policy.verdict.budget * len(bad) for bad in kinds.values())


def what_was_not_compared(tally: Tally) -> Iterator[str]:
    counts = Counter(tally.baseline.values())
    compared = counts.total() - counts["unjudged"] - counts["left_out"]
    if tally.audited_itself:
        how = (
            f"compared only on {compared:,} prompts of the baseline"
            if compared
            else "not compared with anything"
        )
        yield f"{_ALONE} {how}. Its refusals, its default settings and its end tokens were taken on trust."
    if counts["violation"] or counts["left_out"]:
        found = f"{counts['violation']:,} differ and {counts['left_out']:,} were left out"
        yield f"Of the baseline's prompts, {found}."
