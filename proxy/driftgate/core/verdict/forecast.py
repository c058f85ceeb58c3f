"""How long an undecided run will take to reach a verdict, if its traffic goes on as it has lately."""

from typing import Any

from driftgate.core.verdict.fold import Fold
from driftgate.core.verdict.obstacles import audits_to_pass
from driftgate.core.verdict.slices import ALL

_NOT_CURED_BY_WAITING = {"unsure", "doubt", "unjudged_traffic", "coverage", "candidate_errors"}


def seconds_to_verdict(fold: Fold, stated: dict[str, Any], now: float) -> int | None:
    """0 for a decided run. None if the evidence is not growing, or if more like it would decide nothing."""
    if stated["verdict"] != "undecided":
        return 0
    tally, pace = fold.tally, fold.overview.pace
    if not pace or tally.evidence <= pace[0][1]:
        return None
    held_back = any(each["code"] in _NOT_CURED_BY_WAITING for each in stated["reasons"])
    to_pass = None if held_back else audits_to_pass(tally.as_audited)
    if to_pass is None:
        audits = tally.fail.slices[ALL].audits_to_show()
    else:
        audits = stated["audits_needed"] and max(to_pass, stated["audits_needed"])
    since, before = pace[0]
    return audits and round(audits * max(0, now - since) / (tally.evidence - before))
