"""From a collected sample to its record: read the reply, and have each of its choices judged."""

import random
from dataclasses import replace

from driftgate.audit.calls.session import ReferenceServer, Session
from driftgate.audit.conclude import Choice, Problem, conclude
from driftgate.audit.from_text.retokenize import from_text
from driftgate.audit.questions import with_images, witness
from driftgate.audit.questions.options import Options, Unsettled
from driftgate.audit.reading import ReadReply
from driftgate.audit.sample import Sample
from driftgate.audit.stages import kept_content
from driftgate.audit.stages.comparable import NOT_LOGPROBS, allowing_for_penalties, allowing_for_processing
from driftgate.audit.stages.steps import Stages, reference_is_gone
from driftgate.audit.stages.subject import Subject
from driftgate.core.apis.asked import asked
from driftgate.core.apis.conversations import Conversations
from driftgate.core.checks import CHECKS, TRANSCRIPT_CHECKS, CheckResult, Fact, delivery
from driftgate.core.checks.delivery import prose
from driftgate.core.evidence import (
    SAMPLING_BETS,
    AuditError,
    Delivered,
    Reason,
    Reply,
    Served,
    Transcript,
    Unauditable,
    fingerprint,
)
from driftgate.core.policy import Policy, run_checks
from driftgate.core.wire.jsontext import dump_quickly
from driftgate.core.wire.reply import cached_tokens, count, usage
from driftgate.engines import Engine
from driftgate.engines.rows import NotLogprobs
from driftgate.engines.tasks import run_in_thread

MAX_CHOICES = 16
"""Of a reply with more distinct choices, this many are drawn at random."""

_NO_HISTORY = (
    Reason.STATEFUL,
    "its earlier turns were not sampled, and the candidate does not tell its prompt",
)

_SUSPICIOUS_BET = 9.0
"""A sampling bet that gains this many nats is suspicious: only 1 honest reply in 8,000 reaches it."""


class Examination:
    def __init__(
        self,
        sample: Sample,
        reply: ReadReply,
        reference: ReferenceServer,
        conversations: Conversations,
        rng: random.Random,
    ) -> None:
        assert sample.engine is not None
        self._sample = sample
        self._record = sample.record
        self._candidate: Engine = sample.engine
        self._reference = reference
        self._conversations = conversations
        self._rng = rng
        self._reply = reply
        self._long = reply.long
        self._opened: Session | None = None
        self._request = reply.request
        self._model = self._candidate.dialect.served_model(self._request.model)
        self._from_text = sample.record.evidence == "text"
        self._policy = sample.run.policy.without(sample.record.waived)

    async def run(self) -> None:
        """Fill in the sample's record. Raises `Unauditable` or `AuditError` where that is the outcome."""
        record = self._record
        reply, seen = await self._read(), self._reply.delivered
        if self._request.lacks_history:
            if not (prompt := reply.choices[0].prompt_ids):
                raise Unauditable(*_NO_HISTORY)
            if not self._sample.is_window:
                record.conversation, record.earlier_steps = self._conversations.note({"prompt": prompt})
        self._describe(reply)
        chosen = _distinct(reply, seen, self._rng)
        record.counted_choice = self._rng.choice(chosen).index
        single = len(reply.choices) == 1
        counts = usage(self._reply.chunks) if single and self._reply.whole else None
        subject = Subject(
            self._request,
            self._candidate,
            self._model,
            self._policy,
            self._from_text,
            counts[1] if counts else None,
            self._rng,
            self._sample.run.tally.near_surprise_fail,
            self._reply.continued,
            self._sample.window_checks,
            self._sample.is_window,
        )
        wanted = asked(self._request)
        choices: list[Choice] = []
        problems: list[Problem] = []
        for served in chosen:
            transcript = Transcript(
                _as_reported(served),
                reply.decoding,
                wanted,
                seen[served.index],
                reply.usage if single else None,
                enforces_calls=self._candidate.dialect.quirks.enforces_calls,
                whole=self._reply.whole,
            )
            choices.append(await self._examine(subject, served, transcript, problems))
        if Options.of(self._request):
            await self._settle_options(choices, problems)
        record.scoring_fault = self._reference.trust.fault
        record.cache_fault = self._reference.cache.trust.fault
        errors = [each for each in problems if isinstance(each, AuditError)]
        try:
            problem = next(iter([*errors, *problems]), None)
            conclude(record, choices, problem, empty=not any(each.text for each in seen.values()))
        finally:
            await self._keep(choices, seen, ask=not errors)
        if record.findings and self._opened and not reference_is_gone(problems):
            await self._mark_shared(choices, self._opened)

    async def _mark_shared(self, choices: list[Choice], session: Session) -> None:
        """Find out which faults of delivery the reference has too. A held reply's client does not wait."""
        record = self._record
        for choice in choices:
            transcript, index = choice.transcript, choice.served.index
            blamed = {each.check for each in record.findings if each.choice == index}
            if not (transcript and blamed & {"text", "structure"}) or transcript.witness:
                continue
            fault = await run_in_thread(self._long, delivery.fault_in, transcript)
            if not (fault and fault.certain and fault.check in blamed):
                continue
            self._sample.answer_client_early()
            transcript = await witness.with_witness(transcript, fault, self._request, session)
            if transcript.reference_does_it_too:
                found = index, fault.check
                record.findings = [
                    replace(each, shared=(each.choice, each.check) == found or each.shared)
                    for each in record.findings
                ]

    async def _examine(
        self, subject: Subject, served: Served, transcript: Transcript, problems: list[Problem]
    ) -> Choice:
        choice, stages = Choice(served, {}), None
        if (served.token_ids or served.true_ids) and not reference_is_gone(problems):
            try:
                stages = Stages(subject, choice, transcript, await self._session(), problems)
                await stages.run()
                transcript = stages.transcript
            except (Unauditable, AuditError) as why:
                problems.append(why)
        choice.own = await run_in_thread(
            self._long, run_checks, TRANSCRIPT_CHECKS, transcript, self._policy_for(served)
        )
        choice.transcript = transcript
        if self._reference.is_candidate and "health" in choice.own:
            choice.blame_contradiction()
        unread = transcript.decoded is None and any(isinstance(each, AuditError) for each in problems)
        choice.swallowed = not (self._from_text or unread) and prose.swallowed(transcript)
        if stages and choice.suspect:
            try:
                await stages.confirm_hidden_tokens()
            except (Unauditable, AuditError) as why:
                problems.append(why)
                choice.excuse(flagged=True)
        return choice

    def _policy_for(self, served: Served) -> Policy:
        """The policy without the checks that need tokens or a prompt that the candidate did not report."""
        missing = Fact.TOKENS | Fact.END_TOKENS if self._from_text else Fact.NONE
        if not (served.prompt_ids or served.prompt_count):
            missing |= Fact.PROMPT
        return self._policy.without([name for name, check in CHECKS.items() if check.needs & missing])

    async def _settle_options(self, choices: list[Choice], problems: list[Problem]) -> None:
        """Keep the findings, and the sampler's measures, only if the request's unknown options do nothing."""
        opened = None if reference_is_gone(problems) else self._opened
        options = opened and Options(self._request, self._candidate, self._model, opened)
        suspect = next((each for each in choices if each.suspect or _best_bet(each) > _SUSPICIOUS_BET), None)
        suspicious = suspect is not None
        if not (suspect or (options and options.known_to_matter is False)):
            # Only `surprise` judges a sampled reply with no logprobs, so always try its options.
            suspect = next((each for each in choices if _measured(each.judgement.results, "surprise")), None)
        # The sampler test uses this reply only if the options were already known to do nothing. Asking only
        # when its result is suspicious would bias the test.
        if not options or options.known_to_matter is not False:
            for choice in choices:
                if (drawn := choice.own.get("sampling")) and not drawn.left_out:
                    why = "an unknown option may be a setting of the sampler"
                    choice.own["sampling"] = CheckResult(findings=drawn.findings, left_out=why)
        if suspect is None:
            return
        try:
            if not options:
                raise Unsettled("the reference cannot be asked")
            if not await options.matter(suspect.served):
                return
            excuse = Unauditable(Reason.OPTION_MATTERS, "an unknown option changes the reference's reply too")
        except Unauditable as unsettled:
            excuse = unsettled
        problems.insert(0, excuse)
        for choice in choices:
            choice.excuse(flagged=isinstance(excuse, Unsettled) and (suspicious or choice.judgement.flagged))

    async def _session(self) -> Session:
        client_salt = [self._request.sent.get(name) for name in ("cache_salt", "extra_key")]
        if self._opened is None:
            models = self._candidate.identity.models
            session = await self._reference.session(models, self._model, self._record.cost, client_salt)
            self._opened = with_images.continuing(session, self._request) if self._request.images else session
        return self._opened

    async def _read(self) -> Reply:
        request, candidate, chunks = self._request, self._candidate, self._reply.chunks
        if self._from_text and request.lacks_history:
            raise Unauditable(*_NO_HISTORY)
        if self._record.evidence == "logprobs":
            await candidate.learn_logprob_kind(self._model)
        try:
            with candidate.connection.reading("the request", reraise=NotLogprobs):
                if self._from_text:
                    seen, session = self._reply.delivered, await self._session()
                    prompt_count = count((chunks[-1].get("usage") or {}).get("prompt_tokens") or 0) * (
                        len(seen) == 1
                    )
                    told = await from_text(
                        request, candidate, seen, usage(chunks), self._reply.whole, session, prompt_count
                    )
                    return replace(told, cached_tokens=cached_tokens(chunks))
                reply = await candidate.read(request, chunks)
        except NotLogprobs:
            raise Unauditable(*NOT_LOGPROBS) from None
        if not self._reply.whole:
            reply = replace(reply, choices=[replace(each, complete=False) for each in reply.choices])
        reply = allowing_for_penalties(reply, request, candidate)
        has_rows = any(any(each.rows) for each in reply.choices)
        return allowing_for_processing(reply, request, candidate) if has_rows else reply

    def _describe(self, reply: Reply) -> None:
        record, traits, model = self._record, self._record.traits, self._model
        traits.model = model if model in self._candidate.identity.models else None
        traits.prompt_tokens = max(each.prompt_tokens for each in reply.choices)
        traits.reply_tokens = max(
            len(each.true_ids or each.token_ids) if not each.after_gap else each.generated
            for each in reply.choices
        )
        traits.cache_hit = None if reply.cached_tokens is None else bool(reply.cached_tokens)

        def digest(*parts: object) -> str:
            return fingerprint(dump_quickly([model, *parts]))

        bare = self._request.bare(None).body
        prompts = sorted({digest(each.prompt_ids or bare, *self._request.images) for each in reply.choices})
        replies = sorted(
            {digest(*_identifying(each, self._reply.delivered[each.index])) for each in reply.choices}
        )
        record.fingerprint = digest(prompts, replies)
        record.prompt_fingerprint = digest(prompts)
        seed = self._request.body.get("seed")
        record.seed_fingerprint = (
            fingerprint(dump_quickly(seed % 2**32)) if type(seed) is int and seed != -1 else None
        )

    async def _keep(self, choices: list[Choice], seen: dict[int, Delivered], ask: bool) -> None:
        record, wanted = self._record, self._sample.keep_content
        if not (wanted == "all" or (wanted == "violations" and record.findings)):
            return
        record.content = kept_content.content(self._sample.request, self._model, choices, seen)
        if not (ask and self._opened and self._opened.tokenizer):
            return
        shown = record.findings[0].choice if record.findings else choices[0].served.index
        suspects = {at for each in record.findings for at in (each.position, *each.suspects)}
        kept = next(each for each in record.content["choices"] if each["index"] == shown)
        await kept_content.name_tokens(kept, suspects, self._opened.tokenizer)


def _identifying(served: Served, seen: Delivered) -> list[object]:
    """What tells one choice from another: its tokens, and its text too if some tokens are hidden."""
    return [served.true_ids or served.token_ids, *[seen.text] * bool(served.after_gap)]


def _best_bet(choice: Choice) -> float:
    return max(_measured(choice.own, "sampling").get(name, 0) for name in SAMPLING_BETS)


def _measured(results: dict[str, CheckResult], check: str) -> dict[str, float]:
    return results[check].measures if check in results else {}


def _distinct(reply: Reply, seen: dict[int, Delivered], rng: random.Random) -> list[Served]:
    """Choices that differ in their tokens, numbers or text. Equal ones would get the same judgement."""
    choices = reply.choices
    if len(choices) > MAX_CHOICES:
        choices = sorted(rng.sample(choices, MAX_CHOICES), key=lambda each: each.index)
    bare = [(replace(each, index=0), seen[each.index]) for each in choices]
    return [each for at, each in enumerate(choices) if bare[at] not in bare[:at]]


def _as_reported(served: Served) -> Served:
    """The choice as the transcript checks first see it, before the reference is asked anything.

    If the engine reported the token ids apart from the rows, use those ids and blank the rows, which may
    cover only some of them.
    """
    if served.true_ids is None:
        return served
    return replace(served, token_ids=served.true_ids, rows=[{} for _ in served.true_ids])
