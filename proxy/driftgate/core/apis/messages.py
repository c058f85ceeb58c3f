"""The Messages API, translated to chat. It has no logprobs or ids, so only plain text is translated."""

from typing import Any, ClassVar

from driftgate.core.apis.base import Api
from driftgate.core.evidence import AuditError, Reason, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import error_status, failure

_TRANSLATED = ("system", "messages", "stop_sequences", "tools", "tool_choice")
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Messages(Api):
    name = "messages"
    path = "/v1/messages"
    last_events = ("message_stop",)
    repeatable: ClassVar[Json] = {"temperature": 0}  # it has no seed

    def translate(self, body: Json) -> Json:
        return _as_chat(body)

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        return [_as_chunk(payloads)]

    def ended(self, events: list[Json]) -> list[Json]:
        no_usage = {"usage": {"output_tokens": None}}
        return [*events, {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, **no_usage}]


def _as_chat(body: Json) -> Json:
    turns = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    messages = [
        {"role": turn["role"], "content": _text(turn["content"])} for turn in turns + body["messages"]
    ]
    chat = {name: value for name, value in body.items() if name not in _TRANSLATED}
    choice = body.get("tool_choice") or {}
    named = {"type": "function", "function": {"name": choice.get("name")}}
    translated = {
        "messages": messages,
        "stop": body.get("stop_sequences") or None,
        "tools": [_tool(tool) for tool in body.get("tools") or ()] or None,
        "tool_choice": {"any": "required", "tool": named}.get(choice.get("type", ""), choice.get("type")),
    }
    return chat | {name: value for name, value in translated.items() if value is not None}


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise Unauditable(Reason.UNSUPPORTED_OPTION, "a tool that the server defines itself")
    described = {name: tool[name] for name in ("name", "description") if name in tool}
    return {"type": "function", "function": described | {"parameters": tool["input_schema"]}}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if any(block["type"] in ("image", "document", "audio") for block in content):
        raise Unauditable(Reason.MULTIMODAL, "text does not hold a request's images or documents")
    if len(content) != 1 or content[0]["type"] != "text":
        raise Unauditable(
            Reason.UNSUPPORTED_OPTION, "each engine makes its own prompt of several blocks or tool use"
        )
    return str(content[0]["text"])


def _as_chunk(payloads: list[Json]) -> Json:
    """A whole reply or a stream's events, as one chat completion."""
    blocks: list[Json] = []
    usage: Json = {}
    stop_reason = None
    for payload in payloads:
        if status := error_status(payload):
            raise failure(status)
        message, delta = payload.get("message") or payload, payload.get("delta") or {}
        blocks += [*(message.get("content") or ()), payload.get("content_block") or {}, delta]
        usage |= message.get("usage") or {}
        stop_reason = delta.get("stop_reason") or message.get("stop_reason") or stop_reason
    if stop_reason is None:
        raise AuditError(Reason.CANDIDATE_BROKE_OFF, "the reply ended without finishing")
    written = {
        "content": "".join(block.get("text") or "" for block in blocks),
        "reasoning": "".join(block.get("thinking") or "" for block in blocks),
        "tool_calls": [
            {"function": {"name": each["name"]}} for each in blocks if each.get("type") == "tool_use"
        ],
    }
    return {
        "choices": [
            {"message": written, "finish_reason": "length" if stop_reason == "max_tokens" else "stop"}
        ],
        "usage": {
            "prompt_tokens": sum(usage.get(name) or 0 for name in _PROMPT_COUNTS),
            "completion_tokens": usage.get("output_tokens"),
        },
    }
