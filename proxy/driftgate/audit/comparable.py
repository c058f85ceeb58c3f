"""Bringing what the candidate reported into terms that the reference's rows can be held against."""

from dataclasses import replace

from driftgate.audit.reference import Session
from driftgate.engines import Engine
from driftgate.engines.rows import LOGIT
from driftgate.engines.spelling import has_stand_ins, with_real_ids
from driftgate.evidence import Reply, Served, Unauditable
from driftgate.wire.request import GenerationRequest

NOT_LOGPROBS = "not_logprobs", "the candidate reports logits. On vLLM, set --logprobs-mode raw_logprobs"

_COLDEST = 0.01
"""Below this temperature, one engine rounds it up, and another uses it as it is or turns greedy."""


def allowing_for_values(reply: Reply, request: GenerationRequest, candidate: Engine) -> Reply:
    """Processed logprobs can be compared once the temperature is undone, but not after a penalty."""
    values, decoding = candidate.values or candidate.usual_values, reply.decoding
    if values.mode == "logits":
        raise Unauditable(*NOT_LOGPROBS)
    temperature = request.body.get("temperature", 1)
    raw, cold = values.mode == "raw", temperature == 0
    penalised = (request.penalised or values.penalised) and (candidate.penalties_show or not raw)
    # With a top-k of 1, whether the temperature is applied depends on the rest of the batch.
    scale_unknown = decoding.greedy or (decoding.temperature is not None and temperature < _COLDEST)
    if penalised or (scale_unknown and not (cold or raw)):
        blank = [replace(each, rows=[{} for _ in each.rows]) for each in reply.choices]
        steered = decoding.steered or values.penalised
        return replace(reply, choices=blank, decoding=replace(decoding, steered=steered))
    if cold or raw:
        return reply
    masked = decoding.masked or candidate.processed_are_truncated
    return replace(reply, decoding=replace(decoding, masked=masked, scale=decoding.temperature))


def picks_against_its_rows(served: Served) -> bool:
    """For a greedy reply, this shows a default penalty, or a server that has no greedy mode."""
    return any(
        token in row and max(row.values()) - row[token] > LOGIT
        for token, row in zip(served.token_ids, served.rows, strict=True)
    )


async def with_ids(served: Served, candidate: Engine, model: str | None, session: Session) -> Served:
    """Stand-ins are left only where the reference, too, can be compared by bytes."""
    reference = session.engine
    for speller, name in ((reference, session.model), (candidate, model)):
        if speller.tokenises:
            return await with_real_ids(served, speller, name)
    if reference.takes_ids and has_stand_ins(served):
        raise Unauditable("no_token_ids", "the candidate gives no token ids, and neither server a tokeniser")
    return served


async def with_prompt(served: Served, request: GenerationRequest, session: Session) -> Served:
    """For a candidate that does not tell its prompt, the reference's rendering stands in."""
    if served.prompt_ids or not session.engine.takes_ids:
        return served
    await session.spend(0 if session.engine.tokenises else served.prompt_count)
    rendered = await session.engine.render(session.model, request.single(served.index), by_generation=False)
    require_same_length(served.prompt_count, len(rendered))
    return replace(served, prompt_ids=rendered)


def require_same_length(candidate: int, reference: int) -> None:
    """Of the two servers' prompts, where both counts are known."""
    if candidate and reference and candidate != reference:
        raise Unauditable(
            "prompt_unknown",
            f"the candidate counts {candidate:,} tokens in the prompt, and the reference {reference:,}. "
            "Their chat templates may differ",
        )
