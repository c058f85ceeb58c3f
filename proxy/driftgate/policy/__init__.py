"""Policies: which checks run, their limits, and what a violation does."""

from driftgate.policy.load import load_policy, stored_policy
from driftgate.policy.model import CHECK_NAMES, MeasuredNoise, Policy, Spread, VerdictRules, run_checks
from driftgate.policy.shipped import shipped_policies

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
