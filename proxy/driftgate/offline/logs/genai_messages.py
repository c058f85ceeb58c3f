"""Turning OpenTelemetry's GenAI messages, each a role with a list of typed parts, into chat messages."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from driftgate.core.apis.chat import tool_call
from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.rebuild import FOREIGN_MESSAGE, refuse_placeholders, structured
from driftgate.offline.logs.record import Problem, RecordError


def chat_messages(messages: Any, instructions: Any = None) -> Any:
    """Convert the messages that have `parts`. Put `instructions` first as a system message, if not there."""
    if not isinstance(messages, list):
        return messages
    chat = [each for message in messages for each in _convert(message)]
    system = list(_convert({"role": "system", "parts": _instruction_parts(instructions)}))
    return chat if not instructions or not chat or chat[:1] == system else system + chat


def _instruction_parts(instructions: Any) -> Any:
    if not isinstance(instructions, str):
        return instructions or []
    is_json = instructions.startswith("[") and instructions[1:].lstrip().startswith(("{", "]"))
    return structured(instructions) if is_json else [{"type": "text", "content": instructions}]


def _convert(message: Any) -> Iterator[Any]:
    if not isinstance(message, dict) or "parts" not in message:
        yield message
        return
    parts = message["parts"]
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise RecordError(Problem.MALFORMED, "A message's parts are not a list of objects.")
    if not parts:
        yield {"role": message.get("role"), "content": None}
    # In a chat request, each result of a tool is a message of its own.
    for are_results, run in groupby(parts, lambda part: part.get("type") == "tool_call_response"):
        adjacent = list(run)
        yield from map(_tool_result, adjacent) if are_results else [_turn(message, adjacent)]


def _turn(message: Json, parts: list[Json]) -> Json:
    content, calls, reasoning = [], [], []
    for part in parts:
        if part.get("type") == "tool_call":
            calls.append(tool_call(part.get("id"), part.get("name"), _as_text(part.get("arguments") or {})))
        elif part.get("type") == "reasoning":
            reasoning.append(_text(part))
        else:
            content.append(_content_part(part))
    only_text = len(content) == 1 and content[0]["type"] == "text"
    turn = {"role": message.get("role"), "content": content[0]["text"] if only_text else content or None}
    if reasoning and not (content or calls):
        turn["content"] = ""
    extras = {"name": message.get("name"), "reasoning_content": "".join(reasoning), "tool_calls": calls}
    return turn | {name: value for name, value in extras.items() if value}


def _content_part(part: Json) -> Json:
    kind, mime_type = part.get("type"), str(part.get("mime_type"))
    if kind == "text":
        return {"type": "text", "text": _text(part)}
    if kind == "blob" and mime_type.startswith("image/"):
        refuse_placeholders(part)
        return {"type": "image_url", "image_url": {"url": f"data:{mime_type};base64,{_text(part)}"}}
    if kind == "uri" and part.get("modality") == "image" and isinstance(part.get("uri"), str):
        return {"type": "image_url", "image_url": {"url": part["uri"]}}
    raise RecordError(*FOREIGN_MESSAGE)


def _tool_result(part: Json) -> Json:
    result = part.get("response", part.get("result"))  # the conventions' own examples have used both names
    content = result if result is None or _is_text_parts(result) else _as_text(result)
    return {"role": "tool", "tool_call_id": part.get("id"), "content": content}


def _is_text_parts(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [None]
    return all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts)


def _text(part: Json) -> str:
    if not isinstance(text := part.get("content"), str):
        raise RecordError(Problem.NO_BODY, "A part of a message was logged without its content.")
    return text


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
