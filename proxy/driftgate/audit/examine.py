"""From a collected sample to its record: read the reply, judge each choice, and name the one outcome."""

import asyncio
import random
from dataclasses import asdict, replace

from driftgate.audit.conclude import Choice, conclude
from driftgate.audit.judge import Judge
from driftgate.audit.reference import Reference
from driftgate.audit.sample import Sample
from driftgate.checks import CANDIDATE_CHECKS, REFERENCE_CHECKS, run_checks
from driftgate.engines import Engine
from driftgate.engines.rows import NotLogprobs
from driftgate.evidence import (
    AuditError,
    Record,
    Reply,
    Served,
    Traits,
    Unauditable,
    fingerprint,
)
from driftgate.policy import Policy
from driftgate.wire.jsontext import dump, parse_object
from driftgate.wire.reply import delivered
from driftgate.wire.request import GenerationRequest

MAX_CHOICES = 16
"""Of a reply with more distinct choices, this many are drawn at random."""


async def examine(sample: Sample, reference: Reference, policy: Policy, rng: random.Random) -> None:
    """Fill in the sample's record. Raises `Unauditable` or `AuditError` where that is the outcome."""
    record, candidate = sample.record, sample.engine
    assert candidate is not None
    request = GenerationRequest.parse(sample.endpoint, sample.request)
    reply, texts = await _read(candidate, request, sample.payloads)
    model = candidate.served_model(request.model)
    _fingerprint(record, reply, model)
    policy = policy.without(record.waived)
    _describe(record.traits, reply, model if model in candidate.identity.models else None)
    choices = [Choice(each, run_checks(CANDIDATE_CHECKS, each, policy)) for each in _distinct(reply, rng)]
    record.counted_choice = rng.choice(choices).served.index

    problem: Unauditable | AuditError | None = None
    for choice in choices:
        try:
            if not choice.served.token_ids or all(policy.action(name) == "off" for name in REFERENCE_CHECKS):
                continue
            session = await reference.session(candidate.identity.models, model, record.cost)
            await Judge(session, choice.served, reply.decoding, policy, rng, choice.judgement).run()
        except Unauditable as skip:
            problem = skip
        except AuditError as error:
            problem = error
            break

    record.scoring_fault = reference.trust.fault
    try:
        conclude(record, choices, problem, empty=not any(texts.values()))
    finally:
        keep = sample.keep_content
        if keep == "all" or (keep == "violations" and record.findings):
            kept = [asdict(each.served) | {"reference_rows": each.judgement.rows} for each in choices]
            record.content = {
                "request": sample.request.decode(errors="replace"),
                "text": texts,
                "choices": kept,
            }


async def _read(
    candidate: Engine, request: GenerationRequest, payloads: list[bytes]
) -> tuple[Reply, dict[int, str]]:
    chunks = await asyncio.to_thread(
        lambda: [each for each in map(parse_object, payloads) if each is not None]
    )
    if len(chunks) != len(payloads):
        raise candidate.connection.bad_reply("its reply is not JSON")
    with candidate.connection.reading("the request"):
        try:
            return await candidate.read(request, chunks), delivered(chunks)
        except NotLogprobs:
            raise Unauditable(
                "not_logprobs", "the candidate reports values above 0, such as logits"
            ) from None


def _fingerprint(record: Record, reply: Reply, model: str | None) -> None:
    def digest(*parts: object) -> str:
        return fingerprint(dump([model, *parts]))

    prompts = sorted({digest(each.prompt_ids) for each in reply.choices})
    record.fingerprint = digest(prompts, sorted({digest(each.token_ids) for each in reply.choices}))
    record.prompt_fingerprint = digest(prompts)


def _describe(traits: Traits, reply: Reply, model: str | None) -> None:
    traits.model = model
    traits.prompt_tokens = max(len(each.prompt_ids) for each in reply.choices)
    traits.reply_tokens = max(len(each.token_ids) for each in reply.choices)
    traits.cache_hit = None if reply.cached_tokens is None else bool(reply.cached_tokens)


def _distinct(reply: Reply, rng: random.Random) -> list[Served]:
    """Choices that differ in their tokens or their numbers. Equal ones would get the same judgement."""
    choices = reply.choices
    if len(choices) > MAX_CHOICES:
        choices = sorted(rng.sample(choices, MAX_CHOICES), key=lambda each: each.index)
    bare = [replace(each, index=0) for each in choices]
    return [each for at, each in enumerate(choices) if bare[at] not in bare[:at]]
