"""From a collected sample to its record: read the reply, and have each of its choices judged."""

import random
from dataclasses import replace

from driftgate.aside import aside
from driftgate.audit import keep
from driftgate.audit.comparable import (
    NOT_LOGPROBS,
    acquit_default_penalty,
    allowing_for_values,
    shows_own_defaults,
    with_ids,
    with_prompt,
)
from driftgate.audit.conclude import Choice, conclude
from driftgate.audit.judge import Judge
from driftgate.audit.reading import ReadReply
from driftgate.audit.reference import Reference, Session
from driftgate.audit.regenerate import RegeneratingJudge
from driftgate.audit.retokenize import acquit_other_spellings, from_text
from driftgate.audit.sample import Sample
from driftgate.audit.transcribe import transcribe
from driftgate.checks import NUMERIC_CHECKS, TRANSCRIPT_CHECKS, run_checks
from driftgate.engines import Engine
from driftgate.engines.plain import Plain
from driftgate.engines.rows import NotLogprobs
from driftgate.evidence import (
    STAND_IN,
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
from driftgate.wire.jsontext import dump
from driftgate.wire.reply import usage

MAX_CHOICES = 16
"""Of a reply with more distinct choices, this many are drawn at random."""

_OF_OWN_TOKENS = ("text", "stop")
"""These need the candidate's own ids. On ids that were looked up, they would only test the lookup."""


class Examination:
    def __init__(self, sample: Sample, reply: ReadReply, reference: Reference, rng: random.Random) -> None:
        assert sample.engine is not None
        self._sample = sample
        self._record = sample.record
        self._candidate: Engine = sample.engine
        self._reference = reference
        self._rng = rng
        self._reply = reply
        self._long = reply.long
        self._speller: Session | None = None
        self._request = reply.request
        self._model = self._candidate.served_model(self._request.model)
        self._from_text = sample.record.evidence == "text"
        self._policy = sample.run.policy.without(sample.record.waived)

    async def run(self) -> None:
        """Fill in the sample's record. Raises `Unauditable` or `AuditError` where that is the outcome."""
        record = self._record
        reply, seen = await self._read(), self._reply.delivered
        self._describe(reply)
        chosen = _distinct(reply, seen, self._rng)
        record.counted_choice = self._rng.choice(chosen).index
        choices = []
        problem: Unauditable | AuditError | None = None
        for served in chosen:
            policy = self._policy_for(served)
            transcript = Transcript(
                _as_reported(served),
                reply.decoding,
                asked(self._request),
                seen[served.index],
                reply.usage if len(reply.choices) == 1 else None,
                enforces_calls=self._candidate.enforces_calls and self._request.api == "chat",
            )
            choices.append(choice := Choice(served, {}))
            try:
                if not isinstance(problem, AuditError):
                    transcript = await self._judge(choice, transcript, policy)
            except (Unauditable, AuditError) as why:
                problem = why
            choice.own = await aside(self._long, run_checks, TRANSCRIPT_CHECKS, transcript, policy)
        record.scoring_fault = self._reference.trust.fault
        try:
            conclude(record, choices, problem, empty=not any(each.text for each in seen.values()))
        finally:
            await self._keep(choices, seen, ask=not isinstance(problem, AuditError))

    def _policy_for(self, served: Served) -> Policy:
        spelled = served.true_ids is None and any(token >= STAND_IN for token in served.token_ids)
        looked_up = self._from_text or spelled
        return self._policy.without(
            [*_OF_OWN_TOKENS * looked_up, *["prompt"] * (self._from_text or not served.prompt_ids)]
        )

    async def _judge(self, choice: Choice, transcript: Transcript, policy: Policy) -> Transcript:
        if not (choice.served.token_ids or choice.served.true_ids):
            return transcript
        session = await self._session()
        self._speller = session if session.engine.tokenises else None
        session.fit(choice.served)
        doubt = self._doubt(choice.served, session)
        listed = choice.served if choice.served.names else None
        served = await with_ids(choice.served, self._candidate, self._model, session)
        choice.served = served = await with_prompt(served, self._request, session)
        decoding = transcript.decoding
        # Engines differ in their defaults, so one's penalty is no fault by the lights of another.
        foreign = not (session.engine.takes_ids and session.engine.name == self._candidate.name)
        if (
            decoding.greedy
            and foreign
            and (self._candidate.steers or shows_own_defaults(served, self._candidate))
        ):
            decoding = replace(decoding, steered=True)
        if any(policy.action(name) != "off" for name in NUMERIC_CHECKS):
            parts = session, served, decoding, policy, self._rng, choice.judgement
            if session.engine.takes_ids:
                await Judge(*parts).run()
            else:
                await RegeneratingJudge(*parts, (self._candidate, self._model, self._request)).run()
        if self._from_text:
            await acquit_other_spellings(served, choice.judgement, session)
        if foreign and not self._candidate.identity.sampler:
            acquit_default_penalty(served, choice.judgement)
        if doubt and choice.judgement.confirmed:
            choice.judgement.confirmed, choice.judgement.flagged = [], True
            raise doubt
        transcript = replace(transcript, served=served, listed=listed, decoding=decoding)
        return await transcribe(
            transcript, self._request, self._candidate, session, policy, first=served.index == 0
        )

    def _doubt(self, served: Served, session: Session) -> Unauditable | None:
        """What, other than a fault, could make this choice's numbers differ from the reference's."""
        request, candidate = self._request, self._candidate
        same_rendering = request.portable or (
            request.api == request.endpoint and candidate.name == session.engine.name != Plain.name
        )
        assumed = self._from_text or not (served.prompt_ids and session.engine.takes_ids)
        if assumed and not (same_rendering and served.prompt_tokens):
            return Unauditable(
                "prompt_unknown", "a limit was passed, but the two prompts may not be the same"
            )
        if (
            candidate.values is None
            and any(served.rows)
            and (request.body.get("temperature") != 0 or request.penalised)
        ):
            return Unauditable(
                "logprobs_unknown",
                "a limit was passed, but the candidate's logprobs may not be raw. "
                "Give --candidate-key, or --candidate-logprobs",
            )
        return None

    async def _session(self) -> Session:
        return await self._reference.session(self._candidate.identity.models, self._model, self._record.cost)

    async def _read(self) -> Reply:
        request, candidate, chunks = self._request, self._candidate, self._reply.chunks
        if self._record.evidence == "logprobs":
            await candidate.learn_values(self._model)
        try:
            with candidate.connection.reading("the request", letting=NotLogprobs):
                if self._from_text:
                    decoding, seen = candidate.decoding(request), self._reply.delivered
                    return await from_text(request, decoding, seen, usage(chunks), await self._session())
                reply = await candidate.read(request, chunks)
        except NotLogprobs:
            raise Unauditable(*NOT_LOGPROBS) from None
        if not self._reply.whole:
            reply = replace(reply, choices=[replace(each, complete=False) for each in reply.choices])
        has_rows = any(any(each.rows) for each in reply.choices)
        return allowing_for_values(reply, request, candidate) if has_rows else reply

    def _describe(self, reply: Reply) -> None:
        record, traits, model = self._record, self._record.traits, self._model
        traits.model = model if model in self._candidate.identity.models else None
        traits.prompt_tokens = max(each.prompt_tokens for each in reply.choices)
        traits.reply_tokens = max(len(each.true_ids or each.token_ids) for each in reply.choices)
        traits.cache_hit = None if reply.cached_tokens is None else bool(reply.cached_tokens)

        def digest(*parts: object) -> str:
            return fingerprint(dump([model, *parts]))

        bare = self._request.bare(None).body
        prompts = sorted({digest(each.prompt_ids or bare) for each in reply.choices})
        replies = sorted({digest(each.true_ids or each.token_ids) for each in reply.choices})
        record.fingerprint = digest(prompts, replies)
        record.prompt_fingerprint = digest(prompts)
        seed = self._request.body.get("seed")
        record.seed_fingerprint = (
            fingerprint(dump(seed % 2**32)) if type(seed) is int and seed != -1 else None
        )

    async def _keep(self, choices: list[Choice], seen: dict[int, Delivered], ask: bool) -> None:
        record, wanted = self._record, self._sample.keep_content
        if not (wanted == "all" or (wanted == "violations" and record.findings)):
            return
        record.content = keep.content(self._sample.request, self._model, choices, seen)
        if not ask or self._speller is None:
            return
        shown = record.findings[0].choice if record.findings else choices[0].served.index
        suspects = {at for each in record.findings for at in (each.position, *each.suspects)}
        kept = next(each for each in record.content["choices"] if each["index"] == shown)
        await keep.name_tokens(kept, suspects, self._speller.engine, self._speller.model)


def _distinct(reply: Reply, seen: dict[int, Delivered], rng: random.Random) -> list[Served]:
    """Choices that differ in their tokens, numbers or text. Equal ones would get the same judgement."""
    choices = reply.choices
    if len(choices) > MAX_CHOICES:
        choices = sorted(rng.sample(choices, MAX_CHOICES), key=lambda each: each.index)
    bare = [(replace(each, index=0), seen[each.index]) for each in choices]
    return [each for at, each in enumerate(choices) if bare[at] not in bare[:at]]


def _as_reported(served: Served) -> Served:
    """For the checks that still run if the reference cannot help to place the rows."""
    if served.true_ids is None:
        return served
    return replace(served, token_ids=served.true_ids, rows=[{} for _ in served.true_ids])
