"""The ways of comparing one recorded item. Each fills in a `Judgement`, or raises why it cannot."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

from driftgate.audit.calls import probes
from driftgate.audit.calls.session import Session
from driftgate.audit.references import judge_against, judge_live
from driftgate.audit.references.judge import Judge, Judgement, Results, Rows
from driftgate.audit.references.recorded import RecordedReference
from driftgate.core.checks import REFERENCE_CHECKS, CheckResult, divergence
from driftgate.core.checks.kl import bucketed_kl
from driftgate.core.checks.result import first_difference, shared_positions
from driftgate.core.evidence import (
    Decoding,
    Evidence,
    Finding,
    Reason,
    Row,
    Served,
    Unauditable,
    likeliest,
    top,
)
from driftgate.core.policy import Policy, run_checks
from driftgate.runs.recordings import Item

ROUNDED_MASS = 1e-3

_ON_PICKS = ("agreement", "divergence")


class Job(NamedTuple):
    """What one comparison has to work with."""

    policy: Policy
    judgement: Judgement
    session: Session | None
    """The live server, if there is one."""


async def on_live_reference(job: Job, candidate: Item) -> None:
    """An ordinary audit of a recorded reply."""
    await _judge_live(job, candidate)


async def golden_rows(job: Job, golden: Item) -> None:
    """Judge a live candidate by its logprobs for the tokens of the reference's recorded ("golden") reply.

    The candidate is scored and probed in the way that a live reference would be.
    """
    assert job.session is not None
    if not job.session.scorer:  # probes that disagree with each other do not excuse a candidate
        job = job._replace(policy=job.policy.changed(reference={"max_self_diff": math.inf}))
    await _judge_live(job, golden, live_is_candidate=True)
    if not job.judgement.flagged:  # probes of every position decided the result, even if scoring was faulty
        job.judgement.reference_fault = None
    recorded = golden.served.rows
    unlisted = any(likeliest(row) not in recorded[at] for at, row in job.judgement.rows.items())
    if unlisted and job.policy.action("drift") == job.policy.action("kl") == "off":
        raise Unauditable(
            Reason.ROWS_TOO_SHORT, "the candidate picks a token that the recorded row does not list"
        )


async def _judge_live(job: Job, item: Item, live_is_candidate: bool = False) -> None:
    assert job.session is not None
    served = item.served
    everywhere = job.policy.changed(reference={"screening_probes": len(served.token_ids)})
    judge = Judge(job.session, served, item.decoding, everywhere, random.SystemRandom(), job.judgement)
    judge.compare = _with_sides_swapped if live_is_candidate else None
    await judge_live(judge)
    if not job.judgement.confirmed and job.session.fit(served).dropped:
        raise Unauditable(
            Reason.CUT_SHORT, "the reply runs past --reference-max-tokens, or the live server's context"
        )


def _with_sides_swapped(recorded: Served, live_rows: Rows, decoding: Decoding, policy: Policy) -> Results:
    """Run the checks with the live logprobs as the candidate's, and the recorded ones as the reference's."""
    live = [live_rows.get(at, {}) for at in range(len(recorded.token_ids))]
    trusted = {at: recorded.rows[at] for at in live_rows}
    results = run_checks(
        REFERENCE_CHECKS, Evidence.of(replace(recorded, rows=live), trusted, decoding), policy
    )
    picks = [
        max(row, key=lambda t: (row[t], t == token), default=token)
        for row, token in zip(live, recorded.token_ids, strict=True)
    ]
    bounded = {at: {picks[at]: _unlisted(row)} | row for at, row in trusted.items()}
    on_picks = Evidence.of(replace(recorded, token_ids=picks, rows=live), bounded, decoding)
    return results | run_checks({name: REFERENCE_CHECKS[name] for name in _ON_PICKS}, on_picks, policy)


def _unlisted(row: Row) -> float:
    """The highest logprob that an unlisted token can have, given the row's last entry and its mass."""
    left = max(1 - sum(map(math.exp, row.values())), ROUNDED_MASS)
    return min(min(row.values(), default=0) - 1e-6, math.log(left))


async def two_runs(job: Job, reference: Item, candidate: Item) -> None:
    """Compare the two replies' rows up to their first divergence, since their prefixes are equal that far."""
    first, second = reference.served, candidate.served
    equal = job.policy.action("equality") != "off"
    if first.prompt_ids != second.prompt_ids:
        if not equal:
            raise Unauditable(
                Reason.PROMPT_DIFFERS, "the two servers made different tokens of the same request"
            )
        why = "the two servers made different prompt tokens of the same request"
        job.judgement.confirmed = [Finding.counted("equality", "prompts that differ", 0, why)]
        return
    parted = _divergence(first, second)
    await _judge_recorded(
        job, candidate, dict(enumerate(first.rows[: shared_positions(first.token_ids, second.token_ids)]))
    )
    if equal and parted is not None:
        why = f"the two replies have different tokens from position {parted}"
        job.judgement.confirmed.insert(0, Finding.counted("equality", "tokens that differ", parted, why))
    elif equal and None not in (reference.text, candidate.text) and reference.text != candidate.text:
        why = "the two replies have the same tokens, but different texts"
        job.judgement.confirmed.insert(0, Finding.counted("equality", "texts that differ", 0, why))
    _require_same_end(reference, candidate)


def _require_same_end(reference: Item, candidate: Item) -> None:
    """Raise if one reply is only the start of the other, since the rest of the longer one was not judged."""
    first, second = reference.served, candidate.served
    shorter = reference if len(first.token_ids) < len(second.token_ids) else candidate
    trimmed = shorter.text_is == "cut" and reference.text == candidate.text
    if _divergence(first, second) == len(shorter.rows) and not trimmed:
        raise Unauditable(Reason.LENGTH_DIFFERS, "one reply stops where the other goes on")


async def control_candidate_control(job: Job, control: Item, candidate: Item) -> None:
    """Compare two recordings, with the control build running again as the live reference.

    The control is probed where the two replies diverge. If it no longer matches its own recording there,
    the outcome is a reference fault.
    """
    assert job.session is not None
    first, second = control.served, candidate.served
    if first.prompt_ids != second.prompt_ids:
        raise Unauditable(Reason.PROMPT_DIFFERS, "the two servers made different tokens of the same request")
    at = shared_positions(first.token_ids, second.token_ids) - 1
    if len(job.session.fit(second).token_ids) <= at:
        raise Unauditable(Reason.CUT_SHORT, "the divergence is past --reference-max-tokens")
    rows = dict(enumerate(first.rows[: at + 1]))
    now = (await probes.cold(job.session, second, [at], rows))[at]
    limits = job.policy.limits(divergence.CHECK)
    depth = min(limits.top_k, len(first.rows[at]), len(now))
    noise = bucketed_kl(top(now, depth), top(first.rows[at], depth))[0]
    await _judge_recorded(job, candidate, rows | {at: now})
    measures = {"noise_kl": noise} if not control.decoding.masked else {}
    if measures and _divergence(first, second) is not None:
        measures["divergence_kl"] = bucketed_kl(top(now, depth), top(second.rows[at], depth))[0]
    job.judgement.results["control"] = CheckResult(measures)

    itself = run_checks(REFERENCE_CHECKS, Evidence.of(first, {at: now}, control.decoding), job.policy)
    over_bound = (
        limits.action != "off" and limits.max_kl is not None and measures.get("noise_kl", 0) > limits.max_kl
    )
    if over_bound or any(result.findings for name, result in itself.items() if name not in _ON_PICKS):
        job.judgement.confirmed = []
        moved = f"the control has moved from its own recording (KL {noise:.2g})"
        job.judgement.reference_fault = f"{moved}, so the machine or the control changed"
    _require_same_end(control, candidate)


async def _judge_recorded(job: Job, candidate: Item, rows: Rows) -> None:
    await judge_against(
        RecordedReference(rows, candidate.served, candidate.decoding, job.policy, job.judgement)
    )


def _divergence(first: Served, second: Served) -> int | None:
    return (
        None if first.token_ids == second.token_ids else first_difference(first.token_ids, second.token_ids)
    )
