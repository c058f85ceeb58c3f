"""OTLP JSON, as OpenTelemetry's file exporters write it. Each record is a batch of spans or of log events."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs import spans
from driftgate.offline.logs.parsing import epoch
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_LEVELS = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_MESSAGE_EVENTS = tuple(f"gen_ai.{role}.message" for role in ("system", "user", "assistant", "tool"))
_CALLS_REMEMBERED = 10_000
_BAD_LAYOUT = (Problem.MALFORMED, "The record does not follow the layout of OTLP JSON.")


class Reader:
    """A tracer may log one call twice, as a span and as an event with that span's id. It is read once."""

    def __init__(self) -> None:
        self._read_as_event: dict[int, bool] = {}  # for the latest calls, by hash of trace id and span id

    def matches(self, record: Json) -> bool:
        return not record.keys().isdisjoint(("resourceSpans", "resourceLogs", "resourceMetrics"))

    def read(self, record: Json) -> Iterator[LoggedRequest | RecordError]:
        requests = []
        # Spans are exported as they end, so the order in which they began has to be restored.
        for item, is_event in sorted(_items(record), key=lambda each: _time(each[0]) or 0):
            ids = hash((str(item.get("traceId")), str(item["spanId"]))) if item.get("spanId") else None
            if ids is not None and self._read_as_event.get(ids, is_event) != is_event:
                continue
            try:
                requests.append(_request(item))
            except RecordError as error:
                yield error
            else:
                self._remember(ids, is_event)
        yield from (replace(request, batch_size=len(requests)) for request in requests)

    def _remember(self, ids: int | None, is_event: bool) -> None:
        if ids is not None:
            self._read_as_event[ids] = is_event
        if len(self._read_as_event) > 2 * _CALLS_REMEMBERED:
            self._read_as_event = dict(list(self._read_as_event.items())[-_CALLS_REMEMBERED:])


def _items(record: Json) -> Iterator[tuple[Json, bool]]:
    """Each span or log event in the batch, and whether it is an event."""
    for resources, scopes, items in _LEVELS:
        for resource in _objects(record, resources):
            if any(name.startswith("instrumentationLibrary") for name in resource):
                raise RecordError(Problem.UNSUPPORTED, "The batch has a layout from before OTLP 1.0.")
            for scope in _objects(resource, scopes):
                yield from ((item, items == "logRecords") for item in _objects(scope, items))


def _request(item: Json) -> LoggedRequest:
    attributes = _pairs(item, "attributes")
    if (item.get("eventName") or attributes.get("event.name")) in _MESSAGE_EVENTS:
        raise RecordError(
            Problem.UNSUPPORTED,
            "The tracer logs each message as an event of its own. "
            "Set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental.",
        )
    for event in _objects(item, "events"):
        if event.get("name") == _DETAILS_EVENT:
            attributes |= _pairs(event, "attributes")
    attributes.setdefault("body", _plain(item.get("body") or {}))  # an event may hold a whole request there
    return spans.request_in(attributes, _time(item), item.get("droppedAttributesCount") not in (None, 0, "0"))


def _time(item: Json) -> float | None:
    times = (epoch(item.get(name)) for name in ("startTimeUnixNano", "timeUnixNano", "observedTimeUnixNano"))
    return next(filter(None, times), None)


def _objects(parent: Any, name: str) -> list[Json]:
    children = (parent.get(name) or []) if isinstance(parent, dict) else None
    if not (isinstance(children, list) and all(isinstance(child, dict) for child in children)):
        raise RecordError(*_BAD_LAYOUT)
    return children


def _pairs(parent: Any, name: str) -> Json:
    return {str(pair.get("key")): _plain(pair.get("value") or {}) for pair in _objects(parent, name)}


def _plain(typed: Any) -> Any:
    """The value inside one of OTLP's wrappers, such as {"intValue": "32"}."""
    if not isinstance(typed, dict):
        raise RecordError(*_BAD_LAYOUT)
    kind, value = next(iter(typed.items()), (None, None))
    if kind == "arrayValue":
        return [_plain(each) for each in _objects(value, "values")]
    if kind == "kvlistValue":
        return _pairs(value, "values")
    if kind == "intValue" and isinstance(value, str):
        with suppress(ValueError):
            return int(value)
    return value
