"""Langfuse's observations, from a JSON export or a page of its API. Only generations hold a request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs import field
from driftgate.offline.logs.genai_messages import chat_messages
from driftgate.offline.logs.parsing import arrival_in
from driftgate.offline.logs.rebuild import (
    object_if_any,
    rebuilt_request,
    refuse_placeholders,
    structured,
    structured_object,
)
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_TYPES = tuple(
    "GENERATION SPAN EVENT AGENT TOOL CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL".split()  # noqa: SIM905
)
_TOO_LARGE_FOR_LANGFUSE = "<truncated due to size exceeding limit>"
_MEDIA_REFERENCE = "@@@langfuseMedia:"


def matches(record: Json) -> bool:
    page = record.get("data")
    return _is_row(record) or (isinstance(page, list) and bool(page) and all(map(_is_row, page)))


def read(record: Json) -> Iterator[LoggedRequest | RecordError]:
    # A page of the API lists the newest first.
    rows = [record] if _is_row(record) else sorted(record["data"], key=lambda row: arrival_in(row) or 0)
    for row in rows:
        try:
            yield replace(_request(row), batch_size=len(rows))
        except RecordError as error:
            yield error


def _is_row(row: Any) -> bool:
    """Whether `row` is a Langfuse observation, or a trace or score, which are exported with observations."""
    if not isinstance(row, dict):
        return False
    if _type(row) in _TYPES and _column(row, "trace_id", "traceId") is not None:
        return True
    is_trace_or_score = not row.keys().isdisjoint(("bookmarked", "data_type", "dataType"))
    has_their_keys = {"id", "timestamp"} <= row.keys() and "type" not in row
    return is_trace_or_score and has_their_keys and not field.named_as_body(row | {"input": None})


def _request(row: Json) -> LoggedRequest:
    if _type(row) != "GENERATION":
        raise RecordError(
            Problem.NOT_GENERATION, "The Langfuse row is not an observation of type GENERATION."
        )
    call = _call(row.get("input"))
    metadata = object_if_any(row.get("metadata"))
    attributes = object_if_any(metadata.get("attributes"))  # of the span, if the row was made from one
    settings = {"model": _column(row, "provided_model_name", "providedModelName", "model")}
    settings |= structured_object(_column(row, "model_parameters", "modelParameters")) | call
    settings.setdefault("response_format", metadata.get("response_format"))
    if not (settings.get("tools") or settings.get("functions")):
        settings["tools"] = attributes.get("gen_ai.tool.definitions") or _tools_column(row)
        if not settings["tools"] and object_if_any(row.get("output")).get("tool_calls"):
            raise RecordError(
                Problem.TRUNCATED, "The model called a tool, but the row has no tool definitions."
            )
    instructions = settings.pop("system", None) or attributes.get("gen_ai.system_instructions")
    return rebuilt_request(settings, chat_messages(call["messages"], instructions), arrival_in(row))


def _call(logged: Any) -> Json:
    """The row's input, as an object with `messages`."""
    if logged == _TOO_LARGE_FOR_LANGFUSE:
        raise RecordError(Problem.TRUNCATED, "Langfuse dropped the input because of its size.")
    refuse_placeholders(logged)
    if isinstance(logged, str) and logged.lstrip().startswith(("[", "{", "null")):
        logged = structured(logged)
    if not logged:
        raise RecordError(Problem.NO_BODY, "The generation has no input. Export the input and output fields.")
    call = {"messages": logged} if isinstance(logged, list) else logged
    if not (isinstance(call, dict) and "messages" in call):
        raise RecordError(Problem.UNSUPPORTED, "The input is not chat messages, so the request is unknown.")
    if any(isinstance(each, str) and _MEDIA_REFERENCE in each for each in walk(call)):
        raise RecordError(Problem.UNSUPPORTED, "The request's media is kept in Langfuse, not in the export.")
    return call


def _tools_column(row: Json) -> list[Json]:
    tools = structured_object(_column(row, "tool_definitions", "toolDefinitions"))
    return [{"name": name} | structured_object(definition) for name, definition in tools.items()]


def _type(row: Json) -> str:
    return str(row.get("type")).strip().upper()


def _column(row: Json, *spellings: str) -> Any:
    return next((row[name] for name in spellings if row.get(name) not in (None, "")), None)
