"""What every dialect provides, as candidate (`observe`, `read`) and as reference (`score`, `probing`)."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from driftgate.engines.connection import Connection, Refused
from driftgate.engines.entries import is_whole
from driftgate.engines.learned import Learned
from driftgate.engines.penalties import NO_PENALTIES, measure_penalties
from driftgate.engines.pieces import Pieces
from driftgate.engines.rows import LOGIT, MAX_ALTERNATIVES, NotLogprobs
from driftgate.engines.values import NOISE_NATS, QUESTION, Values, measure
from driftgate.evidence import AuditError, Decoding, Reply, Row, Served, Unauditable
from driftgate.evidence.binding import BEFORE_DETAIL
from driftgate.evidence.penalties import Penalties
from driftgate.wire.jsontext import Json
from driftgate.wire.reply import REFUSALS
from driftgate.wire.request import PATHS, GenerationRequest

UNKNOWN = "unknown"
"""The version of a server that does not tell."""

OBSERVED_TOP_K = 5
"""Alternatives asked of the candidate. KL over 5 tells builds apart as soon as KL over 20."""

_TRIAL_TOKENS = 96


@dataclass(frozen=True, slots=True)
class Identity:
    engine: str
    build: str
    """The version and the weights, as far as the server tells. A change starts a new run."""
    models: tuple[str, ...]
    context: int | None = None
    slots: int | None = None
    steers: bool = False
    """Its default settings include a penalty, so its greedy token need not be its best."""
    sampler: tuple[tuple[str, float], ...] = ()
    """The sampler's defaults, if it states them."""
    fixed_seed: bool = False
    """A request that names no seed always gets the same one, so its draws are not independent."""
    penalties: Penalties = field(default_factory=Penalties)
    """Its default penalties, if it states them and they are all that `steers`."""
    takes_adapters: bool = False
    """It says that it can load adapters."""
    detail: str = field(default="", compare=False)
    """What tells apart builds of one name, once it is known. A change of it starts a new run too.

    It makes no difference to how requests are edited, nor to waivers and recordings.
    """

    def __str__(self) -> str:
        return f"{self.engine} {self.build}"

    @property
    def in_full(self) -> str:
        """What a run is bound to."""
        return f"{self}{BEFORE_DETAIL}{self.detail}" if self.detail else str(self)

    @property
    def version(self) -> str:
        return self.build.partition(" ")[0]


@dataclass(frozen=True, slots=True)
class Observation:
    """How to make a candidate report on one request, without the client seeing it."""

    fields: Json
    """Added to the request."""
    hide: Callable[[Json], bool]
    """Takes their effects out of a chunk, in place. False if the whole chunk is such an effect."""


@dataclass(frozen=True, slots=True)
class Scoring:
    rows: list[Row]
    """One for each served token."""
    fault: str | None = None
    """What shows, without any probe, that the rows cannot be trusted."""
    prompt_count: int = 0
    """The length of the prompt, where the server rendered it itself."""
    fingerprint: object = None
    """The reply's `system_fingerprint`."""


Prober = Callable[[list[int], int, list[int]], Awaitable[Row]]
"""Given a prefix, the served token and alternatives of interest: the next-token row, by generation."""


class Engine(ABC):
    """One server, once its dialect and identity are known.

    A dialect says what it can do in the class variables, and overrides the methods that each of them names.
    """

    name: ClassVar[str]
    """As in `--candidate-engine`."""
    takes_ids: ClassVar[bool] = False
    """Whether a prompt may be token ids: `render`, `probing`, `reproduction`."""
    tokenises: ClassVar[bool] = False
    """Whether it has a tokeniser's routes: `tokenize`, `detokenize`."""
    scores: bool = False
    """Whether it can score a whole reply in one call: `score`, or without `takes_ids`, `score_request`."""
    gives_bare_ids: ClassVar[bool] = False
    """Whether it can report token ids without computing logprobs."""
    enforces_calls: ClassVar[bool] = False
    """Whether a required tool call is always held to its schema."""
    samples_as_asked: ClassVar[bool] = True
    """Whether its sampler takes a request's settings as they are, and draws afresh when given no seed."""
    usual_values: ClassVar[Values] = Values("raw")
    values_vary: ClassVar[bool] = False
    """Whether a server's own settings can make its logprobs other than the usual."""
    processed_are_truncated: ClassVar[bool] = True
    """Whether processed logprobs are renormalised after top-k and top-p."""
    keeps_alive_after_stream: ClassVar[bool] = False
    has_salts: ClassVar[bool] = False
    penalties_show: ClassVar[bool] = False
    """Whether even its raw logprobs come after penalties and a bias."""
    ignore_eos_bans: ClassVar[bool] = True
    """Whether `ignore_eos` may rule the end tokens out, and not only go on after one."""
    hides_penalties: ClassVar[bool] = False
    """Whether its defaults can hold a penalty that only a trial shows. It must give ids, and score."""

    def __init__(self, connection: Connection, identity: Identity) -> None:
        self.connection = connection
        self.identity = identity
        self.steers = identity.steers
        self.stated_values: Values | None = None
        """What the operator says its logprobs are."""
        self.on_detail: Callable[[bool], None] = lambda another_build: None
        """Called when a reply has set `identity.detail`, with whether that replaced an earlier one."""
        self._learning = asyncio.Lock()
        self.forget_settings()
        self._end_tokens: dict[tuple[str | None, int], bool] = {}
        self._spellers: dict[str | None, Pieces] = {}

    @property
    def steers_unboundedly(self) -> bool:
        """Whether its defaults hold a sampler whose effect on greedy picks cannot be allowed for."""
        return self.steers and not self.penalties

    def forget_settings(self) -> None:
        """Drop what was learned by trial, which a server that was started anew may have changed."""
        self.values = self.stated_values or (None if self.values_vary else self.usual_values)
        """What its logprobs are. None until `learn_values` has found out."""
        self.penalties = self.identity.penalties
        """The penalties that its defaults are known to hold. `learn_penalties` may find more."""
        self._learn_after = 0.0
        self._penalties = Learned[None]()

    @classmethod
    def recognises(cls, model: Json) -> bool:
        """Whether an entry of `/v1/models` is this engine's."""
        return model.get("owned_by") == cls.name

    @classmethod
    @abstractmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity: ...

    def notice(self, chunks: list[Json]) -> None:  # noqa: B027
        """Take from a reply what it tells of the build that gave it."""

    def served_model(self, requested: str | None) -> str | None:
        """The model that answers a request for `requested`."""
        return requested or next(iter(self.identity.models), None)

    def reports_on(self, request: GenerationRequest) -> bool:
        """Whether it can tell more of this request's reply than the text."""
        return request.translated_from is None

    def fields_in_headers(self, headers: Mapping[str, str]) -> Json:
        """The body fields that a client's headers stand for. The headers' names are in lower case."""
        return {}

    @abstractmethod
    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        """Raises `Unauditable` if the request cannot be audited on this engine."""

    def refused_for_nan(self, refusal: bytes) -> bool:
        """Whether an error body says that the reply could not be written, because a logprob was NaN."""
        return False

    def decoding(self, request: GenerationRequest) -> Decoding:
        """How this engine picks the tokens of that request."""
        return request.decoding

    @abstractmethod
    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        """The evidence in the reply to an observed request."""

    @abstractmethod
    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        """The body that asks for `top_k` rows and, where it can, ids, a cold cache and no default penalty."""

    async def ask(self, request: GenerationRequest, body: Json | None = None) -> Reply:
        """Have it answer an unstreamed request of driftgate's own, as observed or as `body` puts it."""
        body = body or request.sent | self.observe(request).fields
        room = (request.body.get("max_tokens") or 0) * MAX_ALTERNATIVES
        answer = await self.connection.call(PATHS[request.api], body, room)
        try:
            with self.connection.reading("a request", letting=NotLogprobs):
                return await self.read(request, request.as_chunks([answer]))
        except Unauditable as why:
            raise self.connection.bad_reply(str(why)) from why

    async def learn_values(self, model: str | None) -> None:
        """Ask it a few tokens, once. If that does not tell, try again in a minute."""
        async with self._learning:
            if self.values is None and time.monotonic() >= self._learn_after:
                self._learn_after = time.monotonic() + 60
                with suppress(AuditError, Unauditable):
                    self.values = await measure(partial(self.rows_of_answer, model), self.penalties_show)

    async def learn_routes(self) -> None:  # noqa: B027
        """As a reference: find out, once, what only a trial can show of `scores` and of its probes."""

    async def learn_penalties(self, model: str | None) -> None:
        """As a reference: complete `penalties`, once."""

        async def learn() -> None:
            found = await self._default_penalties(self.served_model(None) or model)
            self.penalties = replace(found, repetition=found.repetition or self.penalties.repetition)

        if self.hides_penalties:
            await self._penalties.get(learn)

    async def _default_penalties(self, model: str | None) -> Penalties:
        await self.learn_values(model)
        raw = self.values == Values("raw") and not self.penalties_show
        length = min(_TRIAL_TOKENS, (self.identity.context or 2 * _TRIAL_TOKENS) // 2)

        async def greedy(settings: Json) -> Served:
            reply = await self._answer(
                model, {"temperature": 0, "max_tokens": length, "ignore_eos": True} | settings
            )
            if raw:
                return reply
            ids = reply.true_ids or reply.token_ids
            scoring = await self.score(model, reply.prompt_ids, ids, OBSERVED_TOP_K)
            return Served(0, reply.prompt_ids, ids, scoring.rows)

        with self.connection.reading("a trial of its default penalties"):
            return await measure_penalties(greedy, LOGIT if raw else NOISE_NATS)

    async def rows_of_answer(self, model: str | None, settings: Json) -> list[Row]:
        return (await self._answer(model, settings)).rows

    async def _answer(self, model: str | None, settings: Json) -> Served:
        asked = {"model": model, **settings} | ({"cache_salt": fresh_salt()} if self.has_salts else {})
        try:
            chat = asked | {"messages": [{"role": "user", "content": QUESTION}]}
            reply = await self.ask(GenerationRequest("chat", chat))
        except Refused as refusal:
            if refusal.status not in REFUSALS:
                raise
            reply = await self.ask(
                GenerationRequest("completions", asked | {"prompt": QUESTION})
            )  # no template
        return reply.choices[0]

    async def tokenize(self, model: str | None, text: str) -> list[int]:
        """With no special token added."""
        raise self.connection.lacks("a tokeniser")

    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        """With special tokens written out."""
        raise self.connection.lacks("a tokeniser")

    async def render(self, model: str | None, request: GenerationRequest, by_generation: bool) -> list[int]:
        """The prompt that it makes of a request. `by_generation` asks the route that really serves it."""
        raise self.connection.lacks("a way to show its prompt")

    async def is_end_token(self, model: str | None, token: int) -> bool:
        if (model, token) not in self._end_tokens:
            self._end_tokens[model, token] = await self._stops_at(model, token)
        return self._end_tokens[model, token]

    async def _stops_at(self, model: str | None, token: int) -> bool:
        """Force the token, and see whether generation ends there."""
        raise self.connection.lacks("a way to force a token")

    async def sampler_defaults(self, reference: "Engine", model: str | None) -> Mapping[str, float]:
        """As a candidate: those of its sampler's defaults that are known."""
        return dict(self.identity.sampler)

    async def repeated_draws(self, reference: "Engine", model: str | None, ids: list[int]) -> frozenset[int]:
        """As a candidate: the positions of a sampled reply that may have reused an earlier draw's randomness.

        Ask once for each reply.
        """
        return frozenset()

    @staticmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json] | None:
        """The path and body that give the next-token row on a cold cache, for a bug report."""
        return None

    async def pieces(self, model: str | None, tokens: list[int]) -> list[str]:
        """The text that each token adds."""
        return await (await self._speller(model)).of(tokens)

    async def token_for(self, model: str | None, piece: bytes) -> int | None:
        """The one token whose text is `piece`, if there is one."""
        return await (await self._speller(model)).token_for(piece.decode()) if is_whole(piece) else None

    async def keeps_spaces(self, model: str | None) -> bool:
        return await (await self._speller(model)).keeps_spaces()

    async def _speller(self, model: str | None) -> Pieces:
        if model not in self._spellers:
            with self.connection.reading("/tokenize"):
                anchor = (await self.tokenize(model, "a"))[-1]
            self._spellers[model] = Pieces(
                partial(self.tokenize, model), partial(self.detokenize, model), anchor
            )
        return self._spellers[model]

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        """Teacher-force `reply` on a cold cache."""
        raise self.connection.lacks("scoring")

    async def score_request(self, request: GenerationRequest, reply: list[int], top_k: int) -> Scoring:
        """Teacher-force `reply` after the prompt that it makes of the request."""
        raise self.connection.lacks("scoring")

    def probing(self, model: str | None, top_k: int, exclusive: bool) -> AbstractAsyncContextManager[Prober]:
        """A series of probes that starts on a cold cache. Ask in order of position, to reuse the prefix.

        `exclusive` says that the server has no other users, whom some ways of probing would disturb.
        """
        raise self.connection.lacks("prompts of token ids")


def without_default_penalties(request: GenerationRequest) -> Json:
    """The request's body, stating each penalty that it leaves to the server as off."""
    return request.body | {name: request.body.get(name) or off for name, off in NO_PENALTIES.items()}


def fresh_salt() -> str:
    return secrets.token_hex(16)
