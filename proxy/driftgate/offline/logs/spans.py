"""Single OpenTelemetry spans, whose attributes are the record's own keys or are under `attributes`."""

import re
from collections.abc import Iterator

from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs import field, genai, openinference
from driftgate.offline.logs.body import is_body
from driftgate.offline.logs.parsing import arrival_in
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_TELLTALE_ATTRIBUTES = (
    "gen_ai.input.messages",
    "gen_ai.operation.name",
    "gen_ai.prompt.0.role",
    "llm.input_messages.0.message.role",
    "llm.request.type",
    "openinference.span.kind",
)
_SPAN_IDS = ("context", "span_id", "spanId")
_KINDS = (
    "openinference.span.kind",
    "gen_ai.operation.name",
    "llm.request.type",
    "traceloop.span.kind",
    "langfuse.observation.type",
    "mlflow.spanType",
)
_KINDS_OF_CALL = ("generation", "chat_model", "llm")
_NAMES_A_PROMPT = re.compile(r"(^|\.)(prompts?|messages)($|\.)")
_PIECE_OF_A_REQUEST = re.compile(r'"(role|messages|prompt)\\?": ?')


def matches(record: Json) -> bool:
    if not _attributes(record).keys().isdisjoint(_TELLTALE_ATTRIBUTES):
        return True
    is_span = isinstance(record.get("attributes"), dict) and not record.keys().isdisjoint(_SPAN_IDS)
    return is_span and not (field.holding_requests(record) or field.named_as_body(record))


def read(record: Json) -> Iterator[LoggedRequest]:
    dropped = record.get("dropped_attributes_count") or record.get("droppedAttributesCount")
    yield request_in(_attributes(record), arrival_in(record), bool(dropped))


def request_in(attributes: Json, arrival: float | None, dropped_attributes: bool) -> LoggedRequest:
    """The request that a span's attributes describe, by whichever convention they follow."""
    if whole := openinference.whole_request(attributes, arrival):
        return whole
    convention = next((each for each in (openinference, genai) if each.is_model_call(attributes)), None)
    # The dropped attributes may be the very ones that mark a call to a model.
    if dropped_attributes and (
        convention or any(name.startswith(("gen_ai.", "llm.")) for name in attributes)
    ):
        raise RecordError(
            Problem.TRUNCATED, "The tracer dropped attributes. Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
        )
    if convention:
        request: LoggedRequest = convention.read(attributes, arrival)
        return request
    if any(isinstance(attributes.get(name), dict) for name in ("gen_ai", "llm")):
        raise RecordError(Problem.UNSUPPORTED, "The span's attributes are nested. Export it as OTLP JSON.")
    if "openinference.span.kind" not in attributes and any(map(_is_numbered_message, attributes)):
        raise RecordError(Problem.TRUNCATED, "The span has lost its first attributes.")
    if _may_be_a_model_call(attributes):
        raise RecordError(Problem.UNSUPPORTED, "The span may be a call to a model, in an unknown convention.")
    raise RecordError(Problem.NOT_GENERATION, "The span is not a call to a model for generation.")


def _may_be_a_model_call(attributes: Json) -> bool:
    """Go by the span's kind, or else by any sign of a prompt, so that no call is skipped uncounted."""
    if kind := next(filter(None, map(attributes.get, _KINDS)), None):
        return str(kind).strip('"').lower() in _KINDS_OF_CALL
    return any(_NAMES_A_PROMPT.search(name) or _has_messages(value) for name, value in attributes.items())


def _has_messages(value: object) -> bool:
    return any(
        is_body(each) or (isinstance(each, str) and _PIECE_OF_A_REQUEST.search(each)) for each in walk(value)
    )


def _is_numbered_message(name: str) -> bool:
    return name.startswith("llm.input_messages.") or (
        name.startswith("gen_ai.prompt.") and name.endswith(".role")
    )


def _attributes(record: Json) -> Json:
    return record | record["attributes"] if isinstance(record.get("attributes"), dict) else record
