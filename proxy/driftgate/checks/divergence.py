"""Where a greedy reply first leaves the reference's, how far apart are the two distributions?"""

import math

import numpy as np

from driftgate.checks.kl import OTHER_FLOOR
from driftgate.checks.result import ROUNDING, CheckResult
from driftgate.evidence import Evidence, Finding, Row
from driftgate.policy import DivergenceLimits

MAX_MASS = 1 + 1e-6


def check(evidence: Evidence, limits: DivergenceLimits) -> CheckResult:
    assert limits.max_kl is not None, "a policy cannot turn this check on without a bound"
    reference = evidence.reference
    if not evidence.decoding.greedy or evidence.decoding.steered:
        return CheckResult(left_out="the request was not plainly greedy")
    parted = np.flatnonzero(~(reference.served >= reference.best()))
    if not len(parted):
        return CheckResult({"diverged": 0})
    at = int(parted[0])
    lists = [top(scores.row(at), limits.top_k) for scores in (reference, evidence.candidate)]
    if any(len(row) != limits.top_k or max(row.values()) > 0 or _mass(row) > MAX_MASS for row in lists):
        return CheckResult(left_out=f"at the divergence, a list is not {limits.top_k} valid logprobs")
    kl, mass = bucketed_kl(*lists)
    if mass < limits.min_common_mass:
        return CheckResult(left_out=f"at the divergence, the lists share only {mass:.3f} of the mass")
    position = int(evidence.positions[at])
    finding = Finding("divergence", "KL at the first divergence", position, kl, limits.max_kl, (position,))
    return CheckResult(
        {"diverged": 1, "kl": kl, "common_mass": mass}, [finding] * (kl > limits.max_kl + ROUNDING)
    )


def top(row: Row, count: int) -> Row:
    return dict(sorted(row.items(), key=lambda entry: -entry[1])[:count])


def bucketed_kl(reference: Row, candidate: Row) -> tuple[float, float]:
    """One position's KL(reference ‖ candidate) with an OTHER bucket, and the lesser of the two common
    masses."""
    shared = reference.keys() & candidate.keys()
    p_mass, q_mass = (_mass({token: row[token] for token in shared}) for row in (reference, candidate))
    p_other, q_other = max(1 - p_mass, OTHER_FLOOR), max(1 - q_mass, OTHER_FLOOR)
    within = sum(math.exp(reference[token]) * (reference[token] - candidate[token]) for token in shared)
    return max(0.0, within + p_other * math.log(p_other / q_other)), min(p_mass, q_mass)


def _mass(row: Row) -> float:
    return math.fsum(map(math.exp, row.values()))
