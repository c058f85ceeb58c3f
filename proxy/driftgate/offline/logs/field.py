"""Access logs (nginx, Envoy, Helicone), which hold the request body in a field that their operator named."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from driftgate.core.apis import GENERATION_PATH
from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.body import (
    NOT_GENERATION,
    OTHER_APIS,
    OTHER_GENERATION,
    WEBSOCKETS,
    endpoint_at,
    endpoint_of,
    is_body,
    is_for_another_route,
    path_of,
    request,
)
from driftgate.offline.logs.parsing import arrival_in, embedded
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_URL_FIELDS = ("request_path", "request_uri", "uri", "path", "url", "request")
_SEARCH_DEPTH = 4
_LONGEST_NAME = 200
_BODY_NAME = re.compile(r"(?:^|\.)(?:req(?:uest)?[_-]?)?body$", re.IGNORECASE)
_REPLY_NAME = re.compile(r"(?:^|[._-])(?:resp|output|reply)", re.IGNORECASE)
_BESIDE_A_PROMPT = ("model", "max_tokens", "temperature", "stream")


def read(record: Json, field: str) -> Iterator[LoggedRequest]:
    beside = _look_up(record, field.rpartition(".")[0])  # a nested body may have its path next to it
    body = _look_up(record, field)
    endpoint = _endpoint(record, body) or (_endpoint(beside, body) if isinstance(beside, dict) else None)
    yield request(body, arrival_in(record), endpoint)


def exists(record: Json, field: str) -> bool:
    try:
        return _look_up(record, field) is not None
    except RecordError:
        return True


def holding_requests(record: Json) -> list[str]:
    """The dotted paths of the fields in `record` that hold a valid generation request."""
    return [name for name, value in _fields(record) if is_body(value) and _is_request(name, value)]


def named_as_body(record: Json) -> str | None:
    """A field with a name like `request_body`, whose value may be missing, cut or for another route."""
    return next((name for name, _ in _fields(record) if _BODY_NAME.search(name)), None)


def is_other_call(record: Json) -> bool:
    """Whether the record has a URL, and the URL or the HTTP method rules out a generation request."""
    try:
        _endpoint(record)
    except RecordError as error:
        return error.reason == Problem.NOT_GENERATION and any(name in record for name in _URL_FIELDS)
    return False


def _fields(record: Json, prefix: str = "", depth: int = _SEARCH_DEPTH) -> Iterator[tuple[str, Any]]:
    """The dotted path and the value of each field, other than those of a response or inside a body."""
    for name, value in record.items():
        if len(name) > _LONGEST_NAME or _REPLY_NAME.search(name):
            continue
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with suppress(RecordError):
                value = embedded(value)
        yield prefix + name, value
        if depth > 1 and isinstance(value, dict) and not is_body(value):
            yield from _fields(value, f"{prefix}{name}.", depth - 1)


def _is_request(name: str, body: Json) -> bool:
    try:
        endpoint = request(body).endpoint
    except RecordError as error:
        return error.reason == Problem.REMOTE_MEDIA
    # Labels such as {"prompt": "welcome-v2"} are common, so a prompt alone does not make a request.
    is_named_so = name == "request" or "body" in name.lower()
    return endpoint != "completions" or is_named_so or not body.keys().isdisjoint(_BESIDE_A_PROMPT)


def _look_up(value: Any, field: str) -> Any:
    """Follow a dotted path. A key may contain dots, as Envoy's filter names do, so the longest key wins."""
    if not isinstance(value, dict):
        return None
    if field in value:
        return value[field]
    name = max((name for name in value if field.startswith(f"{name}.")), key=len, default=None)
    return None if name is None else _look_up(embedded(value[name]), field[len(name) + 1 :])


def _endpoint(record: Json, body: Any = None) -> str | None:
    method = record.get("method", record.get("request_method"))
    url = next((record[name] for name in _URL_FIELDS if isinstance(record.get(name), str)), "")
    if url.rpartition(" ")[2].startswith("HTTP/"):
        method, _, url = url.rpartition(" ")[0].partition(" ")
    return endpoint_behind_gateway(method, url, body)


def endpoint_behind_gateway(method: Any, url: str, body: Any = None) -> str | None:
    """Like `endpoint_of`, but an unknown path gives None, so that the body's fields decide the endpoint."""
    path = "" if url.startswith("{") else path_of(url)
    if path.endswith(OTHER_APIS):
        raise RecordError(*NOT_GENERATION)
    endpoint = endpoint_of(method, path if endpoint_at(path) or path.endswith(WEBSOCKETS) else None)
    # By its fields alone, the body would be taken for a request for embeddings.
    if endpoint is None and GENERATION_PATH.search(path) and is_for_another_route(embedded(body)):
        raise RecordError(*OTHER_GENERATION)
    return endpoint
