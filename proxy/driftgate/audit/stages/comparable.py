"""Makes what the candidate reported comparable with the reference's logprobs."""

import math
from collections.abc import Mapping
from dataclasses import replace

from driftgate.audit.calls.session import Session
from driftgate.audit.questions.rendering import render, require_same_length
from driftgate.audit.references.judge import Judgement
from driftgate.core.apis.penalties import split_penalties
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Reason, Reply, Served, Unauditable, likeliest
from driftgate.core.evidence.penalty_bounds import allowed_for
from driftgate.engines import Engine, Prober
from driftgate.engines.rows import LOGIT
from driftgate.engines.spelling import has_stand_ins, with_real_ids

NOT_LOGPROBS = Reason.NOT_LOGPROBS, "the candidate reports logits. On vLLM, set --logprobs-mode raw_logprobs"

_COLDEST = 0.01
"""Engines disagree on temperatures below this: they round them up, use them as given, or decode greedily."""


def allowing_for_penalties(reply: Reply, request: GenerationRequest, candidate: Engine) -> Reply:
    """Attach the request's penalties, which the checks allow for token by token, as they do a grammar."""
    rest, penalties = split_penalties(request, candidate.dialect.quirks.ignore_eos_bans)
    return replace(
        reply,
        choices=[replace(each, penalties=penalties) for each in reply.choices],
        decoding=replace(reply.decoding, steered=candidate.dialect.decoding(rest.without_grammar).steered),
    )


def allowing_for_processing(reply: Reply, request: GenerationRequest, candidate: Engine) -> Reply:
    """Processed logprobs can be compared once the temperature is undone, but not after a penalty."""
    kind, decoding = candidate.logprob_kind, reply.decoding
    if kind.mode == "logits":
        raise Unauditable(*NOT_LOGPROBS)
    temperature = request.body.get("temperature", 1)
    raw, cold = kind.mode == "raw", temperature == 0
    penalised = (request.penalised or kind.penalised) and kind.after_penalties
    # With a top-k of 1, whether the temperature is applied depends on the rest of the batch.
    scale_unknown = decoding.greedy or (decoding.temperature is not None and temperature < _COLDEST)
    if penalised or (scale_unknown and not (cold or raw)):
        blank = [replace(each, rows=[{} for _ in each.rows]) for each in reply.choices]
        steered = decoding.steered or kind.penalised
        return replace(reply, choices=blank, decoding=replace(decoding, steered=steered))
    if cold or raw:
        return reply
    masked = decoding.masked or kind.truncated
    return replace(reply, decoding=replace(decoding, masked=masked, scale=decoding.temperature))


def shows_own_defaults(served: Served, candidate: Engine) -> bool:
    """Whether a greedy reply skips the candidate's own top tokens, and a server default could be why."""
    rows = allowed_for(served.penalties, served, dict(enumerate(served.rows))).values()
    passed_over = {
        at: best
        for at, (token, row) in enumerate(zip(served.token_ids, rows, strict=True))
        if token in row and row[best := likeliest(row)] - row[token] > LOGIT
    }
    return bool(passed_over) and (
        not candidate.dialect.quirks.samples_as_asked or penalty_explains(served, passed_over)
    )


def penalty_explains(served: Served, passed_over: Mapping[int, int]) -> bool:
    """Whether a penalty could explain each top token that was not picked (`passed_over`, by position).

    A penalty only lowers a token that has appeared before. `min_tokens` may ban any token.
    """
    if not served.prompt_ids or served.guessed_from is not None:
        return True
    first = {token: at for at, token in reversed(list(enumerate(served.token_ids)))}
    first |= dict.fromkeys(served.prompt_ids, -1)
    return all(
        first.get(token, at) < at or served.penalties.bans_ends(at) for at, token in passed_over.items()
    )


def acquit_default_penalty(served: Served, judgement: Judgement) -> None:
    """Withdraw the findings of a reply without logprobs, if a default penalty could explain them."""
    if not judgement.confirmed or any(served.rows):
        return
    least = min(finding.limit for finding in judgement.confirmed)
    passed_over = {
        at: best
        for at, row in allowed_for(served.penalties, served, judgement.rows).items()
        if row and row[best := likeliest(row)] - row.get(served.token_ids[at], -math.inf) > least
    }
    if penalty_explains(served, passed_over):
        judgement.confirmed, judgement.flagged = [], True
        raise Unauditable(
            Reason.DEFAULTS_UNKNOWN, "a penalty among the candidate's defaults could explain the reply"
        )


async def with_ids(served: Served, candidate: Engine, model: str | None, session: Session) -> Served:
    """Replace stand-in ids, which are made from tokens' bytes, with real ids.

    Stand-ins remain only if the reference also names tokens by their bytes.
    """
    if tokenizer := session.tokenizer or candidate.tokenizer(model):
        return await with_real_ids(served, tokenizer)
    if isinstance(session.engine, Prober) and has_stand_ins(served):
        raise Unauditable(
            Reason.NO_TOKEN_IDS, "the candidate gives no token ids, and neither server a tokeniser"
        )
    return served


async def with_prompt(served: Served, request: GenerationRequest, session: Session) -> Served:
    """If the candidate does not report its prompt's ids, use the reference's."""
    if served.prompt_ids or not isinstance(session.engine, Prober):
        return served
    rendered = await render(session, request.single(served.index))
    require_same_length(served.prompt_count, len(rendered))
    return replace(served, prompt_ids=rendered)
