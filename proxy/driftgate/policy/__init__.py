"""Policies: which checks run, their limits, and what a violation does."""

from driftgate.policy.load import load_policy, shipped_policies
from driftgate.policy.model import (
    CHECKS,
    AgreementLimits,
    CheckLimits,
    DivergenceLimits,
    DriftLimits,
    EqualityLimits,
    KlLimits,
    MeasuredNoise,
    Policy,
    Spread,
)

__all__ = [
    "CHECKS",
    "AgreementLimits",
    "CheckLimits",
    "DivergenceLimits",
    "DriftLimits",
    "EqualityLimits",
    "KlLimits",
    "MeasuredNoise",
    "Policy",
    "Spread",
    "load_policy",
    "shipped_policies",
]
