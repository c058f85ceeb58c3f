"""Is each greedy token the reference's best, or as good as tied with it?"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.kl import MASKED_LOGPROB_FLOOR
from driftgate.core.checks.limits import Fraction, Limit, MeanLimits
from driftgate.core.checks.result import ROUNDING, CheckResult, Series
from driftgate.core.evidence import Evidence, Floats, Scores


class AgreementLimits(MeanLimits):
    tie_nats: Limit
    max_rank: Annotated[int, Field(ge=1, le=20)]
    min_prefix_agreement: Fraction
    max_mean_gap: Limit


def check(evidence: Evidence, limits: AgreementLimits) -> CheckResult:
    if not evidence.decoding.greedy:
        return CheckResult(left_out="the request was not greedy")
    if evidence.decoding.steered:
        return CheckResult(left_out="a setting with no known bound may have picked the tokens")
    reference, judged = _rivals(evidence)
    scores = np.where(judged, reference.best() - reference.served, np.nan)
    gaps = Series.of("agreement", evidence, scores, limits.spare_fraction)
    if not len(gaps):
        return CheckResult(left_out="too few of the freely picked tokens were scored")

    better = reference.logprobs > reference.served[reference.rows]
    ranks = 1 + np.bincount(reference.rows[better], minlength=len(scores))
    unlisted = np.isin(gaps.positions, evidence.positions[ranks > limits.max_rank])
    disagree = gaps.positions[(gaps.values > limits.tie_nats + ROUNDING) | unlisted]
    flipped = scores > 0
    measures = {
        "positions": len(gaps),
        "prefix_agreement": int(disagree[0]) / len(evidence.token_ids) if len(disagree) else 1.0,
        "top1_rate": float(np.mean(gaps.values == 0)),
        "mean_gap": float(gaps.values.mean()),
        "max_gap": float(gaps.values.max()),
    }
    for at, margin in zip(evidence.positions[flipped][:16], _margins(reference)[flipped], strict=False):
        measures[f"margin_at_{at}"] = float(margin)

    binding = gaps.positions / len(evidence.token_ids) < limits.min_prefix_agreement
    findings = gaps[binding].any_over("gap to the reference's best token", limits.tie_nats)
    outside = f"gap of a token outside the reference's top {limits.max_rank}"
    findings = findings or gaps[binding & unlisted].any_over(outside, 0)
    findings += gaps.mean_over(
        "mean gap to the reference's best token", limits.max_mean_gap, limits.slack_tokens
    )
    return CheckResult(measures, findings, scores)


def _rivals(evidence: Evidence) -> tuple[Scores, NDArray[np.bool_]]:
    """The reference's scores for the tokens that could have been picked, and the rows that can be judged.

    Under a grammar, a candidate that renormalises its logprobs lists only the allowed tokens, so only those
    are kept. Raw logprobs do not show what the grammar allowed, so such a row is judged only if the candidate
    picked its own best token.
    """
    reference, candidate, count = evidence.reference, evidence.candidate, len(evidence.positions)
    if evidence.steered_from is None:
        return reference, np.ones(count, dtype=np.bool_)
    free, masked = evidence.positions < evidence.steered_from, evidence.masked
    listed = np.isin(reference.rows << 32 | reference.ids, candidate.rows << 32 | candidate.ids)
    kept = (free | ~masked)[reference.rows] | listed
    rivals = Scores(reference.served, reference.rows[kept], reference.ids[kept], reference.logprobs[kept])
    had_choice = np.bincount(candidate.rows, minlength=count) > 1
    unforced = (candidate.served >= candidate.best()) | evidence.rows_show_grammar
    comparable = unforced & (rivals.best() > MASKED_LOGPROB_FLOOR)
    return rivals, free | (had_choice & comparable)


def _margins(reference: Scores) -> Floats:
    """Per row, the reference's best logprob minus its second best. A small margin is a near tie."""
    ranked = reference.logprobs[np.lexsort((-reference.logprobs, reference.rows))]
    first = np.searchsorted(reference.rows, np.arange(len(reference.served)))
    if not len(ranked):
        return np.zeros(len(first))
    margins: Floats = ranked.take(first, mode="clip") - ranked.take(first + 1, mode="clip")
    return margins


CHECK = Check("agreement", AgreementLimits, on_rows=check, needs=Fact.GREEDY, judges_picks=True)
