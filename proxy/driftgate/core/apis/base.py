"""What driftgate must know of an API. The defaults are those of chat, which the others are translated to."""

from typing import ClassVar, Literal, NamedTuple

from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import error_body
from driftgate.core.wire.sse import data_event

Endpoint = Literal["chat", "completions"]
"""The two shapes of request that an audit works on."""


class Translation(NamedTuple):
    """How an engine makes a chat of a request on another API. The defaults are vLLM's."""

    known: bool = False
    """These settings were checked against the engine, so a prompt of the right length is taken as correct."""
    results_first: bool = True
    """A message's tool results come before its text."""
    between_results: str = "\n"
    """What joins the blocks of one tool result."""
    compact_json: bool = False
    keeps_billing_header: bool = False
    reads_all_options: bool = True
    """If false, the engine ignores formats, reasoning effort, and a `tool_choice` naming or banning tools."""
    templates_completions: bool = False
    """The engine treats a completion's prompt as a user's message, and applies the chat template to it."""


class Api:
    name: ClassVar[str]
    """The API's label in records, metrics and policies."""
    path: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other paths at which some engine serves the same API."""
    only_on: ClassVar[str | None] = None
    """Set if only one engine serves this API. The reference is then sent the translated request."""
    streams_lines: ClassVar[bool] = False
    """Its streams are lines of JSON, and not server-sent events."""
    last_events: ClassVar[tuple[str, ...]] = ()
    """The names of the events that end its streams, if they do not end with `[DONE]`."""
    length_field: ClassVar[str] = "max_tokens"
    repeatable: ClassVar[Json] = {"seed": 1}
    """The fields that make a sampled request give the same reply twice."""
    unstored: ClassVar[Json] = {}
    """The fields that keep a server from storing the reply, if it does so by default."""

    def streams(self, body: Json) -> object:
        """The request's `stream` value, or its default. It is not validated, so it may not be a bool."""
        return body.get("stream") or False

    def translate(self, body: Json, translation: Translation) -> Json:
        """The request as a chat or a completion. Raises `Unauditable` if something would be lost."""
        return body

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        """A whole reply, or a stream's events, in the shape of a chat's or a completion's."""
        return payloads

    def ended(self, events: list[Json]) -> list[Json]:
        """An unfinished stream, closed as if it had reached its length limit. Empty if no reply had begun."""
        indexes = {choice.get("index", 0) for event in events for choice in event.get("choices") or ()}
        last = {"choices": [{"index": index, "finish_reason": "length"} for index in indexes]}
        return [*events, last] if indexes else []

    def error_event(self, code: str, message: str) -> bytes:
        """The event that ends a stream and makes this API's clients raise an error."""
        return data_event(error_body(code, message))

    def asking_for_logprobs(self, body: Json, top_k: int) -> Json:
        """The fields to add to `body` for `top_k` alternatives at each position."""
        return {"logprobs": True, "top_logprobs": top_k}

    def may_hold_evidence(self, chunk: Json) -> bool:
        """Whether a chunk of a reply can hold what the audit's fields added to it."""
        return "choices" in chunk
