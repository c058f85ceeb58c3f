"""An audit's calls to the reference server: under the right model name, throttled, and counted."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from driftgate.audit.calls.call_meter import CallMeter
from driftgate.audit.calls.prefixes import SentPrefixes
from driftgate.audit.calls.shared_cache import SharedCache
from driftgate.audit.calls.throttle import Throttle
from driftgate.audit.calls.trust import Trust
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Cost, Reason, Served, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.engines import (
    Engine,
    ModelTokenizer,
    Prober,
    ReplyScorer,
    RequestScorer,
    Scorer,
    Scoring,
    Server,
)
from driftgate.engines.base import fresh_salt
from driftgate.engines.call_size import SHORT_TOKENS
from driftgate.engines.capabilities import Continuation, Probe
from driftgate.engines.plain import spellings
from driftgate.settings import AuditSettings, GeneratingSettings, ServeSettings, Settings

_ANY_LENGTH = 1 << 24
"""The cap on tokens when neither the settings nor the reference's context length give one."""


class ReferenceServer:
    """What all audits share of the reference: its throttle, its cache, and whether its scoring is trusted."""

    def __init__(self, server: Server, settings: Settings, serves_users: bool) -> None:
        self.server = server
        self.settings = settings
        self.is_candidate = isinstance(settings, AuditSettings) and settings.audits_itself
        has_clients = self.is_candidate and isinstance(settings, ServeSettings)
        self.throttle = Throttle(settings.reference_tokens_per_second, shares_time=has_clients)
        self.trust = Trust("scoring", "Auditing by probes")
        self.cache = SharedCache(
            isinstance(settings, GeneratingSettings)
            and settings.reference_cache == "warm"
            and not self.is_candidate
        )
        self.remote_images = settings.remote_images if isinstance(settings, GeneratingSettings) else "skip"
        self.separate = not serves_users
        """False if the reference has the candidate's URL."""
        # On vLLM, logprob_token_ids wipes the logprobs of every other request in its batch.
        self.exclusive = settings.probe == "token-ids" and not serves_users
        self.prefixes = SentPrefixes()

    def meter(self, cost: Cost) -> CallMeter:
        return CallMeter(self.throttle, self.prefixes, cost)

    async def session(
        self, served_models: tuple[str, ...], model: str | None, cost: Cost, client_salt: object = None
    ) -> "Session":
        """`model` is one of the candidate's `served_models`. The calls are counted in `cost`."""
        engine = await self.server.require()
        meter = self.meter(cost)
        engine.connection.meter_with(meter)
        scorer = engine if isinstance(engine, Scorer) and await engine.offers_scoring() else None
        listed, role = engine.identity.models, engine.connection.role
        model = model_there(model, served_models, listed, self.settings.model_map, role)
        return Session(self, engine, model, engine.tokenizer(model), scorer, cost, meter, client_salt)


def model_there(
    model: str | None,
    served: tuple[str, ...],
    listed: tuple[str, ...],
    mapped: Mapping[str, str],
    role: str = "reference",
) -> str | None:
    """The reference's name for a model of the candidate. `served` and `listed` are their lists of models.

    Scoring an adapter's reply on the base model would convict it, so two different names are taken for the
    same model only if each server has just one.
    """
    names = spellings(model) if model else ()
    if there := next((mapped[name] for name in names if name in mapped), None):
        return there
    if there := next((name for name in names if name in listed), None):
        return there
    if not listed:
        return model
    if len(listed) == 1 and served == (model,):
        return listed[0]
    raise Unauditable(Reason.MODEL_UNMAPPED, f"the {role} does not list the model. Use --model-map.")


@dataclass(frozen=True, slots=True)
class Session:
    """One audit's use of the reference."""

    server: ReferenceServer
    engine: Engine
    model: str | None
    tokenizer: ModelTokenizer | None
    scorer: Scorer | None
    cost: Cost
    meter: CallMeter
    client_salt: object
    """The request's own `cache_salt` and `extra_key`, which keep its cache apart from other clients'."""
    continuation: Continuation | None = None
    """Set if the prompt has images. Token ids omit them, so the reference must continue the chat instead."""
    only_top: bool = False
    """Rows must list the reference's likeliest tokens, and need not have the served one."""

    @property
    def max_tokens(self) -> int:
        limit, context = (
            self.server.settings.reference_max_tokens or _ANY_LENGTH,
            self.engine.identity.context,
        )
        return min(limit, context - 1) if context else limit

    @staticmethod
    def is_long(served: Served) -> bool:
        return served.prompt_tokens + len(served.token_ids) > SHORT_TOKENS

    def shared_salt(self, served: Served) -> str | None:
        """The salt for calls about this choice that may be warm. None if they must all be cold."""
        return self.server.cache.salt(self.engine, self.client_salt) if self.is_long(served) else None

    @property
    def text_tokenizer(self) -> ModelTokenizer:
        """The tokeniser, for an audit from text alone, which is impossible without one."""
        if not (self.tokenizer and isinstance(self.engine, Prober)):
            raise Unauditable(Reason.NO_CHECK_APPLIED, "from text alone, the reference needs a tokeniser")
        return self.tokenizer

    def fit(self, served: Served) -> Served:
        """As much of the choice as the reference may be asked to score."""
        limit = self.max_tokens
        if served.prompt_tokens >= limit:
            raise Unauditable(
                Reason.TOO_LONG, f"the prompt has {served.prompt_tokens} tokens; the cap is {limit}"
            )
        return served.first(limit - served.prompt_tokens)

    async def score(self, served: Served, salt: str | None) -> Scoring | None:
        """Score the reply in one call, or return None if that is unsafe. Only a long prompt uses `salt`."""
        engine, settings = self.engine, self.server.settings
        cold_by_choice = not isinstance(settings, GeneratingSettings) or settings.reference_cache == "cold"
        prompt, top_k = served.prompt_ids, settings.reference_top_k
        # `scorer` scores the prompt too, and a long one can run the reference out of memory. So that needs
        # both `--reference-max-tokens` and `--reference-cache cold`.
        if self.scorer and (not self.is_long(served) or (settings.reference_max_tokens and cold_by_choice)):
            if self.continuation:
                return await self.continuation.score(served.token_ids, top_k)
            return await self.scorer.score(self.model, prompt, served.token_ids, top_k)
        if self.continuation or not isinstance(engine, ReplyScorer):
            return None
        pairs = zip(served.token_ids, served.rows, strict=True)
        wanted = [list(dict.fromkeys([token, *row])) for token, row in pairs]
        salt = salt or fresh_salt()
        async with self.server.prefixes.prefilling(salt, prompt):
            scoring = await engine.score_reply(self.model, prompt, wanted, top_k, salt)
        return None if self.only_top and scoring and not scoring.lists_best else scoring

    async def score_request(self, request: GenerationRequest, served: Served) -> Scoring:
        assert isinstance(self.engine, RequestScorer)
        return await self.engine.score_request(
            request, served.token_ids, self.server.settings.reference_top_k
        )

    async def regenerate(self, request: GenerationRequest, length: int, cache: Json | None = None) -> Served:
        """The start of the reference's own greedy reply. It is cold, unless `cache` comes from `caching`."""
        greedy = GenerationRequest(request.endpoint, request.body | {"temperature": 0, "max_tokens": length})
        if not self.engine.dialect.reports_on(greedy):
            raise Unauditable(Reason.NO_CHECK_APPLIED, "the reference gives no logprobs for such a request")
        body = self.engine.for_recording(greedy, self.server.settings.reference_top_k) | (cache or {})
        with self.engine.connection.reading("a request"):
            return (await self.engine.ask(greedy, body)).choices[0]

    @asynccontextmanager
    async def probing(self, salt: str | None) -> AsyncIterator[Probe]:
        assert isinstance(self.engine, Prober)
        top_k = self.server.settings.reference_top_k
        if chat := self.continuation:
            yield lambda prefix, token, others: chat.probe(
                prefix, None if self.only_top else token, top_k, salt
            )
            return
        async with self.engine.probing(self.model, top_k, self.server.exclusive, salt) as probe:
            yield (lambda prefix, token, others: probe(prefix, None, [])) if self.only_top else probe

    @asynccontextmanager
    async def caching(self, served: Served) -> AsyncIterator[Json]:
        """The request fields that let a call about this choice use the shared cache. Empty if it may not."""
        if salt := self.shared_salt(served):
            async with self.engine.caching(salt, served.prompt_ids, self.server.exclusive) as fields:
                yield fields
        else:
            yield {}
