"""Are the candidate's logprobs valid probabilities? Has its reply collapsed into a loop?"""

from dataclasses import replace

import numpy as np

from driftgate.core.checks.base import Check
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult, Series
from driftgate.core.evidence import Evidence, Finding, Transcript, mass

MAX_MASS = 1.05
"""Leaves room for logprobs that were rounded to 16 bits."""

LOOP_TOKENS = 12
LONGEST_PERIOD = 4
LOOP_NATS = 25.0
"""A loop is a finding if an honest sampler would enter it with a chance below exp(-LOOP_NATS)."""


def check(transcript: Transcript, limits: Limits) -> CheckResult:
    served = transcript.served
    if not served.non_finite and not any(served.rows):
        return CheckResult(left_out="the candidate gave no logprobs")
    heavy = [at for at, row in enumerate(served.rows) if mass(row) > MAX_MASS]
    findings = [nan_finding(first, len(served.non_finite)) for first in served.non_finite[:1]]
    for what, positions, fault in (
        ("logprobs given for another token", served.misaligned, "belong to another token than was served"),
        ("rows whose mass is over 1", heavy, "add up to a probability of more than 1"),
    ):
        if positions:
            why = f"the logprobs at position {positions[0]} {fault} ({len(positions)} such in all)"
            findings.append(Finding.counted("health", what, positions[0], why, len(positions)))
    return CheckResult(
        {"non_finite": len(served.non_finite), "misaligned": len(served.misaligned), "over_mass": len(heavy)},
        findings,
    )


def nan_finding(position: int, count: int) -> Finding:
    why = f"the candidate gave NaN for a logprob at position {position} ({count} such in all)"
    return replace(Finding.counted("health", "NaN logprobs", position, why, count), gross=True)


def check_loop(evidence: Evidence, limits: Limits) -> CheckResult:
    """Is the reply's final loop one that an honest sampler would almost never enter?

    A token that is `gap` nats behind the best is drawn with a chance of at most exp(-gap / temperature). A
    reference that is fed a loop soon predicts it, so the gaps are summed from the loop's start.
    """
    temperature = evidence.decoding.temperature
    start = loop_start(evidence.token_ids)
    if start is None or not temperature or evidence.decoding.steered or evidence.steered_from is not None:
        return CheckResult(left_out="no loop was drawn by a plain sampler")
    scores = np.where(
        evidence.positions >= start,
        (evidence.reference.best() - evidence.reference.served) / temperature,
        np.nan,
    )
    gaps = Series.of("health", evidence, scores, spare_fraction=0)
    if not len(gaps):
        return CheckResult(left_out="the loop was not scored")
    findings = gaps.mean_over(
        "mean surprise of a loop that the reference would not begin", LOOP_NATS / len(gaps)
    )
    return CheckResult({"loop_nats": float(gaps.values.sum())}, findings, scores)


def loop_start(tokens: list[int]) -> int | None:
    """The position from which the reply repeats a short cycle of tokens until its end, if it does."""
    for period in range(1, LONGEST_PERIOD + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= LOOP_TOKENS:
            return start
    return None


CHECK = Check(
    "health",
    Limits,
    on_transcript=check,
    on_rows=check_loop,
    judges_picks=True,
    suggests="overflow in a kernel, or logprobs that are reported wrongly",
)
