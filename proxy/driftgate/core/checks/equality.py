"""Are all the numbers that both servers give equal, within a tolerance?"""

import numpy as np

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Finite, Limits
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence


class EqualityLimits(Limits):
    atol: Finite
    rtol: Finite


def check(evidence: Evidence, limits: EqualityLimits) -> CheckResult:
    rows, reference, candidate = evidence.shared()
    if not len(rows):
        return CheckResult(left_out="the two servers list no token in common")
    difference = np.abs(candidate - reference)
    scores = np.full(len(evidence.positions), np.nan)
    np.fmax.at(scores, rows, difference / np.maximum(limits.atol + limits.rtol * np.abs(reference), 1e-300))
    measures = {
        "max_abs": float(difference.max()),
        "max_rel": float((difference / np.maximum(np.abs(reference), 1e-12)).max()),
        "max_tolerances": float(np.nanmax(scores)),
    }
    series = Series.of("equality", evidence, scores, spare_fraction=0)
    return CheckResult(measures, series.any_over("logprob difference, in tolerances,", 1), scores)


CHECK = Check("equality", EqualityLimits, on_rows=check, needs=Fact.LOGPROBS, for_recordings=True)
