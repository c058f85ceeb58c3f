"""KL(reference ‖ candidate) over the tokens that both list, plus one OTHER bucket for the rest.

Merging tokens into a bucket can only lower KL, so this is a lower bound on the true value, whichever
tokens are listed. If the shared tokens hold little probability, the bound is weak, but that is no fault.
"""

import math

import numpy as np

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limit, MeanLimits
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence, Floats, Ints, Row, mass

OTHER_FLOOR = 1e-7

MASKED_LOGPROB_FLOOR = -10.0
"""Under a grammar, rarer tokens than this are not compared: renormalising magnifies their noise."""


class KlLimits(MeanLimits):
    max_mean_kl: Limit
    cap_nats: Limit
    max_capped_mean_kl: Limit


def check(evidence: Evidence, limits: KlLimits) -> CheckResult:
    count = len(evidence.positions)
    rows, log_p, log_q = evidence.shared()
    scale = evidence.decoding.scale
    relative = evidence.masked | (scale != 1)
    kept = ~relative[rows] | (log_p > MASKED_LOGPROB_FLOOR)
    rows, log_p, log_q = rows[kept], log_p[kept], log_q[kept]
    log_q = log_q * (scale or _fitted_scale(rows, log_p, log_q))

    def per_row(values: Floats) -> Floats:
        return np.bincount(rows, values, minlength=count).astype(np.float64)

    p_mass, q_mass = per_row(np.exp(log_p)), per_row(np.exp(log_q))
    within = per_row(np.exp(log_p) * (log_p - log_q))
    listed = np.bincount(rows, minlength=count)
    # Renormalising shifts a row's logprobs equally. Conditioning both sides on the shared tokens cancels it.
    with np.errstate(divide="ignore", invalid="ignore"):
        given_shared = np.where(
            (listed >= 2) & (q_mass > 0), within / p_mass + np.log(q_mass / p_mass), np.nan
        )
    p_other, q_other = np.maximum(1 - p_mass, OTHER_FLOOR), np.maximum(1 - q_mass, OTHER_FLOOR)
    with_other = np.where(listed >= 1, within + p_other * np.log(p_other / q_other), np.nan)
    scores = np.maximum(np.where(relative, given_shared, with_other), 0)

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
    findings = series.mean_over("mean KL", limits.max_mean_kl, limits.slack_tokens)
    if limits.cap_nats < math.inf:
        # Rare outliers of any size add little to this mean, and a shift at many positions still shows.
        capped = Series.of("kl", evidence, np.minimum(scores, limits.cap_nats), spare_fraction=0)
        measures["capped"] = float(capped.values.mean())
        findings += capped.mean_over("mean capped KL", limits.max_capped_mean_kl, limits.slack_tokens)
    return CheckResult(measures, findings, scores)


def _fitted_scale(rows: Ints, log_p: Floats, log_q: Floats) -> float:
    """Estimates the temperature by which the candidate scaled its logprobs, by least squares.

    Each row is centred first, since only the differences within a row scale with the temperature.
    """
    sizes = np.bincount(rows)[rows]
    p, q = (values - np.bincount(rows, values)[rows] / sizes for values in (log_p, log_q))
    return max(float(p @ q / (q @ q)), 0.01) if q.any() else 1.0


def bucketed_kl(reference: Row, candidate: Row) -> tuple[float, float]:
    """The KL at one position, and the smaller of the two servers' masses on their shared tokens."""
    shared = reference.keys() & candidate.keys()
    p_mass, q_mass = (mass({token: row[token] for token in shared}) for row in (reference, candidate))
    p_other, q_other = max(1 - p_mass, OTHER_FLOOR), max(1 - q_mass, OTHER_FLOOR)
    within = sum(math.exp(reference[token]) * (reference[token] - candidate[token]) for token in shared)
    return max(0.0, within + p_other * math.log(p_other / q_other)), min(p_mass, q_mass)


CHECK = Check("kl", KlLimits, on_rows=check, needs=Fact.LOGPROBS)
