"""Checks: pure functions from evidence and limits to measures and findings.

A new check is one file, one table in the policy, and one line here.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from driftgate.checks import agreement, divergence, drift, equality, health, kl
from driftgate.checks.result import CheckResult
from driftgate.evidence import Evidence, Served
from driftgate.policy import Policy

__all__ = ["CANDIDATE_CHECKS", "REFERENCE_CHECKS", "CheckResult", "run_checks"]

CANDIDATE_CHECKS: Mapping[str, Callable[[Served, Any], CheckResult]] = {
    "health": health.check,
}
"""These need only what the candidate reported, so their findings need no probe."""

REFERENCE_CHECKS: Mapping[str, Callable[[Evidence, Any], CheckResult]] = {
    "kl": kl.check,
    "drift": drift.check,
    "agreement": agreement.check,
    "equality": equality.check,
    "divergence": divergence.check,
}

Subject = TypeVar("Subject")


def run_checks(
    checks: Mapping[str, Callable[[Subject, Any], CheckResult]], subject: Subject, policy: Policy
) -> dict[str, CheckResult]:
    return {
        name: check(subject, getattr(policy, name))
        for name, check in checks.items()
        if policy.action(name) != "off"
    }
