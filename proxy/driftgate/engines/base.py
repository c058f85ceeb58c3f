"""What every dialect provides, as candidate (`observe`, `read`) and as reference (`score`, `probing`)."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from driftgate.engines.connection import Connection, Refused
from driftgate.engines.entries import is_whole
from driftgate.engines.pieces import Pieces
from driftgate.engines.rows import MAX_ALTERNATIVES, NotLogprobs
from driftgate.engines.values import QUESTION, Values, measure
from driftgate.evidence import AuditError, Decoding, Reply, Row, Unauditable
from driftgate.wire.jsontext import Json
from driftgate.wire.reply import REFUSALS
from driftgate.wire.request import PATHS, GenerationRequest

UNKNOWN = "unknown"
"""The version of a server that does not tell."""

OBSERVED_TOP_K = 5
"""Alternatives asked of the candidate. KL over 5 tells builds apart as soon as KL over 20."""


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

    def __str__(self) -> str:
        return f"{self.engine} {self.build}"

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

    def __init__(self, connection: Connection, identity: Identity) -> None:
        self.connection = connection
        self.identity = identity
        self.steers = identity.steers
        self.values = None if self.values_vary else self.usual_values
        """What its logprobs are. None until `learn_values` has found out."""
        self._learning = asyncio.Lock()
        self._learn_after = 0.0
        self._end_tokens: dict[tuple[str | None, int], bool] = {}
        self._spellers: dict[str | None, Pieces] = {}

    @classmethod
    def recognises(cls, model: Json) -> bool:
        """Whether an entry of `/v1/models` is this engine's."""
        return model.get("owned_by") == cls.name

    @classmethod
    @abstractmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity: ...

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

    async def rows_of_answer(self, model: str | None, settings: Json) -> list[Row]:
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
        return reply.choices[0].rows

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


def fresh_salt() -> str:
    return secrets.token_hex(16)
