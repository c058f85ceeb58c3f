"""The request in a span's OpenInference attributes, which Arize Phoenix's tracers write."""

from driftgate.core.apis.chat import tool_call
from driftgate.core.wire.jsontext import Json, without
from driftgate.offline.logs.numbered import numbered
from driftgate.offline.logs.rebuild import (
    FOREIGN_MESSAGE,
    object_if_any,
    rebuilt_request,
    refuse_placeholders,
    structured_object,
)
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError


def is_model_call(attributes: Json) -> bool:
    kind = attributes.get("openinference.span.kind")
    return kind == "LLM" or (kind is None and "llm.input_messages.0.message.role" in attributes)


def whole_request(attributes: Json, arrival: float | None) -> LoggedRequest | None:
    """The request in `input.value`, where the tracer of OpenAI's client logs the call's arguments.

    None for other tracers, which log their own objects there.
    """
    if not (is_model_call(attributes) and attributes.get("llm.system") == "openai"):
        return None
    call = object_if_any(attributes.get("input.value"))
    if "model" in call and "messages" in call:
        return rebuilt_request(call, call["messages"], arrival)
    if "model" in call and isinstance(call.get("prompt"), str):
        return rebuilt_request(call, [{"role": "user", "content": call["prompt"]}], arrival, chat=False)
    return None


def read(attributes: Json, arrival: float | None) -> LoggedRequest:
    messages = [_message(item) for item in numbered(attributes, "llm.input_messages")]
    if not messages:
        refuse_placeholders(attributes.get("input.value"))
        raise RecordError(Problem.NO_BODY, "The span has no llm.input_messages.")
    settings = {"model": attributes.get("llm.model_name")}
    settings |= structured_object(attributes.get("llm.invocation_parameters"))
    if tools := numbered(attributes, "llm.tools"):
        settings["tools"] = [tool.get("tool.json_schema") for tool in tools]
    if messages[0]["role"] == "system":  # the tracer has already made a message of the system prompt
        settings = without(settings, ("system", "instructions"))
    return rebuilt_request(settings, messages, arrival)


def _message(item: Json) -> Json:
    if "message.function_call_name" in item:
        raise RecordError(*FOREIGN_MESSAGE)
    parts = [_part(each) for each in numbered(item, "message.contents")]
    message = {"role": item.get("message.role"), "content": parts or item.get("message.content")}
    message |= {
        name: item[f"message.{name}"] for name in ("name", "tool_call_id") if f"message.{name}" in item
    }
    if calls := numbered(item, "message.tool_calls"):
        message["tool_calls"] = [
            tool_call(
                call.get("tool_call.id"),
                call.get("tool_call.function.name"),
                call.get("tool_call.function.arguments", "{}"),
            )
            for call in calls
        ]
    return message


def _part(item: Json) -> Json:
    if item.get("message_content.type") == "text":
        return {"type": "text", "text": item.get("message_content.text", "")}
    if url := item.get("message_content.image.image.url"):
        return {"type": "image_url", "image_url": {"url": url}}
    raise RecordError(*FOREIGN_MESSAGE)
