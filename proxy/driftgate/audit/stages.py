"""Taking one choice through its three stages: the prompt, the model and the delivery.

A stage that cannot be finished does not stop the others, since any of them may still convict.
"""

import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from driftgate.audit import length_limit, transcribe, with_images, witness
from driftgate.audit.comparable import (
    acquit_default_penalty,
    require_same_length,
    shows_own_defaults,
    with_ids,
    with_prompt,
)
from driftgate.audit.conclude import Choice, Problem
from driftgate.audit.ending import require_whole_text
from driftgate.audit.grammar_trial import grammar_forbids
from driftgate.audit.hidden_tokens import with_hidden_tokens
from driftgate.audit.judge import Judge
from driftgate.audit.references import judge_live
from driftgate.audit.rendering import with_counted, with_earlier_turns, with_rendered
from driftgate.audit.retokenize import acquit_other_spellings
from driftgate.audit.session import Session
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import NUMERIC_CHECKS, Fact, agreement, delivery, structure, surprise
from driftgate.core.checks import text as text_check
from driftgate.core.checks.markup import SPECIAL, thought_end
from driftgate.core.checks.schema import Unchecked
from driftgate.core.evidence import STAND_IN, AuditError, Reason, Served, Stage, Transcript, Unauditable
from driftgate.core.policy import Policy
from driftgate.engines import Engine, Prober
from driftgate.engines.connection import Refused
from driftgate.engines.entries import is_whole
from driftgate.engines.threads import MANY_TOKENS, run_in_thread

_SAMPLER_UNKNOWN = "a sampled reply is judged from text alone only if all the sampler's settings are known"

_UNLISTED_TOKENS = 5
"""How many tokens at a reply's end may have no logprob entry: part of a character, and the end token."""


@dataclass(frozen=True, slots=True)
class Subject:
    """What all the choices of one reply share."""

    request: GenerationRequest
    candidate: Engine
    model: str | None
    policy: Policy
    from_text: bool
    generated: int | None
    """How many tokens the candidate says that it generated, if the reply has one choice."""
    rng: random.Random
    wary: bool = False
    """See `Judge.wary`."""
    continued: bool = False
    """See `ReadReply.continued`."""


class Stages:
    """Fills in the choice's judgement and `transcript`, and adds what went wrong to `problems`."""

    def __init__(
        self,
        subject: Subject,
        choice: Choice,
        transcript: Transcript,
        session: Session,
        problems: list[Problem],
    ) -> None:
        self.transcript = transcript
        self._subject = subject
        self._policy = subject.policy
        self._choice = choice
        self._reported = choice.served
        self._session = session
        self._problems = problems
        self._agreed = False
        self._refill: tuple[Callable[[None], Awaitable[Transcript]], list[int]] | None = None
        """If hidden tokens were filled in from a warm cache: how to do that again, and what it gave."""
        self._doubt = _doubt(subject, choice.served, session)

    async def run(self) -> None:
        subject, choice = self._subject, self._choice
        choice.served = await with_ids(choice.served, subject.candidate, subject.model, self._session)
        listed = self._reported if self._reported.names else None
        self.transcript = replace(self.transcript, served=choice.served, listed=listed)
        steps: list[tuple[Stage, Callable[[], Awaitable[None]]]] = [
            ("model", self._hidden_tokens),
            ("delivery", self._text),
            ("model", self._model),
            ("delivery", self._thought),
            ("delivery", self._parsers),
            ("delivery", self._grammar),
            ("delivery", self._ending),
            ("delivery", self._length),
            ("prompt", self._prompt),
            ("model", self._sampler),
        ]
        for stage, step in steps:
            if reference_is_gone(self._problems):
                return
            try:
                await step()
            except (Unauditable, AuditError) as why:
                if stage != "model" and not subject.from_text and _no_such_route(why):
                    choice.unverified.add(stage)
                else:
                    self._problems.append(why)
        choice.unverified |= {stage for stage, unseen in self._unseen().items() if unseen}

    def _unseen(self) -> dict[Stage, bool]:
        transcript, judgement = self.transcript, self._choice.judgement
        unreached = len(judgement.rows) < len(transcript.served.token_ids) - (not transcript.cut)
        return {
            "prompt": self._policy.wants(Fact.PROMPT) and transcript.rendered is None,
            "model": judgement.method == "regeneration" and unreached,
            "delivery": self._policy.wants(Fact.TOKENS) and transcript.decoded is None,
        }

    async def _hidden_tokens(self) -> None:
        subject, before = self._subject, self.transcript
        fill = partial(with_hidden_tokens, before, subject.request, subject.candidate, self._session)
        salt = self._session.shared_salt(before.served)
        self.transcript = await fill(salt)
        self._choice.served = self.transcript.served
        if self.transcript is not before and (salt or self._session.server.cache.trust.fault):
            self._refill = fill, self.transcript.served.token_ids

    async def confirm_hidden_tokens(self) -> None:
        """Tokens that were filled in from a warm cache support a finding only if a fresh salt gives them too.

        Filling always reads some cache, so they support none while that is doubted.
        """
        if not self._refill:
            return
        (fill, filled), cache = self._refill, self._session.server.cache
        if not cache.trust.fault and (await fill(None)).served.token_ids != filled:
            cache.doubt("its cached and its cold answers give different tokens")
        if cache.trust.fault:
            self._choice.judgement.reference_fault = cache.trust.fault
            self._choice.excuse(flagged=True)

    async def _text(self) -> None:
        transcript = self.transcript
        wanted = self._policy.wants(Fact.DECODED) or transcript.asked.tools
        if not self._subject.from_text and (
            wanted or not (transcript.delivered and transcript.delivered.text)
        ):
            self.transcript = await transcribe.with_text(transcript, self._session)

    async def _model(self) -> None:
        subject, choice, session = self._subject, self._choice, self._session
        if all(self._policy.action(name) == "off" for name in NUMERIC_CHECKS):
            return
        session.fit(choice.served)
        choice.served = await with_prompt(choice.served, subject.request, session)
        require_same_length(choice.served.prompt_count, len(choice.served.prompt_ids))
        foreign = not (isinstance(session.engine, Prober) and session.engine.name == subject.candidate.name)
        await self._allow_for_steering(foreign)
        if await self._allow_for_no_logprobs():
            session = replace(session, only_top=True)
        served, judgement = choice.served, choice.judgement
        if session.continuation:
            served = await with_images.within_reach(served, session)
            choice.unverified |= (
                {"model"} if len(served.token_ids) < len(choice.served.token_ids) - 1 else set()
            )
        judge = Judge(session, served, self.transcript.decoding, subject.policy, subject.rng, judgement)
        judge.request, judge.candidate_tokenizer = subject.request, subject.candidate.tokenizer(subject.model)
        judge.wary = subject.wary
        try:
            await judge_live(judge)
            if subject.from_text and self.transcript.decoding.greedy:
                await acquit_other_spellings(judge.served, judgement, session)
            if foreign and not (subject.candidate.identity.sampler or served.sampler):
                acquit_default_penalty(served, judgement)
        except Unauditable as why:
            raise (self._unchecked_end() or why) if why.reason == Reason.CUT_SHORT else why from None
        self._withdraw_if_in_doubt()
        if unchecked := self._unchecked_end():
            raise unchecked
        self._agreed = True

    async def _allow_for_steering(self, foreign: bool) -> None:
        """Allow for grammars, and for default penalties if the reference is another engine (`foreign`)."""
        subject, choice, transcript = self._subject, self._choice, self.transcript
        decoding = transcript.decoding
        if decoding.greedy and foreign:
            own_defaults = subject.candidate.identity.steers or shows_own_defaults(
                choice.served, subject.candidate
            )
            decoding = replace(decoding, steered=decoding.steered or own_defaults)
        # A reply that was rebuilt from its calls or its JSON already says which positions were free.
        if subject.request.may_use_grammar and not (choice.served.unjudged or choice.served.in_strings):
            start, served = await self._grammar_start(), choice.served
            raw = subject.candidate.values.mode == "raw" or subject.request.body.get("temperature") == 0
            choice.served = replace(
                served,
                steered_from=start,
                masked_from=(len(served.token_ids) if start is None else start) if raw else 0,
                rows_show_grammar=decoding.masked and subject.candidate.dialect.quirks.samples_as_asked,
            )
        self.transcript = replace(transcript, served=choice.served, decoding=decoding)

    async def _allow_for_no_logprobs(self) -> bool:
        """Set a sampled reply up for the `surprise` check, if it has no logprobs. True if that was done."""
        subject, choice, decoding = self._subject, self._choice, self.transcript.decoding
        served, session = choice.served, self._session
        if decoding.greedy or any(served.rows):
            return False
        drawn = None
        usable = (
            session.tokenizer
            and isinstance(session.engine, Prober)
            and not (decoding.steered or served.penalties)
        )
        if usable and self._policy.runs(surprise.CHECK):
            drawn = await transcribe.known_sampler(subject.request, subject.candidate, session)
        if drawn is None:
            if subject.from_text:
                raise Unauditable(Reason.NO_CHECK_APPLIED, _SAMPLER_UNKNOWN)
            return False
        repeated = await subject.candidate.repeated_draws(session.engine, session.model, served.token_ids)
        served = replace(served, unjudged=served.unjudged | repeated)
        if subject.from_text and served.steered_from is not None:  # it made no call, so probably none applied
            served = replace(served, steered_from=None, guessed_from=min(served.certain, served.steered_from))
        served = replace(served, sampler=replace(drawn, listed=session.server.settings.reference_top_k))
        # If the reference may have another prompt, its draws must not fail the run.
        choice.served = replace(served, guessed_from=0) if self._doubt else served
        return True

    async def _grammar_start(self) -> int | None:
        """The first position at which a grammar may have ruled tokens out, or None if none did."""
        subject, transcript, session = self._subject, self.transcript, self._session
        if subject.request.forces_grammar:
            return 0
        seen, candidate = transcript.delivered, subject.candidate
        text = seen.content if seen and subject.from_text else transcript.written
        if (start := await transcribe.steered_from(transcript, text, session)) is None:
            return None
        in_force = None
        with suppress(AuditError):  # not knowing only makes the checks allow for a grammar
            in_force = await candidate.uses_grammar(subject.model, subject.request)
        same_build = (candidate.name, candidate.identity.version) == (
            session.engine.name,
            session.engine.identity.version,
        )
        if in_force is None and same_build:
            in_force = await session.engine.uses_grammar(session.model, subject.request)
        return None if in_force is False else start

    def _withdraw_if_in_doubt(self) -> None:
        judgement = self._choice.judgement
        if self._doubt and judgement.confirmed:
            judgement.confirmed, judgement.flagged = [], True
            raise self._doubt

    def _unchecked_end(self) -> Unauditable | None:
        """A reply is clean only if none of it was beyond the reference's reach."""
        served, subject = self._choice.served, self._subject
        known, context = len(served.token_ids), subject.candidate.identity.context
        if len(self._session.fit(served).token_ids) < known or (
            served.dropped and context and served.prompt_tokens + known >= context
        ):
            return Unauditable(
                Reason.TOO_LONG,
                "the reply runs past the context or --reference-max-tokens, so its end is unchecked",
            )
        stops = self.transcript.asked.stops * (not self.transcript.cut)
        unlisted = _UNLISTED_TOKENS + max((len(stop.encode(errors="replace")) for stop in stops), default=0)
        counted = 0 if subject.from_text else subject.generated or 0
        if _dropped_text(self._reported, served) or counted > known + unlisted:
            return Unauditable(
                Reason.CUT_SHORT, "some of the reply's tokens are not known, so they are unchecked"
            )
        return None

    async def _thought(self) -> None:
        """Runs after the model stage, which finds the prompt if the candidate did not report it."""
        prompt, seen = self._choice.served.prompt_ids, self.transcript.delivered
        thinks = (seen and seen.reasoning) or thought_end(self.transcript.written or "")
        if self._policy.runs(text_check.CHECK) and thinks and prompt and self._session.tokenizer:
            opened = await transcribe.opens_thought(prompt, self._session.tokenizer)
            self.transcript = replace(self.transcript, opens_thought=opened)

    async def _parsers(self) -> None:
        """Get the reference's reading of the tokens, and its own delivery if a difference may be harmless."""
        subject, session = self._subject, self._session
        if subject.from_text or self.transcript.decoded is None or not self._policy.wants(Fact.DECODED):
            return
        same_engine = subject.candidate.same_engine_as(session.engine)
        self.transcript = await transcribe.with_expected(
            self.transcript, subject.request, same_engine, session
        )
        if delivery.may_involve_parser(self.transcript):
            long = len(self.transcript.served.token_ids) > MANY_TOKENS
            fault = await run_in_thread(long, delivery.fault_in, self.transcript)
            if (
                fault
                and not fault.certain
                and fault.worth_asking
                and self._policy.action(fault.check) != "off"
            ):
                self.transcript = await witness.heard(self.transcript, fault, subject.request, session)

    async def _grammar(self) -> None:
        subject, transcript = self._subject, self.transcript
        asked = transcript.asked
        if not (self._policy.runs(structure.CHECK) and (asked.schema is not None or asked.tools)):
            return
        with suppress(Unchecked):
            if breach := await run_in_thread(True, structure.breach_in, transcript):
                forbids = await grammar_forbids(
                    transcript, breach, subject.request, subject.candidate, self._session
                )
                self.transcript = replace(transcript, grammar_forbids=forbids)

    async def _ending(self) -> None:
        subject, transcript, judgement = self._subject, self.transcript, self._choice.judgement
        if not subject.from_text:
            if self._policy.wants(Fact.END_TOKENS) and not looked_up(self._reported):
                self.transcript = await transcribe.with_end_tokens(transcript, self._session)
        elif (
            self._policy.runs(text_check.CHECK)
            and transcript.whole
            and judgement.rows
            and not judgement.confirmed
            and transcript.delivered
            and not (transcript.delivered.parsed or subject.request.forces_grammar)
            and not (self._session.continuation and transcript.decoding.greedy)
        ):
            tie = self._policy.limits(agreement.CHECK).tie_nats
            await require_whole_text(transcript, judgement, self._agreed, tie, self._session)
            self._withdraw_if_in_doubt()

    async def _length(self) -> None:
        subject, served, session = self._subject, self._choice.served, self._session
        if subject.from_text and not subject.generated:
            return  # `require_whole_text` has held the text to the request's limit
        most = self._generated()
        context = subject.candidate.identity.context or session.engine.identity.context
        if not (
            self._policy.wants(Fact.END_TOKENS)
            and length_limit.ended_early(self.transcript, served.prompt_tokens, most, context)
        ):
            return
        limited = self.transcript.asked.lowest_limit is not None
        if not await length_limit.reference_cuts_too(session, subject.request.endpoint, limited, most):
            self._choice.judgement.flagged = True
            raise Unauditable(
                Reason.DELIVERY_UNKNOWN,
                "the reply ended by length short of its limit, and the reference shows no such cap",
            )

    def _generated(self) -> int:
        """The choice's count of tokens or, if neither its list nor the usage tells, the most it may be."""
        served, transcript = self._choice.served, self.transcript
        known = len(served.token_ids) + served.dropped
        if self._subject.generated or served.complete:
            return max(known, self._subject.generated or 0)
        text = transcript.delivered.text if transcript.delivered else ""
        partial_characters = len(text.encode(errors="replace")) - len(text)
        held_back = max((len(stop.encode(errors="replace")) for stop in transcript.asked.stops), default=0)
        return known + partial_characters + held_back + _UNLISTED_TOKENS

    async def _prompt(self) -> None:
        subject, session = self._subject, self._session
        if not self._policy.wants(Fact.PROMPT) or subject.request.lacks_history:
            return
        if subject.request.has_remote_images:  # one that has changed may have another count of tokens
            return
        told = self._reported.prompt_ids and not subject.from_text
        if subject.continued:
            if told:
                self.transcript = await with_earlier_turns(self.transcript, subject.request, session)
        elif told:
            self.transcript = await with_rendered(
                self.transcript, subject.request, subject.candidate, session
            )
        elif self._reported.prompt_count and any(
            each.reason == Reason.PROMPT_UNKNOWN for each in self._problems
        ):
            self.transcript = await with_counted(self.transcript, subject.request, subject.candidate, session)

    async def _sampler(self) -> None:
        subject = self._subject
        if self._policy.wants(Fact.SAMPLER):
            self.transcript = await transcribe.with_sampler(
                self.transcript, subject.request, subject.candidate, self._session
            )


def reference_is_gone(problems: list[Problem]) -> bool:
    return any(each.reason in (Reason.REFERENCE_TIMEOUT, Reason.REFERENCE_UNREACHABLE) for each in problems)


def _no_such_route(why: Problem) -> bool:
    """Whether the reference's dialect or set-up offers no way to ask, as opposed to a call that failed."""
    hidden = isinstance(why, Refused) and why.status in (404, 405)
    return hidden or why.reason in (Reason.REFERENCE_LACKS, Reason.PROMPT_UNKNOWN)


def looked_up(reported: Served) -> bool:
    """Whether the candidate named its tokens by their bytes, and gave no ids."""
    return reported.true_ids is None and any(token >= STAND_IN for token in reported.token_ids)


def _dropped_text(reported: Served, served: Served) -> bool:
    """Whether tokens were dropped as unknown, other than an end token or an unfinished last character."""
    if not (served.dropped and looked_up(reported)):
        return served.dropped > 0
    names = [reported.names.get(token, b"?") for token in reported.token_ids[-served.dropped :]]
    spelled = any(is_whole(name) and not SPECIAL.fullmatch(name.decode()) for name in names)
    return spelled or served.dropped > _UNLISTED_TOKENS


def _doubt(subject: Subject, served: Served, session: Session) -> Unauditable | None:
    """What, other than a fault, could make this choice's numbers differ from the reference's."""
    request, candidate = subject.request, subject.candidate
    if request.has_remote_images:
        return Unauditable(Reason.MULTIMODAL, "a limit was passed, but a remote image may have changed")
    same_rendering = request.portable or (
        (request.api == request.endpoint or candidate.dialect.quirks.habits.known)
        and candidate.same_engine_as(session.engine)
    )
    assumed = subject.from_text or not (served.prompt_ids and isinstance(session.engine, Prober))
    if assumed and not (same_rendering and served.prompt_tokens):
        return Unauditable(
            Reason.PROMPT_UNKNOWN, "a limit was passed, but the two prompts may not be the same"
        )
    if (
        candidate.values.assumed
        and any(served.rows)
        and (request.body.get("temperature") != 0 or request.penalised)
    ):
        return Unauditable(
            Reason.LOGPROBS_UNKNOWN,
            "a limit was passed, but the candidate's logprobs may not be raw. "
            "Give --candidate-key, or --candidate-logprobs",
        )
    return None
