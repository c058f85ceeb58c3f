"""Checks: pure functions from evidence and limits to measures and findings.

A new check is one file, one table in the policy, and one line here.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from driftgate.checks import (
    agreement,
    divergence,
    drift,
    equality,
    health,
    kl,
    prompt,
    sampling,
    stop,
    structure,
    text,
)
from driftgate.checks.result import CheckResult
from driftgate.evidence import Evidence, Transcript
from driftgate.policy import Policy

__all__ = [
    "NUMERIC_CHECKS",
    "PICK_CHECKS",
    "REFERENCE_CHECKS",
    "TRANSCRIPT_CHECKS",
    "CheckResult",
    "run_checks",
]

TRANSCRIPT_CHECKS: Mapping[str, Callable[[Transcript, Any], CheckResult]] = {
    "health": health.check,
    "prompt": prompt.check,
    "stop": stop.check,
    "structure": structure.check,
    "text": text.check,
    "sampling": sampling.check,
}
"""These do not rest on the reference's logprobs, so their findings need no probe."""

NUMERIC_CHECKS: Mapping[str, Callable[[Evidence, Any], CheckResult]] = {
    "kl": kl.check,
    "drift": drift.check,
    "agreement": agreement.check,
    "equality": equality.check,
    "divergence": divergence.check,
}
"""A reply is clean only if one of these applied."""

REFERENCE_CHECKS = {**NUMERIC_CHECKS, "health": health.check_loop}

PICK_CHECKS = {name: REFERENCE_CHECKS[name] for name in ("agreement", "health")}

Subject = TypeVar("Subject")


def run_checks(
    checks: Mapping[str, Callable[[Subject, Any], CheckResult]], subject: Subject, policy: Policy
) -> dict[str, CheckResult]:
    return {
        name: check(subject, getattr(policy, name))
        for name, check in checks.items()
        if policy.action(name) != "off"
    }
