"""Trials of the reference's scoring: that it exists, lines up with the tokens, and matches generation."""

from statistics import fmean

from driftgate.audit.doctor.distance import distance
from driftgate.audit.doctor.result import Result, is_temporary
from driftgate.audit.doctor.subject import REPLY_TOKENS, Subject
from driftgate.core.evidence import AuditError, Row, Served
from driftgate.core.policy import Policy
from driftgate.core.wire.reply import REFUSALS
from driftgate.engines import Prober, RequestScorer, Scorer, Scoring
from driftgate.engines.base import fresh_salt
from driftgate.engines.connection import CallRefused
from driftgate.engines.flare import Flare
from driftgate.engines.spelling import has_stand_ins

_OTHER_BUILD = (
    "Use another build as the reference. Until then, audits fall back on generation, which is slower."
)
_SHIFT_FACTOR = 4
"""Scores are shifted if they fit a neighbouring position this many times better than their own."""


async def scoring(subject: Subject, policy: Policy) -> list[Result]:
    engine, served = subject.engine, await subject.reply()
    scores = await subject.can_score()
    if not isinstance(engine, Prober) and (not scores or (served.true_ids is None and has_stand_ins(served))):
        return [await _without_scoring(subject)]
    tokens = served.true_ids or served.token_ids
    try:
        prompt = await _prompt(subject, served)
        generated = await _probed(subject, prompt, tokens) if isinstance(engine, Prober) else served.rows
        scored = await _scored(subject, prompt, tokens) if scores else None
    except AuditError as error:
        if is_temporary(error):
            raise
        fix = "Use another build, or give driftgate --reference-engine openai to audit by regeneration."
        return [subject.found("scoring", "unfit", str(error), fix)]
    if scored is None:
        return [await _without_scoring(subject), _probes_against_reply(subject, generated, served, policy)]
    if scored.fault:
        return [subject.found("scoring", "unfit", scored.fault, _OTHER_BUILD)]
    return [
        subject.found("scoring", "ok", f"{len(tokens)} tokens in one call"),
        _alignment(subject, scored.rows, generated),
        _against_generation(subject, scored.rows, generated, policy),
    ]


async def _prompt(subject: Subject, served: Served) -> list[int]:
    if served.prompt_ids or not isinstance(subject.engine, Prober):
        return served.prompt_ids
    return await subject.engine.render(subject.model, subject.request(), None)


async def _probed(subject: Subject, prompt: list[int], tokens: list[int]) -> list[Row]:
    assert isinstance(subject.engine, Prober)
    async with subject.engine.probing(
        subject.model, subject.top_k, exclusive=False, salt=fresh_salt()
    ) as probe:
        return [await probe(prompt + tokens[:at], token, []) for at, token in enumerate(tokens)]


async def _scored(subject: Subject, prompt: list[int], tokens: list[int]) -> Scoring:
    if isinstance(subject.engine, Scorer):
        return await subject.engine.score(subject.model, prompt, tokens, subject.top_k)
    assert isinstance(subject.engine, RequestScorer)
    request = subject.request(REPLY_TOKENS).bare(subject.model)
    return await subject.engine.score_request(request, tokens, subject.top_k)


async def _without_scoring(subject: Subject) -> Result:
    """The engine is not known to score. Try anyway, since it may be a vLLM under another name."""
    instead = "probe each position" if isinstance(subject.engine, Prober) else "regenerate the reply"
    body = {"model": subject.model, "prompt": "The sea is", "max_tokens": 1, "prompt_logprobs": 1}
    try:
        answer = await subject.post(body)
    except CallRefused as refusal:
        if refusal.status not in (*REFUSALS, 404):
            raise
        export = "Export the package with --prompt-logprobs." if isinstance(subject.engine, Flare) else None
        return subject.found("scoring", "absent", f"prompt_logprobs is refused, so audits {instead}", export)
    if not answer["choices"][0].get("prompt_logprobs"):
        return subject.found("scoring", "absent", f"prompt_logprobs is ignored, so audits {instead}")
    detail = f"it gives prompt_logprobs, which its dialect does not use, so audits {instead}"
    return subject.found("scoring", "gap", detail, "If it is vLLM, give driftgate --reference-engine vllm.")


def _alignment(subject: Subject, scored: list[Row], generated: list[Row]) -> Result:
    def misfit(shift: int) -> float:
        pairs = zip(scored[max(0, -shift) :], generated[max(0, shift) :], strict=False)
        return fmean(distance(*map(_from_best, rows)) for rows in pairs if all(rows))

    if sum(all(rows) for rows in zip(scored, generated, strict=False)) < 3:
        return subject.found("alignment", "unknown", "its reply was too short to tell")
    own, (nearest, shift) = misfit(0), min((misfit(shift), shift) for shift in (-1, 1))
    if nearest * _SHIFT_FACTOR < own:
        detail = f"each score is that of the {'next' if shift > 0 else 'previous'} position"
        return subject.found("alignment", "unfit", detail, _OTHER_BUILD, shift=shift)
    if own < nearest:
        return subject.found("alignment", "ok", "scores fit their own positions best", shift=0)
    return subject.found("alignment", "unknown", "scores fit no position clearly")


def _from_best(row: Row) -> Row:
    """The row relative to its best entry, so that a wrongly normalised row can still be matched."""
    best = max(row.values())
    return {token: value - best for token, value in row.items()}


def _largest(one: list[Row], other: list[Row]) -> tuple[float, int]:
    return max((distance(*rows), at) for at, rows in enumerate(zip(one, other, strict=False)) if all(rows))


def _against_generation(subject: Subject, scored: list[Row], generated: list[Row], policy: Policy) -> Result:
    (largest, at), limit = _largest(scored, generated), policy.reference.max_self_diff
    if largest <= limit:
        detail = f"scoring is within {largest:.2g} nats of generation"
        return subject.found("self_agreement", "ok", detail, largest=largest)
    detail = f"scoring is {largest:.3g} nats from generation at position {at}; the policy allows {limit:g}"
    fix = _OTHER_BUILD + " For a mixture of experts, try --policy moe."
    return subject.found("self_agreement", "unfit", detail, fix, largest=largest)


def _probes_against_reply(subject: Subject, probed: list[Row], served: Served, policy: Policy) -> Result:
    """Without scoring, audits rely on probes, so compare those with an ordinary reply's logprobs."""
    (largest, at), limit = _largest(probed, served.rows), policy.reference.max_self_diff
    if largest <= limit:
        detail = f"probes are within {largest:.2g} nats of generation"
        return subject.found("self_agreement", "ok", detail, largest=largest)
    detail = f"a probe is {largest:.3g} nats from generation at position {at}; the policy allows {limit:g}"
    fix = "Use a reference of higher precision. For a mixture of experts, try --policy moe."
    return subject.found("self_agreement", "unfit", detail, fix, largest=largest)
