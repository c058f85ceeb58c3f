"""Trials of whether a server's logprobs are repeatable, and of how close the two servers' logprobs are."""

import asyncio
from functools import partial
from statistics import fmean

from driftgate.audit.doctor.distance import distance
from driftgate.audit.doctor.fixes import restart_with
from driftgate.audit.doctor.result import PAIR, Result
from driftgate.audit.doctor.subject import Subject
from driftgate.core.checks.drift import CHECK as DRIFT
from driftgate.core.checks.result import shared_positions
from driftgate.core.evidence import STAND_IN, Row, Served
from driftgate.core.policy import Policy
from driftgate.engines import Prober
from driftgate.engines.base import fresh_salt

ROUNDING_NATS = 1e-4
_FEWEST_TOKENS = 4


async def determinism(subject: Subject, policy: Policy) -> Result:
    """One greedy request: twice alone, then twice at once, since batching changes the arithmetic."""
    first = await subject.reply()
    alone = _largest(first, await subject.generate())
    pair = await asyncio.gather(subject.generate(), subject.generate(), return_exceptions=True)
    batched = 0.0
    for reply in pair:
        if isinstance(reply, BaseException):
            raise reply
        batched = max(batched, _largest(first, reply))
    found = partial(subject.found, "determinism", alone=alone, batched=batched)
    detail = f"a repeat differs by {alone:.2g} nats alone, {batched:.2g} beside another"
    if max(alone, batched) <= ROUNDING_NATS:
        return found("ok", detail)
    if max(alone, batched) <= policy.reference.max_self_diff:
        fix = restart_with(subject.engine, "determinism")
        return found("absent", detail, fix and f"{fix} That costs speed, and only a strict policy needs it.")
    detail += f"; the policy allows {policy.reference.max_self_diff:g}"
    return found(subject.serious, detail, restart_with(subject.engine, "determinism"))


def _largest(one: Served, other: Served) -> float:
    count = shared_positions(one.token_ids, other.token_ids)
    return max(distance(*rows) for rows in zip(one.rows[:count], other.rows, strict=False) if all(rows))


async def closeness(candidate: Subject, reference: Subject, policy: Policy) -> Result:
    """Compare the servers on one short reply. That only suggests which policy to start from."""
    ours, theirs = await candidate.reply(), await reference.reply()
    if any(token >= STAND_IN for token in ours.token_ids + theirs.token_ids):
        count = shared_positions(await _spelled(candidate, ours), await _spelled(reference, theirs)) or 1
        pairs = zip(ours.rows[:count], theirs.rows, strict=False)
        differences = [abs(max(one.values()) - max(other.values())) for one, other in pairs if one and other]
    else:
        triples = zip(ours.token_ids, ours.rows, await _rows_along(ours, theirs, reference), strict=False)
        differences = [
            abs(one[id_] - other[id_]) for id_, one, other in triples if id_ in one and id_ in other
        ]
    if len(differences) < _FEWEST_TOKENS:
        return Result("closeness", PAIR, "unknown", "the two replies have too few logprobs in common to tell")
    differences.remove(max(differences))  # one token may be far off on an honest server
    mean, drift = fmean(differences), policy.limits(DRIFT)
    limit = drift.max_mean_abs_logprob_diff * (1 + drift.slack_tokens / len(differences))
    detail = f"logprobs differ by {mean:.2g} nats on average, over {len(differences)} tokens"
    measured = {"mean": mean, "tokens": len(differences)}
    if mean <= limit:
        return Result("closeness", PAIR, "ok", detail, measured=measured)
    fix = "Expect violations. If the difference is intended, fit limits to it with driftgate calibrate."
    return Result("closeness", PAIR, "gap", f"{detail}; the policy allows {limit:.2g}", fix, measured)


async def _rows_along(ours: Served, theirs: Served, reference: Subject) -> list[Row]:
    """The reference's rows for the candidate's reply. After their own replies diverge, that takes probes."""
    rows = theirs.rows[: shared_positions(ours.token_ids, theirs.token_ids)]
    if not (isinstance(reference.engine, Prober) and theirs.prompt_ids):
        return rows
    async with reference.engine.probing(
        reference.model, reference.top_k, exclusive=False, salt=fresh_salt()
    ) as probe:
        for at in range(len(rows), len(ours.token_ids)):
            rows.append(await probe(theirs.prompt_ids + ours.token_ids[:at], ours.token_ids[at], []))
    return rows


async def _spelled(subject: Subject, served: Served) -> list[bytes]:
    """Empty if the server gives neither its tokens' text nor a tokeniser."""
    if all(token in served.names for token in served.token_ids):
        return [served.names[token] for token in served.token_ids]
    if not (tokenizer := subject.engine.tokenizer(subject.model)):
        return []
    pieces = await tokenizer.pieces(served.token_ids)
    return [piece.encode(errors="replace") for piece in pieces]
