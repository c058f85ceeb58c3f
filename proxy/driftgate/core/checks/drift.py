"""How far apart are the two servers' logprobs for the served tokens?"""

from typing import Annotated

import numpy as np
from pydantic import Field

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Count, Limit, MeanLimits
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence


class DriftLimits(MeanLimits):
    max_mean_abs_logprob_diff: Limit
    max_window_abs_logprob_diff: Limit
    window_tokens: Count
    max_abs_logprob_diff: Limit
    logprob_floor: Annotated[float, Field(lt=0)]


def check(evidence: Evidence, limits: DriftLimits) -> CheckResult:
    if evidence.decoding.masked:
        return CheckResult(left_out="the candidate renormalises its logprobs under a grammar")
    if evidence.decoding.scale != 1:
        return CheckResult(left_out="the candidate scales its logprobs by the temperature")
    candidate = np.maximum(evidence.candidate.served, limits.logprob_floor)
    reference = np.maximum(evidence.reference.served, limits.logprob_floor)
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


def _worst_window(diffs: Series, width: int) -> Series:
    running = np.concatenate(([0.0], np.cumsum(diffs.values)))
    start = int(np.argmax(running[width:] - running[:-width]))
    return diffs[start : start + width]


CHECK = Check("drift", DriftLimits, on_rows=check, needs=Fact.LOGPROBS)
