"""Where a greedy reply first leaves the reference's, how far apart are the two distributions?"""

from typing import Self

import numpy as np
from pydantic import model_validator

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.kl import bucketed_kl
from driftgate.core.checks.limits import Count, Finite, Fraction, Limits
from driftgate.core.checks.result import ROUNDING, CheckResult
from driftgate.core.evidence import Evidence, Finding, mass, top

MAX_MASS = 1 + 1e-6


class DivergenceLimits(Limits):
    top_k: Count
    min_common_mass: Fraction
    max_kl: Finite | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.action != "off" and self.max_kl is None:
            raise ValueError("max_kl has no default. State it in a policy file, or give compare --max-kl.")
        return self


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
    if any(len(row) != limits.top_k or max(row.values()) > 0 or mass(row) > MAX_MASS for row in lists):
        return CheckResult(left_out=f"at the divergence, a list is not {limits.top_k} valid logprobs")
    kl, common = bucketed_kl(*lists)
    if common < limits.min_common_mass:
        return CheckResult(left_out=f"at the divergence, the lists share only {common:.3f} of the mass")
    position = int(evidence.positions[at])
    finding = Finding("divergence", "KL at the first divergence", position, kl, limits.max_kl, (position,))
    return CheckResult(
        {"diverged": 1, "kl": kl, "common_mass": common}, [finding] * (kl > limits.max_kl + ROUNDING)
    )


CHECK = Check(
    "divergence", DivergenceLimits, on_rows=check, needs=Fact.GREEDY | Fact.LOGPROBS, for_recordings=True
)
