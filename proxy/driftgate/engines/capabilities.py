"""What an engine can do besides answering requests. It has a capability if it inherits from that class.

The capabilities of the reference decide how replies are judged (see `driftgate.audit.references`). Callers
ask with `isinstance`. An engine with none of them can still be the candidate or the reference.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Delivered, Row
from driftgate.core.wire.jsontext import Json

Probe = Callable[[list[int], int | None, list[int]], Awaitable[Row]]
"""Given a prefix, the served token or None, and other tokens of interest: the next token's logprobs."""


NOT_ALIGNED = "its scores are not aligned with the tokens"
READ_CACHE = "it read its cache despite a fresh salt"
"""`NOT_ALIGNED` and `READ_CACHE` are the values of `Scoring.fault` that any engine can give."""


@dataclass(frozen=True, slots=True)
class Scoring:
    rows: list[Row]
    """The reference's logprobs at each served token."""
    fault: str | None = None
    """Why the rows cannot be trusted, if the answer itself shows that."""
    prompt_count: int = 0
    """The length of the prompt, if the server rendered the prompt itself."""
    fingerprint: object = None
    """The answer's `system_fingerprint`."""
    lists_best: bool = True
    """False if each row has only the tokens that were asked for, and so may lack the likeliest one."""


class Tokenizer(ABC):
    """The server has routes that turn text into token ids and back."""

    @abstractmethod
    async def tokenize(self, model: str | None, text: str) -> list[int]:
        """The ids of `text`, with no special token added."""

    @abstractmethod
    async def detokenize(self, model: str | None, tokens: list[int]) -> str:
        """The text of `tokens`, with special tokens written out."""

    @abstractmethod
    async def stops_at(self, model: str | None, token: int) -> bool:
        """Force the server to generate `token`, and say whether the reply ends there."""


class Prober(ABC):
    """The server takes a prompt of token ids, so it can be asked for the next token after any prefix."""

    @abstractmethod
    async def render(self, model: str | None, request: GenerationRequest, salt: str | None) -> list[int]:
        """The prompt ids that the server makes of a request.

        With a `salt`, get them by generating under that salt on the route that really serves the request,
        even if a cheaper route exists.
        """

    @abstractmethod
    def probing(
        self, model: str | None, top_k: int, exclusive: bool, salt: str | None = None
    ) -> AbstractAsyncContextManager[Probe]:
        """Yield a `Probe` whose calls share the cache under `salt`. Without a salt, they read no cache.

        `exclusive` says that the server has no other users, so probes that would disturb them are allowed.
        """

    @staticmethod
    @abstractmethod
    def reproduction(model: str | None, prefix: list[int], top_k: int) -> tuple[str, Json]:
        """The path and body of one such probe, for an operator to paste into a bug report."""


class Scorer(Prober):
    """The server can give the logprobs of a whole reply in one call (teacher forcing)."""

    @abstractmethod
    async def score(self, model: str | None, prompt: list[int], reply: list[int], top_k: int) -> Scoring:
        """Score `reply` after `prompt`, on a cold cache."""

    async def offers_scoring(self) -> bool:
        """False for a server that was built or started without this feature of its engine."""
        return True


class ReplyScorer(Prober):
    """The server can score a reply without scoring its prompt, which may then come from the cache."""

    @abstractmethod
    async def score_reply(
        self, model: str | None, prompt: list[int], wanted: list[list[int]], top_k: int, salt: str
    ) -> Scoring | None:
        """`wanted` lists, per position, the served token and then any others. None if the server declines."""


class Continuation(ABC):
    """One chat with images. It gets the logprobs of a reply by continuing the chat with the reply's text."""

    @abstractmethod
    async def reach(self, prompt: list[int], reply: list[int]) -> int:
        """How many of the reply's first positions can be scored or probed. Call this method first."""

    @abstractmethod
    async def score(self, reply: list[int], top_k: int) -> Scoring: ...

    @abstractmethod
    async def probe(self, prefix: list[int], token: int | None, top_k: int, salt: str | None) -> Row: ...


class ImageReader(ABC):
    """The server can score a reply to a prompt that has images."""

    @abstractmethod
    def continuation(self, model: str | None, request: GenerationRequest) -> Continuation: ...


class SaltedCache:
    """The server takes a `cache_salt`, and serves any prefix of a cached prompt to many calls at once."""


class RequestScorer(ABC):
    """The server can score a whole reply, but takes the prompt only as a request, never as token ids."""

    @abstractmethod
    async def score_request(self, request: GenerationRequest, reply: list[int], top_k: int) -> Scoring: ...


class Parser(ABC):
    """The server can run its tool-call and reasoning parsers on a reply that it did not generate."""

    @abstractmethod
    async def parse(
        self, model: str | None, request: GenerationRequest, prompt: list[int], reply: list[int], text: str
    ) -> Delivered | None:
        """What a client would get, unstreamed. `reply` and its `text` have no end token or stop string.

        None if this server was started without the feature, or does not take this request.
        """
