"""Asking the reference whether an option that no check can allow for explains a finding.

The reference answers the request twice, with the options and without. If the prompt, the tokens, their
logprobs, the text and the ending are the same, the options do nothing, and the finding stands.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from driftgate.audit.calls.session import Session
from driftgate.audit.questions.rendering import shortened
from driftgate.core.apis import APIS, PATHS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import AuditError, Delivered, Reason, Served, Unauditable, fingerprint
from driftgate.core.wire.jsontext import Json, dump, without
from driftgate.core.wire.reply import delivered, parts_by_choice, usage
from driftgate.core.wire.resending import NOT_FOR_TRIALS, without_routing
from driftgate.engines import OBSERVED_TOP_K, Engine
from driftgate.engines.rows import MAX_ALTERNATIVES

MAX_REMEMBERED = 1024
MIN_TRIAL_TOKENS, MAX_TRIAL_TOKENS = 16, 256

_SAME_LOGPROBS = 0.03
"""The mean difference, in nats, that two runs of one request may have."""

_PRIVATE = re.compile(rb"(?i)(?:api|access).?(?:key|token)|secret|password|credential|authoriz|://")

_answers: WeakKeyDictionary[Engine, dict[str, bool]] = WeakKeyDictionary()
"""For each build of the reference, a cache from `Options._key` to whether those options change a reply."""


class Unsettled(Unauditable):
    def __init__(self, why: str) -> None:
        super().__init__(Reason.OPTION_UNSETTLED, f"an unknown option may explain a finding, and {why}")


@dataclass(frozen=True, slots=True)
class _Answer:
    seen: Delivered
    counts: tuple[int, int] | None
    ids: tuple[list[int], list[int]] | None = None
    logprobs: list[float] = field(default_factory=list)

    def matches(self, other: Self) -> bool:
        apart = sum(abs(ours - theirs) for ours, theirs in zip(self.logprobs, other.logprobs, strict=False))
        same = (self.seen, self.counts, self.ids) == (other.seen, other.counts, other.ids)
        return same and apart <= _SAME_LOGPROBS * len(self.logprobs)


class Options(NamedTuple):
    """One request's options that no check can allow for. `model` is the candidate's name for the model."""

    request: GenerationRequest
    candidate: Engine
    model: str | None
    session: Session

    @staticmethod
    def of(request: GenerationRequest) -> Json:
        """The options, without routing and credential fields, which change no reply and are never sent on."""
        return without_routing(request.opaque)

    @property
    def known_to_matter(self) -> bool | None:
        return _answers.get(self.session.engine, {}).get(self._key)

    async def matter(self, served: Served) -> bool:
        """Whether the options change the reference's reply.

        Raises `Unsettled` if that cannot be found out.
        """
        if (known := self.known_to_matter) is not None:
            return known
        engine, candidate = self.session.engine, self.candidate
        if not engine.same_engine_as(candidate):
            raise Unsettled("the reference is another engine, which cannot vouch for the candidate's options")
        if _PRIVATE.search(dump(self.of(self.request))):
            raise Unsettled("it may hold a credential or an address, so it was not sent to the reference")
        try:
            matter = await self._change_answer(engine, self.session.model, served)
            newer = not matter and engine.identity.version != candidate.identity.version
            if newer and await self._change_answer(candidate, self.model, served):
                raise Unsettled("only the candidate's version acts on it")
        except AuditError as error:
            raise Unsettled(error.detail) from error
        answers = _answers.setdefault(engine, {})
        answers[self._key] = matter
        if len(answers) > MAX_REMEMBERED:
            del answers[next(iter(answers))]
        return matter

    @property
    def _key(self) -> str:
        """The cache key. It includes whether the request is greedy, since sampler options then do nothing."""
        request = self.request
        kind = str(self.candidate.identity), self.model, request.api, request.decoding.greedy
        return fingerprint(dump([*kind, sorted(self.of(request).items())]))

    async def _change_answer(self, engine: Engine, model: str | None, served: Served) -> bool:
        """Whether the options change the reply.

        The difference must repeat, since noise can change a reply too.
        """
        body = self._trial(served)
        body["model"] = model
        plain = without(body, self.request.opaque)
        first = [await self._answer(engine, each) for each in (body, plain)]
        if first[0].matches(first[1]):
            return False
        for each, earlier in zip((body, plain), first, strict=True):
            if not earlier.matches(await self._answer(engine, each)):
                raise Unsettled(f"the {engine.connection.role} gave two answers to the same request")
        return True

    def _trial(self, served: Served) -> Json:
        """The request, unstreamed and repeatable."""
        request = self.request if self.request.translated_from else self.request.single(served.index)
        prompt = served.prompt_tokens
        length = min(max(len(served.token_ids) + 1, MIN_TRIAL_TOKENS), MAX_TRIAL_TOKENS)
        if prompt + MIN_TRIAL_TOKENS <= self.session.max_tokens:
            length = min(length, self.session.max_tokens - prompt)
        else:
            request, length = shortened(request), MIN_TRIAL_TOKENS
            prompt = len(dump(request.bare(None).body))  # a token has at least one byte
            if self.request.translated_from or prompt + length > self.session.max_tokens:
                raise Unsettled("the request is too long to try on the reference")
        body = without(without_routing(request.sent), NOT_FOR_TRIALS)
        api = APIS[request.api]
        body |= {api.length_field: length, **api.unstored}
        if type(least := body.get("min_tokens")) is int:
            body["min_tokens"] = min(least, length)
        if not request.decoding.greedy:
            body |= api.repeatable
        return body

    async def _answer(self, engine: Engine, body: Json) -> _Answer:
        request = GenerationRequest.of(self.request.api, body)
        with_rows = request.translated_from is None and engine.dialect.reports_on(request)
        sent = engine.for_recording(request, OBSERVED_TOP_K) if with_rows else body
        answer = await engine.connection.call(PATHS[request.api], sent, MAX_TRIAL_TOKENS * MAX_ALTERNATIVES)
        try:
            with engine.connection.reading("a request"):
                chunks = request.as_chunks([answer])
                seen, counts = delivered(parts_by_choice(chunks))[0], usage(chunks)
                if not with_rows:
                    return _Answer(seen, counts)
                own = (await engine.read(request, chunks)).choices[0]
        except (Unauditable, AuditError) as why:
            raise Unsettled(f"the {engine.connection.role}'s own reply could not be read") from why
        logprobs = [row.get(token, 0.0) for token, row in zip(own.token_ids, own.rows, strict=True)]
        return _Answer(seen, counts, (own.prompt_ids, own.true_ids or own.token_ids), logprobs)
