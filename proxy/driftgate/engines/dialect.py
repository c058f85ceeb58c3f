"""How to make one kind of engine report its tokens, and how to hide that report from the client.

A dialect does no I/O, so the relay's processes use it without a connection to the server.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from driftgate.core.apis import Translation
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Decoding, EvidenceLevel
from driftgate.core.wire.jsontext import Json
from driftgate.engines.identity import Identity
from driftgate.engines.logprob_kind import LogprobKind

OBSERVED_TOP_K = 5
"""Alternatives asked of the candidate at each position. KL over 5 tells builds apart as fast as over 20."""


@dataclass(frozen=True, slots=True)
class Observation:
    """The edit that makes a candidate report one request's tokens, and how to hide that from the client."""

    fields: Json
    """The fields to add to the request."""
    hide: Callable[[Json], bool] = lambda chunk: True
    """Removes what those fields added to a chunk of the reply, in place. False means: drop the chunk."""


@dataclass(frozen=True, slots=True)
class Quirks:
    """Ways in which honest engines differ, and that the checks or the relay must allow for."""

    logprobs: LogprobKind = LogprobKind("raw")  # noqa: RUF009 (it is frozen)
    """What the engine's logprobs normally are."""
    samples_as_asked: bool = True
    """The sampler uses a request's settings unchanged, and draws afresh when no seed is given."""
    temperature_last: bool | None = False
    """The sampler applies top-p and min-p before the temperature. None if that depends on the model."""
    enforces_calls: bool = False
    """A required tool call always fits its schema."""
    ignore_eos_bans: bool = True
    """`ignore_eos` may forbid the end tokens, rather than only carry on after one."""
    translation: Translation = Translation()  # noqa: RUF009 (it is immutable)
    keeps_alive_after_stream: bool = False
    """A connection can be used again after a streamed reply."""


class Dialect(ABC):
    quirks: ClassVar[Quirks] = Quirks()

    def __init__(self, identity: Identity) -> None:
        self.identity = identity

    def served_model(self, requested: str | None) -> str | None:
        """The model that answers a request for `requested`."""
        return requested or next(iter(self.identity.models), None)

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        """Whether the engine can give logprobs for this request, or at level `ids`, token ids alone."""
        return level == "logprobs" and request.translated_from is None

    @abstractmethod
    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        """The edit for this request. Raises `Unauditable` if it cannot be audited on this engine."""

    def decoding(self, request: GenerationRequest) -> Decoding:
        """How this engine picks the request's tokens. Most renormalise their logprobs under a grammar."""
        return replace(request.decoding, masked=request.may_use_grammar)

    def fields_in_headers(self, headers: Mapping[str, str]) -> Json:
        """The body fields that a client set through headers, whose names are given in lower case."""
        return {}

    def refused_for_nan(self, refusal: bytes) -> bool:
        """Whether an error body says that the reply could not be written because a logprob was NaN."""
        return False
