"""Which keys make up a policy's hash.

A changed hash starts a new run, and a new run has an untripped breaker. So an upgrade must leave every
policy's hash alone: a key that is not listed here counts only if the policy changes it from its default.
"""

from collections.abc import Collection
from typing import Any

from driftgate.core.policy.shipped import default_tables

_ALWAYS_HASHED = {
    "agreement": "action slack_tokens spare_fraction tie_nats max_rank min_prefix_agreement max_mean_gap",
    "drift": "action slack_tokens spare_fraction max_mean_abs_logprob_diff max_window_abs_logprob_diff "
    "window_tokens max_abs_logprob_diff logprob_floor",
    "kl": "action slack_tokens spare_fraction max_mean_kl",
    **dict.fromkeys(("prompt", "sampling", "text", "stop", "structure", "health"), "action"),
    "equality": "action atol rtol",
    "divergence": "action top_k min_common_mass max_kl",
    "reference": "max_self_diff confirming_probes screening_probes spot_check_rate recovery_audits",
    "verdict": "budget gross_budget gross_factor gross_nats alpha min_audits min_coverage "
    "max_candidate_error_rate recent_audits max_age_seconds",
}
"""The keys that are hashed even at their default value. Never add to them, and never change their defaults:
either would change the hashes of existing policies."""

_CORRECTED_MOE = {"spare_fraction": 0.05, "cap_nats": 0.05, "max_capped_mean_kl": 0.008}
"""The shipped `moe` policy's `[kl]` table. With exactly these values the last two keys are not hashed, so
that `moe` has the same hash as in stored runs that lack those keys."""


def in_hash_order(checks: Collection[str]) -> tuple[str, ...]:
    """The checks in a fixed order. The order of a policy's tables affects its hash, so it must not follow
    the order of `CHECKS`, which may change."""
    return *(name for name in _ALWAYS_HASHED if name in checks), *sorted(set(checks) - set(_ALWAYS_HASHED))


def unhashed_keys(tables: dict[str, Any]) -> dict[str, Any]:
    """What to leave out of the hash of a policy with these `tables`, in the form of pydantic's `exclude`."""
    left_out: dict[str, Any] = {"description": True, "noise": True}
    for name, defaults in default_tables().items():
        if isinstance(defaults, dict):
            unchanged = {key for key, value in defaults.items() if tables[name][key] == value}
            whole_table = name not in _ALWAYS_HASHED and unchanged == defaults.keys()
            left_out[name] = whole_table or unchanged - set(_ALWAYS_HASHED.get(name, "").split())
    if _CORRECTED_MOE.items() <= tables["kl"].items():
        left_out["kl"] |= {"cap_nats", "max_capped_mean_kl"}
    return left_out
