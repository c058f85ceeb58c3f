"""Rebuilding a request that a tracer logged in pieces: its messages, its tools and its settings.

Spans and Langfuse exports both need this. A piece that has no equal in a chat request makes the record
unusable, because leaving it out would replay a request that nobody sent.
"""

import math
import re
from contextlib import suppress
from typing import Any

from driftgate.core.wire.credentials import without_credential_fields
from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs.body import request
from driftgate.offline.logs.parsing import embedded, parse
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

FOREIGN_MESSAGE = (Problem.UNSUPPORTED, "A message has a role, a part or a field that chat requests lack.")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_PART_TYPES = ("text", "image_url", "input_audio", "audio_url", "video_url")
_MESSAGE_FIELDS = frozenset(
    "role content name tool_calls tool_call_id function_call reasoning reasoning_content refusal".split()  # noqa: SIM905
)
_PLACEHOLDERS = ("__REDACTED__", "<fully masked due to failed mask function>")

_RENAMED = {"stop_sequences": "stop", "max_output_tokens": "max_tokens", "model_name": "model"}
_WHOLE_NUMBERS = ("max_tokens", "max_completion_tokens", "n", "seed", "top_k", "top_logprobs")
_NUMBERS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_MAY_BE_JSON_TEXT = ("stop", "stream", "logprobs", "logit_bias", "response_format", "tool_choice")
_JSON_TEXT = re.compile(r'[\[{]\s*".*[\]}]|\[\]|true|false', re.DOTALL)
_OF_OTHER_APIS = ("text", "previous_response_id", "conversation", "output_config", "output_format")
_NO_LIMIT = (math.inf, "inf", "Infinity")
# Tracers log the arguments of the client's call, and some of those were never part of the request's body.
_CLIENT_OPTION = re.compile(
    r"api_?key|secret|password|credential|header|api_base|_url$|endpoint$|(^|_)token$"
    r"|^(_type|extra_body|extra_query|max_retries|metadata|timeout)$"
)


def rebuilt_request(settings: Json, messages: Any, arrival: float | None, chat: bool = True) -> LoggedRequest:
    """`settings` are the body's other fields. A text completion's prompt is logged as a user's message."""
    refuse_placeholders(messages)
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise RecordError(Problem.MALFORMED, "The record's messages are not a list of objects.")
    for message in messages:
        _check_message(message)
    fields = _body_fields(settings)
    model = {"model": fields.pop("model")} if "model" in fields else {}
    if chat:
        return request(model | {"messages": messages} | fields, arrival, "chat")
    if not all(each["role"] == "user" and isinstance(each.get("content"), str) for each in messages):
        raise RecordError(Problem.UNSUPPORTED, "A text completion is logged with more than its prompt.")
    prompts = [each["content"] for each in messages]
    prompt = prompts[0] if len(prompts) == 1 else prompts or None
    return request(model | {"prompt": prompt} | fields, arrival, "completions")


def structured(value: Any) -> Any:
    """A piece of the request, which the tracer wrote either directly or as JSON in a string."""
    if value in _PLACEHOLDERS:
        refuse_placeholders(value)
    try:
        return embedded(value)
    except RecordError as error:
        if error.reason == Problem.NOT_JSON:
            raise RecordError(Problem.MALFORMED, "A piece of the request is not valid JSON.") from None
        raise


def structured_object(value: Any) -> Json:
    value = structured(value) or {}
    if not isinstance(value, dict):
        raise RecordError(Problem.MALFORMED, "A piece of the request that must be an object is not one.")
    return value


def object_if_any(value: Any) -> Json:
    """The JSON object in `value`, or an empty one if it holds anything else, such as plain text."""
    with suppress(RecordError):
        return structured_object(value)
    return {}


def refuse_placeholders(value: Any) -> None:
    if any(each in _PLACEHOLDERS for each in walk(value)):
        raise RecordError(Problem.REDACTED, "The tracer replaced the request's text with a placeholder.")


def _check_message(message: Json) -> None:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls") or []
    if role not in _ROLES or any(value and name not in _MESSAGE_FIELDS for name, value in message.items()):
        raise RecordError(*FOREIGN_MESSAGE)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in content):
            raise RecordError(*FOREIGN_MESSAGE)
    elif content is None:
        if not (calls or message.get("function_call") or message.get("refusal")):
            raise RecordError(Problem.NO_BODY, "A message was logged without its text.")
    elif not isinstance(content, str):
        raise RecordError(*FOREIGN_MESSAGE)
    if not (isinstance(calls, list) and all(map(_is_tool_call, calls))):
        raise RecordError(Problem.UNSUPPORTED, "A tool call was logged without its id or its function.")
    if role == "tool" and not message.get("tool_call_id"):
        raise RecordError(Problem.UNSUPPORTED, "A tool's result was logged without the id of its call.")


def _is_tool_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and bool(call.get("id") and function.get("name"))


def _body_fields(settings: Json) -> Json:
    fields: Json = {}
    for logged_name, value in (settings | structured_object(settings.get("extra_body"))).items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", logged_name).lower()  # JavaScript clients log maxTokens
        name = _RENAMED.get(name, name)
        if (
            value in (None, [])
            or _CLIENT_OPTION.search(name)
            or (name == "max_tokens" and value in _NO_LIMIT)
        ):
            continue
        if name in _OF_OTHER_APIS or (name == "tool_choice" and _is_foreign_choice(value)):
            raise RecordError(Problem.UNSUPPORTED, "The request has a setting that chat requests lack.")
        if name in _WHOLE_NUMBERS or name in _NUMBERS:
            fields[name] = _number(name, value)
        elif name == "tools":
            fields |= {name: tools} if (tools := _tools(value)) else {}
        elif name in _MAY_BE_JSON_TEXT and isinstance(value, str):
            fields[name] = structured(value) if _JSON_TEXT.fullmatch(value) else value
        elif name not in ("messages", "prompt"):
            fields |= without_credential_fields({name: value})
    return fields


def _is_foreign_choice(choice: Any) -> bool:
    """Whether a `tool_choice` has the shape of the Messages or Responses API, and not that of chat."""
    choice = object_if_any(choice)
    return bool(choice) and choice.keys().isdisjoint(("function", "allowed_tools"))


def _number(name: str, value: Any) -> int | float:
    with suppress(RecordError):
        value = parse(value) if isinstance(value, str) else value
    if name in _WHOLE_NUMBERS and isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is int or (name in _NUMBERS and isinstance(value, float) and math.isfinite(value)):
        return value
    raise RecordError(Problem.MALFORMED, f"The request's {name} is not a valid number.")


def _tools(logged: Any) -> list[Json]:
    tools = structured(logged) or []
    if not isinstance(tools, list):
        raise RecordError(Problem.MALFORMED, "The request's tools are not a list.")
    return [_tool(structured_object(each)) for each in tools]


def _tool(tool: Json) -> Json:
    if isinstance(tool.get("function"), dict):
        return tool
    if tool.get("type", "function") != "function" or not tool.get("name"):
        raise RecordError(Problem.UNSUPPORTED, "The request offers a tool that is not a named function.")
    function = {name: tool[name] for name in ("name", "description", "strict") if tool.get(name) is not None}
    if schema := structured_object(tool.get("parameters") or tool.get("input_schema")):
        function["parameters"] = schema
    elif "description" not in function:
        raise RecordError(Problem.TRUNCATED, "The tracer kept only the name of a tool, not its definition.")
    return {"type": "function", "function": function}
