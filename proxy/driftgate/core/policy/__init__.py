"""Policies: which checks run, their limits, and what a violation does."""

from driftgate.core.policy.load import load_policy, stored_policy
from driftgate.core.policy.model import CHECK_NAMES, MeasuredNoise, Policy, Spread, VerdictRules, run_checks
from driftgate.core.policy.shipped import shipped_policies

__all__ = [
    "CHECK_NAMES",
    "MeasuredNoise",
    "Policy",
    "Spread",
    "VerdictRules",
    "load_policy",
    "run_checks",
    "shipped_policies",
    "stored_policy",
]
