"""KL(reference ‖ candidate) over the tokens that both list, plus one OTHER bucket for the rest.

Merging tokens into a bucket can only lower KL, so this is a lower bound on the true value, whichever
tokens are listed. A low common mass weakens the bound, and is no fault.
"""

import numpy as np

from driftgate.checks.result import CheckResult, Series
from driftgate.evidence import Evidence, Floats
from driftgate.policy import KlLimits

OTHER_FLOOR = 1e-7

MASKED_LOGPROB_FLOOR = -10.0
"""Renormalising magnifies the noise of the far tail, so under a grammar such tokens are not compared."""


def check(evidence: Evidence, limits: KlLimits) -> CheckResult:
    count = len(evidence.positions)
    rows, log_p, log_q = evidence.shared()
    if evidence.decoding.masked:
        likely = log_p > MASKED_LOGPROB_FLOOR
        rows, log_p, log_q = rows[likely], log_p[likely], log_q[likely]

    def per_row(values: Floats) -> Floats:
        return np.bincount(rows, values, minlength=count).astype(np.float64)

    p_mass, q_mass = per_row(np.exp(log_p)), per_row(np.exp(log_q))
    within = per_row(np.exp(log_p) * (log_p - log_q))
    listed = np.bincount(rows, minlength=count)
    if evidence.decoding.masked:
        # A mask rescales every allowed token alike, so the two sides are compared given the shared set.
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.where((listed >= 2) & (q_mass > 0), within / p_mass + np.log(q_mass / p_mass), np.nan)
    else:
        p_other, q_other = np.maximum(1 - p_mass, OTHER_FLOOR), np.maximum(1 - q_mass, OTHER_FLOOR)
        scores = np.where(listed >= 1, within + p_other * np.log(p_other / q_other), np.nan)
    scores = np.maximum(scores, 0)

    series = Series.of("kl", evidence, scores, limits.spare_fraction)
    if not len(series):
        return CheckResult(left_out="the two servers list too few tokens in common")
    measures = {
        "positions": len(series),
        "mean": float(series.values.mean()),
        "max": float(series.values.max()),
        "first": float(series.values[0]),
        "common_mass": float(p_mass[~np.isnan(scores)].mean()),
    }
    return CheckResult(measures, series.mean_over("mean KL", limits.max_mean_kl, limits.slack_tokens), scores)
