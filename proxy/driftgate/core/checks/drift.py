"""How far apart are the two servers' logprobs for the served tokens?"""

from typing import Annotated

import numpy as np
from pydantic import Field

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.kl import MASKED_LOGPROB_FLOOR
from driftgate.core.checks.limits import Count, Limit, MeanLimits
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence, Floats


class DriftLimits(MeanLimits):
    max_mean_abs_logprob_diff: Limit
    max_window_abs_logprob_diff: Limit
    window_tokens: Count
    max_abs_logprob_diff: Limit
    logprob_floor: Annotated[float, Field(lt=0)]


def check(evidence: Evidence, limits: DriftLimits) -> CheckResult:
    if evidence.decoding.scale != 1:
        return CheckResult(left_out="the candidate scales its logprobs by the temperature")
    candidate = np.maximum(evidence.candidate.served, limits.logprob_floor)
    reference = np.maximum(evidence.reference.served + _raised_by_mask(evidence), limits.logprob_floor)
    scores = np.abs(candidate - reference)
    diffs = Series.of("drift", evidence, scores, limits.spare_fraction)
    if not len(diffs):
        return CheckResult(left_out="too few served tokens have a logprob from both servers")

    measures = {"positions": len(diffs), "mean": float(diffs.values.mean()), "max": float(diffs.values.max())}
    findings = [
        *diffs.mean_over("mean logprob difference", limits.max_mean_abs_logprob_diff, limits.slack_tokens),
        *diffs.any_over("logprob difference", limits.max_abs_logprob_diff),
    ]
    if len(diffs) >= limits.window_tokens:
        window = _worst_window(diffs, limits.window_tokens)
        measures["window"] = float(window.values.mean())
        measure = f"mean logprob difference over {limits.window_tokens} tokens"
        findings += window.mean_over(measure, limits.max_window_abs_logprob_diff)
    return CheckResult(measures, findings, scores)


def _raised_by_mask(evidence: Evidence) -> Floats:
    """Per row, how far renormalising over the allowed tokens raised the candidate's logprobs.

    Renormalising raises a row's logprobs equally, so the tokens that both servers list show by how much. A
    row is NaN if the grammar left no choice, or forced a token from the noisy tail.
    """
    masked, count = evidence.masked, len(evidence.positions)
    if not masked.any():
        return np.zeros(count)
    rows, log_p, log_q = evidence.shared()
    p_mass, q_mass = (np.bincount(rows, np.exp(each), count) for each in (log_p, log_q))
    had_choice = np.bincount(evidence.candidate.rows, minlength=count) > 1
    comparable = had_choice & (evidence.reference.served > MASKED_LOGPROB_FLOOR)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(masked, np.where(comparable, np.maximum(np.log(q_mass / p_mass), 0), np.nan), 0)


def _worst_window(diffs: Series, width: int) -> Series:
    running = np.concatenate(([0.0], np.cumsum(diffs.values)))
    start = int(np.argmax(running[width:] - running[:-width]))
    return diffs[start : start + width]


CHECK = Check("drift", DriftLimits, on_rows=check, needs=Fact.LOGPROBS)
