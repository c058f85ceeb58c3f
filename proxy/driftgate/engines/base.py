"""The calls that driftgate makes to a server of any engine, once it knows which engine that is."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import ClassVar

from driftgate.core.apis import PATHS
from driftgate.core.apis.asked import NO_PENALTIES
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import AuditError, Reply, Row, Served, Unauditable
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.wire.jsontext import Json
from driftgate.engines.capabilities import SaltedCache, Tokenizer
from driftgate.engines.connection import Connection, InvalidCall
from driftgate.engines.dialect import Dialect
from driftgate.engines.identity import Identity
from driftgate.engines.learned import Learned
from driftgate.engines.logprob_kind import QUESTION, LogprobKind, measure
from driftgate.engines.rows import MAX_ALTERNATIVES, NotLogprobs
from driftgate.engines.tokenizer import ModelTokenizer

_MAX_TOKENIZERS = 256


class Engine(ABC):
    """One build at one URL. A subclass also inherits from each capability that its engine has."""

    name: ClassVar[str]
    """The value of `--candidate-engine` that selects it."""
    dialect_class: ClassVar[type[Dialect]]
    loads_on_demand: ClassVar[bool] = False
    """A request for one of the server's listed models may unload another."""

    def __init__(self, connection: Connection, identity: Identity, kind: LogprobKind | None = None) -> None:
        """`kind` is what the operator says this server's logprobs are."""
        self.connection = connection
        self.identity = identity
        self.dialect = self.dialect_class(identity)
        self.on_detail: Callable[[bool], None] = lambda another_build: None
        """Called when a reply has set `identity.detail`. The argument is true if that replaced a detail."""
        self._initial_kind = kind or self.dialect.quirks.logprobs
        self._learning = asyncio.Lock()
        self._tokenizers: dict[str | None, ModelTokenizer] = {}
        self.forget_settings()

    @classmethod
    def recognises(cls, model: Json) -> bool:
        """Whether an entry of `/v1/models` comes from this engine."""
        return model.get("owned_by") == cls.name

    @classmethod
    @abstractmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        """Ask the server which build it is. `models` is its answer to `/v1/models`."""

    @abstractmethod
    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        """The tokens and logprobs in the reply to a request that the dialect's `observe` edited."""

    @abstractmethod
    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        """A body that asks for `top_k` logprobs and, if it can, ids, a cold cache and no default penalty."""

    async def as_understood(self, request: GenerationRequest) -> GenerationRequest:
        """The request without the fields that this engine ignores, and with the server's known defaults."""
        return request

    def note_build(self, chunks: list[Json]) -> None:  # noqa: B027
        """Update `identity.detail` from a reply, on engines whose replies name their build."""

    def same_engine_as(self, other: "Engine") -> bool:
        """Whether both servers run the same software, and so should treat a request's fields alike."""
        return self.name == other.name

    def tokenizer(self, model: str | None) -> ModelTokenizer | None:
        if not isinstance(self, Tokenizer):
            return None
        if len(self._tokenizers) > _MAX_TOKENIZERS:  # a server that lists no models may accept any name
            self._tokenizers.clear()
        return self._tokenizers.setdefault(model, ModelTokenizer(self, self.connection, model))

    async def ask(self, request: GenerationRequest, body: Json | None = None) -> Reply:
        """Send driftgate's own unstreamed request: `body` if given, or else `request` with audit fields."""
        body = body or request.sent | self.dialect.observe(request).fields
        room = (request.body.get("max_tokens") or 0) * MAX_ALTERNATIVES
        answer = await self.connection.call(PATHS[request.api], body, room)
        try:
            with self.connection.reading("a request", reraise=NotLogprobs):
                return await self.read(request, request.as_chunks([answer]))
        except Unauditable as why:
            raise self.connection.bad_reply(str(why)) from why

    @asynccontextmanager
    async def caching(self, salt: str | None, prompt: list[int], exclusive: bool) -> AsyncIterator[Json]:
        """The fields that let a call about `prompt` use the cache under `salt`. None means a cold cache."""
        yield {"cache_salt": salt or fresh_salt()} if isinstance(self, SaltedCache) else {}

    def forcing(self, request: GenerationRequest, text: str) -> Json:
        """The fields that make the server write exactly `text` in reply to a request. Empty if it cannot."""
        return {}

    async def uses_grammar(self, model: str | None, request: GenerationRequest) -> bool | None:
        """Whether a grammar constrains this request's optional tool calls. None if that is not known."""
        return None

    async def markup_of(self, request: GenerationRequest, calls: Sequence[tuple[str, str]]) -> str | None:
        """The chat template's text from these tool calls onward. Needed only if streams hide their tokens."""
        return None

    # The rest is about settings of the server that no route reports, and that only a trial request shows.

    def forget_settings(self) -> None:
        """Drop what trials have shown, because a restarted server may have other settings."""
        self.logprob_kind = self._initial_kind
        """What this server's logprobs are. `learn_logprob_kind` replaces an assumption with a measurement."""
        self.penalties = self.identity.penalties
        """The penalties known to be among the server's defaults. `learn_penalties` may find more."""
        self._learn_after = 0.0
        self._penalties = Learned[None]()

    @property
    def steers_unboundedly(self) -> bool:
        """Whether a default setting changes greedy picks in a way that the checks cannot allow for."""
        return self.identity.steers and not self.penalties

    async def learn_logprob_kind(self, model: str | None) -> None:
        """Measure `logprob_kind` once. If the trial is inconclusive, it is tried again after a minute."""
        async with self._learning:
            if self.logprob_kind.assumed and time.monotonic() >= self._learn_after:
                self._learn_after = time.monotonic() + 60
                with suppress(AuditError, Unauditable):
                    await self.measure_logprob_kind(model)

    async def measure_logprob_kind(self, model: str | None) -> LogprobKind | None:
        async def rows(settings: Json) -> list[Row]:
            return (await self.trial_reply(model, settings)).rows

        measured = await measure(rows, self.dialect.quirks.logprobs)
        self.logprob_kind = measured or self.logprob_kind
        return measured

    async def learn_penalties(self, model: str | None) -> None:
        """Add any default penalties that the identity does not show, once. Only a reference is asked."""

        async def learn() -> None:
            found = await self._default_penalties(self.dialect.served_model(None) or model)
            self.penalties = replace(found, repetition=found.repetition or self.penalties.repetition)

        await self._penalties.get(learn)

    async def _default_penalties(self, model: str | None) -> Penalties:
        """Overridden by engines whose defaults can hold a penalty that their identity does not show."""
        return self.penalties

    async def trial_reply(self, model: str | None, settings: Json) -> Served:
        """The server's reply to a fixed question, under these sampler settings."""
        asked = {"model": model, **settings}
        asked |= {"cache_salt": fresh_salt()} if isinstance(self, SaltedCache) else {}
        try:
            chat = asked | {"messages": [{"role": "user", "content": QUESTION}]}
            reply = await self.ask(GenerationRequest("chat", chat))
        except InvalidCall:  # the model may have no chat template
            reply = await self.ask(GenerationRequest("completions", asked | {"prompt": QUESTION}))
        return reply.choices[0]

    async def sampler_defaults(self, reference: "Engine", model: str | None) -> Mapping[str, float]:
        """The sampler settings to hold this candidate to, where a request has none. Unknown ones are omitted.

        An engine that does not report its own defaults may take them from the `reference`.
        """
        return dict(self.identity.sampler)

    async def repeated_draws(self, reference: "Engine", model: str | None, ids: list[int]) -> frozenset[int]:
        """The positions of a sampled reply that may have reused the random numbers of an earlier draw.

        Call it once for each reply of this candidate, since it remembers the replies that it has seen.
        """
        return frozenset()


def without_default_penalties(request: GenerationRequest) -> Json:
    """The request's body, with each penalty that it leaves to the server's default turned off."""
    return request.body | {name: request.body.get(name) or off for name, off in NO_PENALTIES.items()}


def fresh_salt() -> str:
    """A `cache_salt` that no request has used, so the server can read nothing from its prefix cache."""
    return secrets.token_hex(16)
