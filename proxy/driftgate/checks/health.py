"""Are the candidate's own logprobs numbers at all?"""

from driftgate.checks.result import CheckResult
from driftgate.evidence import Finding, Served
from driftgate.policy import CheckLimits


def check(served: Served, limits: CheckLimits) -> CheckResult:
    count = len(served.non_finite)
    if not count and not any(served.rows):
        return CheckResult(left_out="the candidate gave no logprobs")
    return CheckResult({"non_finite": count}, [nan_finding(first, count) for first in served.non_finite[:1]])


def nan_finding(position: int, count: int) -> Finding:
    return Finding("health", "count of NaN logprobs", position, count, 0, gross=True)
