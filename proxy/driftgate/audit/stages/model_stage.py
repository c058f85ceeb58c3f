"""The model stage of one choice: its tokens are checked against the reference's logprobs.

Most of this module decides what can fairly be compared, given grammars, a server's default settings, and a
prompt that the candidate did not report.
"""

from contextlib import suppress
from dataclasses import replace

from driftgate.audit.calls.session import Session
from driftgate.audit.conclude import Choice
from driftgate.audit.from_text.rebuild import with_free_strings
from driftgate.audit.from_text.retokenize import acquit_other_spellings
from driftgate.audit.questions import transcribe, with_images
from driftgate.audit.questions.rendering import require_same_length
from driftgate.audit.references import judge_live
from driftgate.audit.references.judge import Judge
from driftgate.audit.stages.comparable import (
    acquit_default_penalty,
    shows_own_defaults,
    with_prompt,
)
from driftgate.audit.stages.subject import Subject
from driftgate.core.checks import NUMERIC_CHECKS, surprise
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import STAND_IN, AuditError, Reason, Served, Transcript, Unauditable
from driftgate.core.evidence.transcript import most_tokens_in
from driftgate.engines import Prober
from driftgate.engines.entries import is_whole

_SAMPLER_UNKNOWN = "a sampled reply is judged from text alone only if all the sampler's settings are known"

UNLISTED_TOKENS = 5
"""How many tokens at a reply's end may have no logprob entry: part of a character, and the end token."""


class ModelStage:
    def __init__(self, subject: Subject, choice: Choice, transcript: Transcript, session: Session) -> None:
        self.transcript = transcript
        self.agreed = False
        """The reference could check the whole reply, and the stage ran to its end, findings or not."""
        self._subject = subject
        self._policy = subject.policy
        self._choice = choice
        self._reported = choice.served
        self._session = session
        self._doubt = _doubt(subject, choice.served, session)

    async def run(self, transcript: Transcript) -> None:
        """`transcript` comes from the earlier steps. The updated one is left in `self.transcript`."""
        self.transcript = transcript
        subject, choice, session = self._subject, self._choice, self._session
        if all(self._policy.action(name) == "off" for name in NUMERIC_CHECKS):
            return
        session.fit(choice.served)
        choice.served = await with_prompt(choice.served, subject.request, session)
        require_same_length(choice.served.prompt_count, len(choice.served.prompt_ids))
        foreign = not (isinstance(session.engine, Prober) and session.engine.name == subject.candidate.name)
        await self._allow_for_steering(foreign)
        if choice.served.steered_from == 0 and not (any(choice.served.rows) or subject.from_text):
            await self._allow_for_unseen_grammar()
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
        judge.near_surprise_fail, judge.window_checks = subject.near_surprise_fail, subject.window_checks
        try:
            await judge_live(judge)
            if subject.from_text and self.transcript.decoding.greedy:
                await acquit_other_spellings(judge.served, judgement, session)
            if foreign and not (
                subject.candidate.identity.sampler or served.sampler or subject.knows_penalties
            ):
                acquit_default_penalty(served, judgement)
        except Unauditable as why:
            raise (self._unchecked_end() or why) if why.reason == Reason.CUT_SHORT else why from None
        self.withdraw_if_in_doubt()
        if unchecked := self._unchecked_end():
            raise unchecked
        self.agreed = True

    async def _allow_for_steering(self, foreign: bool) -> None:
        """Allow for grammars, and for default penalties if the reference is another engine (`foreign`)."""
        subject, choice, transcript = self._subject, self._choice, self.transcript
        decoding = transcript.decoding
        if decoding.greedy and foreign:
            own_defaults = subject.candidate.identity.steers or (
                not subject.knows_penalties and shows_own_defaults(choice.served, subject.candidate)
            )
            decoding = replace(decoding, steered=decoding.steered or own_defaults)
        # A reply that was rebuilt from its calls or its JSON already says which positions were free.
        if subject.request.may_use_grammar and not (choice.served.unjudged or choice.served.in_strings):
            start, served = await self._grammar_start(), choice.served
            raw = subject.candidate.logprob_kind.mode == "raw" or subject.request.body.get("temperature") == 0
            choice.served = replace(
                served,
                steered_from=start,
                masked_from=(len(served.token_ids) if start is None else start) if raw else 0,
                rows_show_grammar=decoding.masked and subject.candidate.dialect.quirks.samples_as_asked,
            )
        self.transcript = replace(transcript, served=choice.served, decoding=decoding)

    async def _allow_for_unseen_grammar(self) -> None:
        request, choice, session = self._subject.request, self._choice, self._session
        asked = self.transcript.asked
        if (
            (asked.must_call or asked.schema is not None)
            and session.tokenizer
            and isinstance(session.engine, Prober)
        ):
            choice.served = await with_free_strings(
                choice.served, request, self.transcript.decoding.greedy, session
            )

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
        # The candidate remembers these draws, so after a window the final audit would see them as repeats.
        if not subject.is_window:
            repeated = await subject.candidate.repeated_draws(session.engine, session.model, served.token_ids)
            served = replace(served, unjudged=served.unjudged | repeated)
        # The reply has no tool call, so probably no grammar applied.
        if subject.from_text and served.steered_from is not None:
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
        with suppress(AuditError):  # if this fails, the checks just allow for a grammar
            in_force = await candidate.uses_grammar(subject.model, subject.request)
        same_build = (candidate.name, candidate.identity.version) == (
            session.engine.name,
            session.engine.identity.version,
        )
        if in_force is None and same_build:
            in_force = await session.engine.uses_grammar(session.model, subject.request)
        return None if in_force is False else start

    def withdraw_if_in_doubt(self) -> None:
        judgement = self._choice.judgement
        if self._doubt and judgement.confirmed:
            judgement.confirmed, judgement.flagged = [], True
            raise self._doubt

    def _unchecked_end(self) -> Unauditable | None:
        """Why the reply's end went unchecked, if it did. Such a reply cannot be clean."""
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
        unlisted = UNLISTED_TOKENS + most_tokens_in(stops)
        counted = 0 if subject.from_text else subject.generated or 0
        if _dropped_text(self._reported, served) or counted > known + unlisted:
            return Unauditable(
                Reason.CUT_SHORT, "some of the reply's tokens are not known, so they are unchecked"
            )
        return None


def looked_up(reported: Served) -> bool:
    """Whether the candidate named its tokens by their bytes, and gave no ids."""
    return reported.true_ids is None and any(token >= STAND_IN for token in reported.token_ids)


def _dropped_text(reported: Served, served: Served) -> bool:
    """Whether tokens were dropped as unknown, other than an end token or an unfinished last character."""
    if not (served.dropped and looked_up(reported)):
        return served.dropped > 0
    names = [reported.names.get(token, b"?") for token in reported.token_ids[-served.dropped :]]
    spelled = any(is_whole(name) and not SPECIAL.fullmatch(name.decode()) for name in names)
    return spelled or served.dropped > UNLISTED_TOKENS


def _doubt(subject: Subject, served: Served, session: Session) -> Unauditable | None:
    """What, other than a fault, could make this choice's numbers differ from the reference's."""
    request, candidate = subject.request, subject.candidate
    if request.has_remote_images:
        return Unauditable(Reason.MULTIMODAL, "a limit was exceeded, but a remote image may have changed")
    if request.outgrows_context(served.prompt_tokens + len(served.token_ids)):
        return Unauditable(Reason.TOO_LONG, "a limit was exceeded, but the reply outgrew its own num_ctx")
    counted = served.prompt_count or not subject.from_text
    same_rendering = request.portable or (
        (request.api == request.endpoint or (candidate.dialect.quirks.translation.known and counted))
        and candidate.same_engine_as(session.engine)
    )
    assumed = subject.from_text or not (served.prompt_ids and isinstance(session.engine, Prober))
    if assumed and not (same_rendering and served.prompt_tokens):
        return Unauditable(
            Reason.PROMPT_UNKNOWN, "a limit was exceeded, but the two prompts may not be the same"
        )
    if (
        candidate.logprob_kind.assumed
        and any(served.rows)
        and (request.body.get("temperature") != 0 or request.penalised)
    ):
        return Unauditable(
            Reason.LOGPROBS_UNKNOWN,
            "a limit was exceeded, but the candidate's logprobs may not be raw. "
            "Give --candidate-key, or --candidate-logprobs",
        )
    return None
