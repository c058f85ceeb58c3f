"""Single OpenTelemetry spans, whose attributes are the record's own keys or are under `attributes`."""

from collections.abc import Iterator

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs import field, genai, openinference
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


def matches(record: Json) -> bool:
    if not _attributes(record).keys().isdisjoint(_TELLTALE_ATTRIBUTES):
        return True
    is_span = isinstance(record.get("attributes"), dict) and not record.keys().isdisjoint(_SPAN_IDS)
    return is_span and not field.that_fit(record)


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
    raise RecordError(Problem.NOT_GENERATION, "The span is not a call to a model for generation.")


def _is_numbered_message(name: str) -> bool:
    return name.startswith("llm.input_messages.") or (
        name.startswith("gen_ai.prompt.") and name.endswith(".role")
    )


def _attributes(record: Json) -> Json:
    return record | record["attributes"] if isinstance(record.get("attributes"), dict) else record
