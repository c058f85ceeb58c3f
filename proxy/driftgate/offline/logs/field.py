"""Access logs (nginx, Envoy, Helicone) that hold the request body in the field that --body-field names."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.body import NOT_GENERATION, endpoint_of, is_body, path_of, request
from driftgate.offline.logs.parsing import arrival_in, embedded
from driftgate.offline.logs.record import LoggedRequest, RecordError

_URL_FIELDS = ("request_path", "request_uri", "uri", "path", "url", "request")
# A gateway may serve chat under any path, so only these are rejected: their bodies look like chat requests.
_OTHER_APIS = tuple(
    """
    /api/chat /api/generate /apply-template /classify /count_tokens /embeddings /generations /pooling /render
    /responses /tokenize /v1/messages
    """.split()  # noqa: SIM905
)
_SEARCH_DEPTH = 4


def read(record: Json, field: str) -> Iterator[LoggedRequest]:
    endpoint = _endpoint(record)
    yield request(_look_up(record, field), arrival_in(record), endpoint)


def exists(record: Json, field: str) -> bool:
    try:
        return _look_up(record, field) is not None
    except RecordError:
        return True


def find(record: Json, depth: int = _SEARCH_DEPTH) -> str | None:
    """The field of `record` that seems to hold the request body."""
    for name, value in record.items():
        if isinstance(value, str) and value.startswith("{"):
            with suppress(RecordError):
                value = embedded(value)
        if is_body(value):
            return name
        if depth > 1 and isinstance(value, dict) and (inner := find(value, depth - 1)):
            return f"{name}.{inner}"
    return "request_body" if "request_body" in record else None


def _look_up(value: Any, field: str) -> Any:
    """Follow a dotted path. A key may contain dots, as Envoy's filter names do, so the longest key wins."""
    if not isinstance(value, dict):
        return None
    if field in value:
        return value[field]
    name = max((name for name in value if field.startswith(f"{name}.")), key=len, default=None)
    return None if name is None else _look_up(embedded(value[name]), field[len(name) + 1 :])


def _endpoint(record: Json) -> str | None:
    method = record.get("method", record.get("request_method"))
    url = next((record[name] for name in _URL_FIELDS if isinstance(record.get(name), str)), "")
    if url.rpartition(" ")[2].startswith("HTTP/"):
        method, _, url = url.rpartition(" ")[0].partition(" ")
    path = "" if url.startswith("{") else path_of(url)
    if path.endswith(_OTHER_APIS):
        raise RecordError(*NOT_GENERATION)
    return endpoint_of(method, path if path.endswith("/completions") else None)
