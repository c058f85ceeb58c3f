"""The checks that every logged request passes, whatever its format."""

from contextlib import suppress
from typing import Any

from driftgate.core.apis import API_AT, GENERATION_PATH
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.resending import links_to_media, without_routing
from driftgate.offline.logs.parsing import embedded
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

NOT_GENERATION = (Problem.NOT_GENERATION, "The record is not a request for generation.")
OTHER_GENERATION = (Problem.UNSUPPORTED, "The request is for a generation route that driftgate cannot read.")
UNRECOGNISED = (Problem.MALFORMED, "The record is not a request in any layout that driftgate knows.")
NO_BODY = (Problem.NO_BODY, "The logger did not keep the request's body.")

_PARTS_FOR_CONTENT = (
    Problem.MALFORMED,
    "The messages have parts in place of content, so a server would see no text. "
    "For OpenTelemetry spans, leave out --body-field.",
)
# Paths that generate no text, though their bodies can look like generation requests.
OTHER_APIS = tuple(
    """
    /apply-template /classify /count_tokens /embeddings /generations /pooling /render /tokenize
    """.split()  # noqa: SIM905
)
WEBSOCKETS = ("/v1/responses", "/v1/realtime")
"""A GET to one of these paths opens a WebSocket over which a model generates."""
_PROMPT_FIELDS = frozenset(
    "contents input input_ids input_prefix inputs messages prompt text text_input token_ids tokens".split()  # noqa: SIM905
)
_RESPONSES_API_FIELDS = frozenset(
    "instructions max_output_tokens previous_response_id reasoning tools temperature stream".split()  # noqa: SIM905
)
_OTHER_ROUTE_FIELDS = frozenset({"input", "documents", "text_1", "tokens"})
# A trace of a generation has an `input` too, and must not be passed over as a request for embeddings.
_TRACE_FIELDS = frozenset({"output", "trace_id", "traceId"})


def request(body: Any, arrival: float | None = None, endpoint: str | None = None) -> LoggedRequest:
    """Check a logged body, given as an object or as JSON text. Its fields decide a missing `endpoint`."""
    body = embedded(body)
    if body is None or body == {}:
        raise RecordError(*NO_BODY)
    if not isinstance(body, dict):
        raise RecordError(*UNRECOGNISED)
    if "encoding_format" in body or (endpoint is None and is_for_another_route(body)):
        raise RecordError(*NOT_GENERATION)
    messages, prompt = body.get("messages"), body.get("prompt")
    if endpoint is None:
        endpoint = "chat" if messages is not None else "responses" if _is_responses(body) else "completions"
    if endpoint in ("chat", "messages", "ollama_chat"):
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise RecordError(Problem.MALFORMED, "The request has no list of messages with roles.")
        if any(message.get("parts") and not message.get("content") for message in messages):
            raise RecordError(*_PARTS_FOR_CONTENT)
    elif not isinstance(body.get("input") if endpoint == "responses" else prompt, str | list):
        raise RecordError(Problem.MALFORMED, "The request has no prompt.")
    if links_to_media(body):
        raise RecordError(Problem.REMOTE_MEDIA, "Replaying would make the server fetch a URL from the log.")
    return LoggedRequest(0, endpoint, without_routing(body), arrival)


def is_body(value: Any) -> bool:
    return isinstance(value, dict) and ("messages" in value or "prompt" in value or _is_responses(value))


def is_for_another_route(value: Any) -> bool:
    """Whether the value is the body of a request for embeddings, scores or tokenization."""
    if not isinstance(value, dict) or is_body(value) or not _TRACE_FIELDS.isdisjoint(value):
        return False
    return not _OTHER_ROUTE_FIELDS.isdisjoint(value)


def _is_responses(body: Json) -> bool:
    """Whether the body is for the Responses API. `input` is not enough, since embeddings have it too."""
    return "input" in body and not _RESPONSES_API_FIELDS.isdisjoint(body)


def path_of(url: str) -> str:
    return url.partition("?")[0].partition("#")[0].strip().rstrip("/")


def endpoint_of(method: Any, url: Any, body: Any = None) -> str | None:
    """The endpoint that a logged call went to, or None if the log does not say."""
    path = "/" + path_of(url) if isinstance(url, str) and url else None
    if isinstance(method, str) and (method := method.strip().upper()) not in ("POST", ""):
        opens_socket = method == "GET" and path and path.endswith(WEBSOCKETS)
        raise RecordError(*(OTHER_GENERATION if opens_socket else NOT_GENERATION))
    if path is None:
        return None
    if endpoint := endpoint_at(path):
        return endpoint
    raise RecordError(*(OTHER_GENERATION if may_generate(path, body) else NOT_GENERATION))


def may_generate(path: str, body: Any) -> bool:
    """Whether a POST to a path of no known API may have made a model write, and so counts in coverage.

    Other services have a `/messages` or a `/generate` too, so a body that has no prompt rules that out.
    """
    fields = None
    with suppress(RecordError):
        fields = embedded(body)
    if not isinstance(fields, dict):
        return bool(GENERATION_PATH.search(path))
    if GENERATION_PATH.search(path):
        return not _PROMPT_FIELDS.isdisjoint(fields)
    turns = fields.get("messages")
    return isinstance(turns, list) and any(map(_is_message, turns)) and not path.endswith(OTHER_APIS)


def endpoint_at(path: str) -> str | None:
    """A gateway may put a prefix before any API's path, and may leave `/v1` out of a completion's."""
    known = (api for end, api in API_AT.items() if path.endswith(end))
    return next(known, "completions" if path.endswith("/completions") else None)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message
