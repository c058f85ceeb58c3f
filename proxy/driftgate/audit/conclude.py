"""Combines the results of a reply's choices into the audit's one outcome."""

from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from driftgate.audit.references.judge import Judgement
from driftgate.core.checks import NUMERIC_CHECKS, CheckResult
from driftgate.core.evidence import (
    AuditError,
    ChoiceResult,
    Finding,
    Reason,
    Record,
    Served,
    Stage,
    Transcript,
    Unauditable,
)

Problem = Unauditable | AuditError


@dataclass(slots=True)
class Choice:
    served: Served
    own: dict[str, CheckResult]
    """The results of the checks that do not use the reference's logprobs."""
    judgement: Judgement = field(default_factory=Judgement)
    unverified: set[Stage] = field(default_factory=set)
    transcript: Transcript | None = None
    swallowed: bool = False
    """The choice's tokens decode to some text, but the client got none."""

    @property
    def suspect(self) -> bool:
        """Whether the choice has a finding or a doubt that an unknown request option might explain."""
        own = (result for name, result in self.own.items() if name != "health")
        judged = self.judgement.confirmed or self.swallowed
        return bool(judged) or any(result.findings or result.doubted for result in own)

    def blame_contradiction(self) -> None:
        """For a candidate that is its own reference: one contradiction is flagged, and a second convicts."""
        judgement, health = self.judgement, self.own["health"]
        if fault := judgement.contradicted_again:
            found = Finding.counted(
                "health", "self-contradictions", 0, f"the candidate contradicts itself: {fault}"
            )
            self.own["health"] = replace(health, findings=[*health.findings, found])
        judgement.flagged |= judgement.reference_fault is not None

    def excuse(self, flagged: bool) -> None:
        """Withdraw the findings, except those of `health`: no option excuses invalid logprobs."""
        self.own = {
            name: result if name == "health" else replace(result, findings=[], doubted=False)
            for name, result in self.own.items()
        }
        self.judgement.confirmed, self.judgement.flagged, self.swallowed = [], flagged, False


def conclude(record: Record, choices: list[Choice], problem: Problem | None, empty: bool) -> None:
    """Fill in the record. Unless it is a violation, raise the reason for a skip or an error, if any."""
    for choice in choices:
        _add(record, choice)
    fault = next(filter(None, (choice.judgement.reference_fault for choice in choices)), None)
    record.flagged = not record.findings and any(choice.judgement.flagged for choice in choices)
    unverified = {stage for choice in choices for stage in choice.unverified}
    unverified |= {"delivery" for choice in choices for each in choice.own.values() if each.unverified}
    record.unverified = tuple(stage for stage in get_args(Stage) if stage in unverified)
    record.outcome = "violation" if record.findings else "reference_fault" if fault else "clean"
    record.detail = fault and f"the reference is at fault: {fault}"
    if record.findings:
        return
    if any(choice.swallowed for choice in choices):
        raise AuditError(
            Reason.CANDIDATE_SWALLOWED, "the candidate generated text, and the client got none of it"
        )
    doubts = [(name, each) for choice in choices for name, each in choice.own.items() if each.doubted]
    record.flagged |= bool(doubts)
    if problem:
        raise problem
    if doubts:
        name, result = doubts[0]
        raise Unauditable(
            Reason.PROMPT_UNKNOWN if name == "prompt" else Reason.DELIVERY_UNKNOWN, result.left_out
        )
    if fault:
        return
    if not any(name in NUMERIC_CHECKS for each in record.choices for name in each.measures):
        why = (each.left_out.get(name) for each in record.choices for name in NUMERIC_CHECKS)
        raise Unauditable(
            Reason.NO_CHECK_APPLIED, next(filter(None, why), "every check against the reference is off")
        )
    if empty and not any(map(_withheld_by_both, choices)):
        raise Unauditable(Reason.EMPTY_REPLY, "the reply has no text, which is no evidence for the candidate")


def _withheld_by_both(choice: Choice) -> bool:
    """Whether the reference, when made to write the choice's text, also delivered none of it."""
    transcript = choice.transcript
    return bool(transcript and transcript.witness and transcript.reference_does_it_too)


def _add(record: Record, choice: Choice) -> None:
    served, judgement = choice.served, choice.judgement
    results = judgement.results | choice.own
    # `health` runs twice, on the transcript and on the rows, so merge the two sets of measures.
    if (loop := judgement.results.get("health")) and loop.measures:
        results["health"] = CheckResult(loop.measures | results["health"].measures)
    found = [*(each for result in choice.own.values() for each in result.findings), *judgement.confirmed]
    record.findings += [replace(each, choice=served.index, suspects=each.suspects[:3]) for each in found]
    record.choices.append(
        ChoiceResult(
            index=served.index,
            tokens=len(served.token_ids),
            checked=_positions_compared(judgement),
            method=judgement.method,
            measures={name: result.measures for name, result in results.items() if not result.left_out},
            left_out={name: result.left_out for name, result in results.items() if result.left_out},
            self_diff=judgement.self_diff,
            drift_by_position=_by_position(sorted(judgement.rows), results.get("drift")),
        )
    )


def _positions_compared(judgement: Judgement) -> int:
    """A position that the reference scored may still be compared by no check, as under a grammar."""
    scores = [each.scores for each in judgement.results.values() if len(each.scores) == len(judgement.rows)]
    return int((~np.isnan(scores)).any(axis=0).sum()) if scores else len(judgement.rows)


def _by_position(positions: list[int], drift: CheckResult | None) -> tuple[float | None, ...]:
    if drift is None or drift.left_out:
        return ()
    known = ~np.isnan(drift.scores)
    spans = np.frexp(positions)[1][known]
    sums, counts = np.bincount(spans, drift.scores[known]), np.bincount(spans)
    return tuple(
        float(f"{total / count:.3g}") if count else None for total, count in zip(sums, counts, strict=True)
    )
