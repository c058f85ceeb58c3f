"""What every dialect provides, as candidate (`observe`, `read`) and as reference (`score`, `probing`)."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from driftgate.engines.connection import Connection
from driftgate.engines.pieces import Pieces
from driftgate.evidence import Reply, Row
from driftgate.wire.jsontext import Json
from driftgate.wire.request import GenerationRequest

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


Prober = Callable[[list[int], int, list[int]], Awaitable[Row]]
"""Given a prefix, the served token and alternatives of interest: the next-token row, by generation."""


class Engine(ABC):
    """One server, once its dialect and identity are known."""

    name: ClassVar[str]
    """As in `--candidate-engine`, and in `owned_by` of `/v1/models`."""
    scores: ClassVar[bool] = False
    """Whether it can score a whole reply in one call."""
    gives_bare_ids: ClassVar[bool] = False
    """Whether it can report token ids without computing logprobs."""
    enforces_calls: ClassVar[bool] = False
    """Whether a required tool call is always held to its schema."""

    def __init__(self, connection: Connection, identity: Identity) -> None:
        self.connection = connection
        self.identity = identity
        self.steers = identity.steers
        self._end_tokens: dict[tuple[str | None, int], bool] = {}
        self._spellers: dict[str | None, Pieces] = {}

    @classmethod
    @abstractmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity: ...

    def served_model(self, requested: str | None) -> str | None:
        """The model that answers a request for `requested`."""
        return requested or next(iter(self.identity.models), None)

    @abstractmethod
    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        """Raises `Unauditable` if the request cannot be audited on this engine."""

    def refused_for_nan(self, refusal: bytes) -> bool:
        """Whether an error body says that the reply could not be written, because a logprob was NaN."""
        return False

    @abstractmethod
    async def read(self, request: GenerationRequest, chunks: list[Json]) -> Reply:
        """The evidence in the reply to an observed request."""

    @abstractmethod
    def for_recording(self, request: GenerationRequest, top_k: int) -> Json:
        """The body that asks for ids and `top_k` rows, on a cold cache and with no default penalty."""

    @abstractmethod
    async def tokenize(self, model: str | None, text: str) -> list[int]:
        """With no special token added."""

    @abstractmethod
    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        """With special tokens written out."""

    @abstractmethod
    async def render(self, model: str | None, request: GenerationRequest, by_generation: bool) -> list[int]:
        """The prompt that it makes of a request. `by_generation` asks the route that really serves it."""

    async def is_end_token(self, model: str | None, token: int) -> bool:
        if (model, token) not in self._end_tokens:
            self._end_tokens[model, token] = await self._stops_at(model, token)
        return self._end_tokens[model, token]

    @abstractmethod
    async def _stops_at(self, model: str | None, token: int) -> bool:
        """Force the token, and see whether generation ends there."""

    async def sampler_defaults(self, reference: "Engine", model: str | None) -> Mapping[str, float]:
        """As a candidate: those of its sampler's defaults that are known."""
        return dict(self.identity.sampler)

    @staticmethod
    @abstractmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        """The path and body that give the next-token row on a cold cache, for a bug report."""

    async def pieces(self, model: str | None, tokens: list[int]) -> list[str]:
        """The text that each token adds."""
        if model not in self._spellers:
            with self.connection.reading("/tokenize"):
                anchor = (await self.tokenize(model, "a"))[-1]
            self._spellers[model] = Pieces(partial(self.detokenize, model), anchor)
        return await self._spellers[model].of(tokens)

    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        """Teacher-force `reply` on a cold cache. Called only where `scores` is true."""
        raise NotImplementedError

    @abstractmethod
    def probing(self, model: str | None, top_k: int, exclusive: bool) -> AbstractAsyncContextManager[Prober]:
        """A series of probes that starts on a cold cache. Ask in order of position, to reuse the prefix.

        `exclusive` says that the server has no other users, whom some ways of probing would disturb.
        """


def fresh_salt() -> str:
    return secrets.token_hex(16)
