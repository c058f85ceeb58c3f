"""Taking one choice through its three stages: the prompt, the model and the delivery.

A stage that cannot be finished does not stop the others, since any of them may still convict.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from driftgate.audit.calls.session import Session
from driftgate.audit.conclude import Choice, Problem
from driftgate.audit.from_text.ending import require_whole_text
from driftgate.audit.questions import length_limit, transcribe, witness
from driftgate.audit.questions.grammar_trial import grammar_forbids
from driftgate.audit.questions.hidden_tokens import with_hidden_tokens
from driftgate.audit.questions.rendering import with_counted, with_earlier_turns, with_rendered
from driftgate.audit.stages.comparable import (
    with_ids,
)
from driftgate.audit.stages.model_stage import UNLISTED_TOKENS, ModelStage, looked_up
from driftgate.audit.stages.subject import Subject
from driftgate.core.checks import Fact, agreement, delivery, structure
from driftgate.core.checks import text as text_check
from driftgate.core.checks.markup import thought_end
from driftgate.core.checks.schema import Unchecked
from driftgate.core.evidence import AuditError, Reason, Stage, Transcript, Unauditable
from driftgate.core.evidence.transcript import most_tokens_in
from driftgate.engines.connection import CallRefused
from driftgate.engines.tasks import MANY_TOKENS, run_in_thread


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
        self._refill: tuple[Callable[[None], Awaitable[Transcript]], list[int]] | None = None
        """If hidden tokens were filled in from a warm cache: a function to redo that, and the ids it gave."""
        self._model_stage = ModelStage(subject, choice, transcript, session)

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

        Even under a fresh salt, the probes that fill a gap read each other's cache. So while the cache is not
        trusted, filled tokens support no finding.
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
        try:
            await self._model_stage.run(self.transcript)
        finally:
            self.transcript = self._model_stage.transcript

    async def _thought(self) -> None:
        """Runs after the model stage, which finds the prompt if the candidate did not report it."""
        prompt, seen = self._choice.served.prompt_ids, self.transcript.delivered
        thinks = (seen and seen.reasoning) or thought_end(self.transcript.written or "")
        if self._policy.runs(text_check.CHECK) and thinks and prompt and self._session.tokenizer:
            opened = await transcribe.opens_thought(prompt, self._session.tokenizer)
            self.transcript = replace(self.transcript, opens_thought=opened)

    async def _parsers(self) -> None:
        """Have the reference parse the tokens and, if a difference may be harmless, write the same text."""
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
                self.transcript = await witness.with_witness(self.transcript, fault, subject.request, session)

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
            await require_whole_text(transcript, judgement, self._model_stage.agreed, tie, self._session)
            self._model_stage.withdraw_if_in_doubt()

    async def _length(self) -> None:
        subject, served, session = self._subject, self._choice.served, self._session
        if subject.from_text and not subject.generated:
            return  # `require_whole_text` has compared the text's length with the request's limit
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
        """How many tokens the choice has. An upper bound if its ids are incomplete and there is no usage."""
        served, transcript = self._choice.served, self.transcript
        known = len(served.token_ids) + served.dropped
        if self._subject.generated or served.complete:
            return max(known, self._subject.generated or 0)
        text = transcript.delivered.text if transcript.delivered else ""
        partial_characters = len(text.encode(errors="replace")) - len(text)
        held_back = most_tokens_in(transcript.asked.stops)
        return known + partial_characters + held_back + UNLISTED_TOKENS

    async def _prompt(self) -> None:
        subject, session = self._subject, self._session
        if not self._policy.wants(Fact.PROMPT) or subject.request.lacks_history:
            return
        if subject.request.has_remote_images:  # the image may have changed, and its token count with it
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
                self.transcript, subject.request, subject.candidate, self._session, not subject.is_window
            )


def reference_is_gone(problems: list[Problem]) -> bool:
    return any(each.reason in (Reason.REFERENCE_TIMEOUT, Reason.REFERENCE_UNREACHABLE) for each in problems)


def _no_such_route(why: Problem) -> bool:
    """Whether the reference's dialect or set-up offers no way to ask, as opposed to a call that failed."""
    hidden = isinstance(why, CallRefused) and why.status in (404, 405)
    return hidden or why.reason in (Reason.REFERENCE_LACKS, Reason.PROMPT_UNKNOWN)
