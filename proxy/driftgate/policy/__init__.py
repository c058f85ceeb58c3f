"""Policies: which checks run, their limits, and what a violation does."""

from driftgate.policy.load import load_policy, stored_policy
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
    VerdictRules,
)
from driftgate.policy.shipped import shipped_policies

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
    "VerdictRules",
    "load_policy",
    "shipped_policies",
    "stored_policy",
]
