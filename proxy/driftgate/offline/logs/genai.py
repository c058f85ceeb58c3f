"""The request in a span's `gen_ai.*` attributes, as OpenTelemetry and OpenLLMetry write them."""

from typing import Any

from driftgate.core.apis.chat import tool_call
from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.genai_messages import chat_messages
from driftgate.offline.logs.numbered import numbered
from driftgate.offline.logs.rebuild import (
    object_if_any,
    rebuilt_request,
    structured,
    structured_object,
)
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_CHAT = ("chat", "generate_content")
_COMPLETION = ("text_completion", "completion")
# An agent's span repeats the messages of the model calls inside it, which have spans of their own.
_OTHER_OPERATIONS = ("create_agent", "embeddings", "execute_tool", "invoke_agent", "invoke_workflow")

_SETTINGS = {
    f"gen_ai.request.{name}": name
    for name in """
    model temperature top_p top_k max_tokens frequency_penalty presence_penalty seed stop_sequences stream
    reasoning_effort
    """.split()  # noqa: SIM905
} | {
    "gen_ai.request.choice.count": "n",
    "gen_ai.openai.request.seed": "seed",
    "gen_ai.is_streaming": "stream",
    "gen_ai.tool.definitions": "tools",
    "llm.is_streaming": "stream",
    "llm.top_k": "top_k",
    "llm.frequency_penalty": "frequency_penalty",
    "llm.presence_penalty": "presence_penalty",
    "llm.chat.stop_sequences": "stop",
    "llm.request.reasoning_effort": "reasoning_effort",
}


def is_model_call(attributes: Json) -> bool:
    operation = _operation(attributes)
    if operation is None:
        return _has_messages(attributes) or any(name.startswith("gen_ai.request.") for name in attributes)
    return operation in _CHAT + _COMPLETION or (
        operation not in _OTHER_OPERATIONS and _has_messages(attributes)
    )


def read(attributes: Json, arrival: float | None) -> LoggedRequest:
    operation = _operation(attributes) or "chat"
    if operation not in _CHAT + _COMPLETION:
        raise RecordError(Problem.UNSUPPORTED, "The span's operation is neither chat nor text completion.")
    messages = structured(attributes.get("gen_ai.input.messages")) or _numbered_messages(attributes)
    if not messages:
        raise RecordError(
            Problem.NO_BODY, "The span has no gen_ai.input.messages. Turn on the tracer's content capture."
        )
    messages = chat_messages(messages, attributes.get("gen_ai.system_instructions"))
    return rebuilt_request(_settings(attributes), messages, arrival, chat=operation in _CHAT)


def _operation(attributes: Json) -> Any:
    return attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type")


def _has_messages(attributes: Json) -> bool:
    return "gen_ai.input.messages" in attributes or any(
        name.startswith("gen_ai.prompt.0.") for name in attributes
    )


def _settings(attributes: Json) -> Json:
    # Some exporters put the call's arguments in `input`, with settings that have no attribute.
    arguments = object_if_any(attributes.get("input"))
    settings = dict(arguments) if "messages" in arguments else {}
    settings |= {
        field: attributes[name] for name, field in _SETTINGS.items() if attributes.get(name) is not None
    }
    if functions := numbered(attributes, "llm.request.functions"):
        settings["tools"] = functions
    if not (settings.get("tools") or settings.get("functions")) and _replied_with_tool_call(attributes):
        raise RecordError(Problem.TRUNCATED, "The model called a tool, but the span has no tool definitions.")
    return settings if "response_format" in settings else settings | _response_format(attributes)


def _replied_with_tool_call(attributes: Json) -> bool:
    reasons = (
        attributes.get("gen_ai.response.finish_reasons"),
        attributes.get("gen_ai.completion.0.finish_reason"),
    )
    return "tool_call" in str(reasons)


def _response_format(attributes: Json) -> Json:
    if schema := structured_object(attributes.get("gen_ai.request.structured_output_schema")):
        if schema.get("type") in ("json_object", "json_schema", "text"):  # the whole field, not a schema
            return {"response_format": schema}
        return {
            "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        }
    kind = attributes.get("gen_ai.openai.request.response_format") or attributes.get("gen_ai.output.type")
    if kind in (None, "text"):
        return {}
    if kind == "json_object":
        return {"response_format": {"type": kind}}
    raise RecordError(
        Problem.UNSUPPORTED, "The request set an output format that the span does not describe."
    )


def _numbered_messages(attributes: Json) -> list[Json]:
    """OpenLLMetry's older layout. A text completion's prompt is in `gen_ai.prompt.0.user`."""
    messages = []
    for item in numbered(attributes, "gen_ai.prompt"):
        if "user" in item:
            item = {"role": "user", "content": item["user"]}
        message = {"role": item.get("role"), "content": _text_or_parts(item.get("content"))}
        if "tool_call_id" in item:
            message["tool_call_id"] = item["tool_call_id"]
        if calls := numbered(item, "tool_calls"):
            message["tool_calls"] = [
                tool_call(call.get("id"), call.get("name"), call.get("arguments", "{}")) for call in calls
            ]
        messages.append(message)
    return messages


def _text_or_parts(content: Any) -> Any:
    """OpenLLMetry writes a list of content parts as JSON, in the attribute that otherwise holds text."""
    starts = ('[{"type": "text"', '[{"type": "image', '[{"type": "tool_', '[{"type": "input_')
    return structured(content) if isinstance(content, str) and content.startswith(starts) else content
