"""From a collected sample to its record: read the reply, and have each of its choices judged."""

import asyncio
import random
from dataclasses import replace

from driftgate.audit.conclude import Choice, conclude
from driftgate.audit.judge import Judge
from driftgate.audit.reference import Reference, Session
from driftgate.audit.retokenize import acquit_other_spellings, from_text
from driftgate.audit.sample import Sample
from driftgate.audit.transcribe import transcribe
from driftgate.checks import NUMERIC_CHECKS, TRANSCRIPT_CHECKS, run_checks
from driftgate.engines import Engine
from driftgate.engines.rows import NotLogprobs
from driftgate.evidence import (
    AuditError,
    Delivered,
    Reply,
    Served,
    Transcript,
    Unauditable,
    fingerprint,
)
from driftgate.policy import Policy
from driftgate.wire.asked import asked
from driftgate.wire.jsontext import Json, dump, parse_object
from driftgate.wire.reply import delivered, parts_by_choice
from driftgate.wire.request import GenerationRequest

MAX_CHOICES = 16
"""Of a reply with more distinct choices, this many are drawn at random."""

_NEED_IDS = ("prompt", "text", "stop")
"""From text alone, these would hold the reference's own tokens against the reference."""


class Examination:
    def __init__(self, sample: Sample, reference: Reference, policy: Policy, rng: random.Random) -> None:
        assert sample.engine is not None
        self._sample = sample
        self._record = sample.record
        self._candidate: Engine = sample.engine
        self._reference = reference
        self._rng = rng
        self._request = GenerationRequest.parse(sample.endpoint, sample.request)
        self._model = self._candidate.served_model(self._request.model)
        self._from_text = sample.record.evidence == "text"
        self._policy = policy.without([*sample.record.waived, *(_NEED_IDS if self._from_text else ())])

    async def run(self) -> None:
        """Fill in the sample's record. Raises `Unauditable` or `AuditError` where that is the outcome."""
        record = self._record
        reply, seen = await self._read()
        self._describe(reply)
        chosen = _distinct(reply, seen, self._rng)
        record.counted_choice = self._rng.choice(chosen).index
        choices = []
        problem: Unauditable | AuditError | None = None
        for served in chosen:
            transcript = Transcript(
                served,
                reply.decoding,
                asked(self._request),
                seen[served.index],
                reply.usage if len(reply.choices) == 1 else None,
                enforces_calls=self._candidate.enforces_calls,
            )
            choices.append(choice := Choice(served, {}))
            try:
                if not isinstance(problem, AuditError):
                    transcript = await self._judge(choice, transcript)
            except (Unauditable, AuditError) as why:
                problem = why
            choice.own = await asyncio.to_thread(run_checks, TRANSCRIPT_CHECKS, transcript, self._policy)
        record.scoring_fault = self._reference.trust.fault
        try:
            conclude(record, choices, problem, empty=not any(each.text for each in seen.values()))
        finally:
            self._keep(choices, seen)

    async def _judge(self, choice: Choice, transcript: Transcript) -> Transcript:
        served, policy = choice.served, self._policy
        if not served.token_ids:
            return transcript
        session = await self._session()
        session.fit(served)
        if any(policy.action(name) != "off" for name in NUMERIC_CHECKS):
            await Judge(session, served, transcript.decoding, policy, self._rng, choice.judgement).run()
        if self._from_text:
            await acquit_other_spellings(served, choice.judgement, session)
        return await transcribe(
            transcript, self._request, self._candidate, session, policy, first=served.index == 0
        )

    async def _session(self) -> Session:
        return await self._reference.session(self._candidate.identity.models, self._model, self._record.cost)

    async def _read(self) -> tuple[Reply, dict[int, Delivered]]:
        payloads, connection = self._sample.payloads, self._candidate.connection
        chunks: list[Json] = await asyncio.to_thread(
            lambda: [each for each in map(parse_object, payloads) if each is not None]
        )
        if len(chunks) != len(payloads):
            raise connection.bad_reply("its reply is not JSON")
        with connection.reading("the request"):
            seen = await asyncio.to_thread(lambda: delivered(parts_by_choice(chunks)))
            if self._from_text:
                return await from_text(self._request, seen, await self._session()), seen
            try:
                return await self._candidate.read(self._request, chunks), seen
            except NotLogprobs:
                raise Unauditable(
                    "not_logprobs", "the candidate reports values above 0, such as logits"
                ) from None

    def _describe(self, reply: Reply) -> None:
        record, traits, model = self._record, self._record.traits, self._model
        traits.model = model if model in self._candidate.identity.models else None
        traits.prompt_tokens = max(len(each.prompt_ids) for each in reply.choices)
        traits.reply_tokens = max(len(each.token_ids) for each in reply.choices)
        traits.cache_hit = None if reply.cached_tokens is None else bool(reply.cached_tokens)

        def digest(*parts: object) -> str:
            return fingerprint(dump([model, *parts]))

        prompts = sorted({digest(each.prompt_ids) for each in reply.choices})
        record.fingerprint = digest(prompts, sorted({digest(each.token_ids) for each in reply.choices}))
        record.prompt_fingerprint = digest(prompts)
        seed = self._request.body.get("seed")
        record.seed_fingerprint = (
            fingerprint(dump(seed % 2**32)) if type(seed) is int and seed != -1 else None
        )

    def _keep(self, choices: list[Choice], seen: dict[int, Delivered]) -> None:
        record = self._record
        keep = self._sample.keep_content
        if keep == "all" or (keep == "violations" and record.findings):
            record.content = {
                "request": self._sample.request.decode(errors="replace"),
                "model": (self._model or "").encode(errors="replace").decode(),
                "text": {index: each.text.encode(errors="replace").decode() for index, each in seen.items()},
                "choices": [_kept(each) for each in choices],
            }


def _kept(choice: Choice) -> Json:
    kept = {name: getattr(choice.served, name) for name in ("index", "prompt_ids", "token_ids", "rows")}
    return kept | {"reference_rows": choice.judgement.rows}


def _distinct(reply: Reply, seen: dict[int, Delivered], rng: random.Random) -> list[Served]:
    """Choices that differ in their tokens, numbers or text. Equal ones would get the same judgement."""
    choices = reply.choices
    if len(choices) > MAX_CHOICES:
        choices = sorted(rng.sample(choices, MAX_CHOICES), key=lambda each: each.index)
    bare = [(replace(each, index=0), seen[each.index]) for each in choices]
    return [each for at, each in enumerate(choices) if bare[at] not in bare[:at]]
