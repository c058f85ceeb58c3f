"""ShareGPT conversations: one request for each human turn, with the turns before it."""

from collections.abc import Iterator
from typing import Any

from driftgate.core.apis.chat import tool_call
from driftgate.core.wire.jsontext import Json, dump
from driftgate.offline.logs.body import request
from driftgate.offline.logs.parsing import embedded
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "observation": "tool",
    "tool": "tool",
} | dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant")


def matches(record: Json) -> bool:
    return isinstance(record.get("conversations"), list)


def read(record: Json) -> Iterator[LoggedRequest]:
    tools = _tools(record.get("tools"))
    system = record.get("system")
    messages = [{"role": "system", "content": system}] if isinstance(system, str) and system else []
    asked = False
    for turn in record["conversations"]:
        messages.append(_message(turn, messages))
        if messages[-1]["role"] == "user":
            asked = True
            yield request({"messages": list(messages)} | tools)
    if not asked:
        raise RecordError(Problem.NOT_GENERATION, "The conversation has no human turn.")


def _message(turn: Any, before: list[Json]) -> Json:
    fields = turn if isinstance(turn, dict) else {}
    speaker = str(fields.get("from", fields.get("role"))).lower()
    text = fields.get("value", fields.get("content"))
    if speaker not in _ROLES or not isinstance(text, str):
        raise RecordError(
            Problem.MALFORMED, "A turn has no text or an unknown speaker, so the rest is left out."
        )
    if speaker == "function_call":
        return {"role": "assistant", "content": None, "tool_calls": [_call(text, len(before))]}
    if _ROLES[speaker] == "tool" and before and "tool_calls" in before[-1]:
        return {"role": "tool", "tool_call_id": before[-1]["tool_calls"][0]["id"], "content": text}
    return {"role": _ROLES[speaker], "content": text}


def _call(text: str, position: int) -> Json:
    call = embedded(text)
    if not isinstance(call, dict) or "name" not in call:
        raise RecordError(Problem.MALFORMED, "A function call has no name, so the rest is left out.")
    arguments = call.get("arguments", {})
    arguments = arguments if isinstance(arguments, str) else dump(arguments).decode()
    # The API needs an id to tie a result to its call. Mistral's templates take only nine letters or digits.
    return tool_call(f"call{position:05}", call["name"], arguments)


def _tools(field: Any) -> Json:
    tools = embedded(field)
    if not tools:
        return {}
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RecordError(Problem.MALFORMED, "The conversation's tools are not a list of functions.")
    return {
        "tools": [each if "function" in each else {"type": "function", "function": each} for each in tools]
    }
