"""The Messages API, translated to chat. No engine gives ids or logprobs on it, so only its text is known."""

import json
import re
from typing import Any, ClassVar

from driftgate.core.apis.base import Api, Translation
from driftgate.core.apis.chat import tool_call
from driftgate.core.apis.images import image_part
from driftgate.core.evidence import AuditError, Reason, Unauditable
from driftgate.core.wire.jsontext import Json, dump, without
from driftgate.core.wire.reply import error_status, failure
from driftgate.core.wire.sse import data_event

_TRANSLATED = ("system", "messages", "stop_sequences", "tools", "tool_choice", "thinking", "output_config")
_OF_CHAT = ("min_p", "response_format", "stop", "max_completion_tokens", "n")
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MEDIA = ("image", "document", "audio")
_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts its system prompt with this. It changes with each request, so engines edit it out."""
_BILLING_STAMP = re.compile(r"(?<=cch=).{5}(?=;)")


class Messages(Api):
    name = "messages"
    path = "/v1/messages"
    last_events = ("message_stop",)
    repeatable: ClassVar[Json] = {"temperature": 0}  # it has no seed

    def translate(self, body: Json, translation: Translation) -> Json:
        for name in _OF_CHAT:
            if body.get(name) is not None:
                raise Unauditable(
                    Reason.UNSUPPORTED_OPTION, f"{name} is not a Messages field, and may be ignored"
                )
        turns = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        translated = {
            "messages": [each for turn in turns + body["messages"] for each in _turns(turn, translation)],
            "stop": body.get("stop_sequences") or None,
            "tools": [_tool(tool, translation) for tool in body.get("tools") or ()] or None,
            **_tool_choice(body.get("tool_choice") or {}, translation),
            **(_output_settings(body) if translation.reads_all_options else {}),
        }
        chat = without(body, _TRANSLATED)
        return chat | {name: value for name, value in translated.items() if value is not None}

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        return [_as_chunk(payloads)]

    def error_event(self, code: str, message: str) -> bytes:
        error = {"type": "api_error", "code": code, "message": message}
        return b"event: error\n" + data_event(dump({"type": "error", "error": error}))

    def ended(self, events: list[Json]) -> list[Json]:
        no_usage = {"usage": {"output_tokens": None}}
        return [*events, {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, **no_usage}]


def _turns(turn: Json, translation: Translation) -> list[Json]:
    """One message as turns of a chat. Each tool result becomes a turn of its own."""
    role, content = turn["role"], turn["content"]
    if role == "system":
        texts = [content] if isinstance(content, str) else _texts(content)
        return [{"role": role, "content": "".join(_without_billing(text, translation) for text in texts)}]
    if isinstance(content, str):
        return [{"role": role, "content": content}]

    def of_kind(kind: str) -> list[Json]:
        return [block for block in content if block["type"] == kind]

    others = ("thinking", "redacted_thinking", "tool_use", "tool_result")
    parts = [_part(block) for block in content if block["type"] not in others and block.get("text") != ""]
    # The engine decides how to join several parts, as it does for a chat's.
    plain = len(parts) <= 1 and all(part["type"] == "text" for part in parts)
    own: Json = {"role": role, "content": "".join(part["text"] for part in parts) if plain else parts}
    if thought := "".join(block["thinking"] for block in of_kind("thinking")):
        own |= {"reasoning": thought, "reasoning_content": thought}
    if calls := [_call(block, translation) for block in of_kind("tool_use")]:
        own["tool_calls"] = calls
    results = [each for block in of_kind("tool_result") for each in _result(block, translation)]
    said = [own] if parts or thought or calls else []
    return results + said if translation.results_first else said + results


def _part(block: Json) -> Json:
    if block["type"] != "image":
        return {"type": "text", "text": "".join(_texts([block]))}
    source = block["source"]
    if source["type"] not in ("url", "base64"):
        raise Unauditable(Reason.MULTIMODAL, "an image that the server keeps")
    return image_part(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")


def _texts(blocks: list[Json]) -> list[str]:
    for block in blocks:
        if block["type"] in _MEDIA:
            raise Unauditable(Reason.MULTIMODAL, "the request has documents or audio")
        if block["type"] != "text":
            raise Unauditable(Reason.UNSUPPORTED_OPTION, "a kind of block that driftgate does not know")
    return [block["text"] for block in blocks if block["text"]]


def _without_billing(text: str, translation: Translation) -> str:
    if not text.startswith(_BILLING_HEADER):
        return text
    return _BILLING_STAMP.sub("fffff", text, count=1) if translation.keeps_billing_header else ""


def _call(block: Json, translation: Translation) -> Json:
    compact = json.dumps(block["input"], separators=(",", ":"), ensure_ascii=False)
    return tool_call(
        block["id"], block["name"], compact if translation.compact_json else json.dumps(block["input"])
    )


def _result(block: Json, translation: Translation) -> list[Json]:
    """A tool result as chat turns. A tool turn cannot hold images, so any follow in a user turn."""
    content = block.get("content") or ""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = translation.between_results.join(_texts([each for each in blocks if each["type"] != "image"]))
    images = [_part(each) for each in blocks if each["type"] == "image"]
    shown = [{"role": "user", "content": images}] if images else []
    return [{"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}, *shown]


def _tool(tool: Json, translation: Translation) -> Json:
    if "input_schema" not in tool:
        raise Unauditable(Reason.UNSUPPORTED_OPTION, "a tool that the server defines itself")
    described = {name: tool[name] for name in ("name", "description") if name in tool}
    strict = {"strict": tool["strict"]} if "strict" in tool and translation.reads_all_options else {}
    return {"type": "function", "function": described | {"parameters": tool["input_schema"]} | strict}


def _tool_choice(choice: Json, translation: Translation) -> Json:
    named = {"type": "function", "function": {"name": choice.get("name")}}
    if not translation.reads_all_options:
        return {"tool_choice": "required" if choice.get("type") in ("any", "tool") else None}
    return {
        "tool_choice": {"any": "required", "tool": named}.get(choice.get("type", ""), choice.get("type")),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
    }


def _output_settings(body: Json) -> Json:
    """Effort and format. A thinking budget is left out: it forces only a thought's few closing tokens."""
    config, thinking = body.get("output_config") or {}, body.get("thinking") or {}
    schema = (config.get("format") or {}).get("schema")
    return {
        "reasoning_effort": "none" if thinking.get("type") == "disabled" else config.get("effort"),
        "response_format": schema
        and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
    }


def _as_chunk(payloads: list[Json]) -> Json:
    """A whole reply or a stream's events, as one chat completion."""
    blocks: list[Json] = []
    fragments: dict[object, list[str]] = {}
    usage: Json = {}
    stop_reason = None
    for payload in payloads:
        if status := error_status(payload):
            raise failure(status)
        message, delta = payload.get("message") or payload, payload.get("delta") or {}
        started = payload.get("content_block") or {}
        blocks += [*(message.get("content") or ()), started | {"index": payload.get("index")}, delta]
        if "partial_json" in delta:
            fragments.setdefault(payload["index"], []).append(delta["partial_json"])
        usage |= message.get("usage") or {}
        stop_reason = delta.get("stop_reason") or message.get("stop_reason") or stop_reason
    if stop_reason is None:
        raise AuditError(Reason.CANDIDATE_BROKE_OFF, "the reply ended without finishing")

    def arguments(block: Json) -> str:
        given: Any = block.get("input") or {}
        return "".join(fragments.get(block.get("index"), ())) or json.dumps(given, ensure_ascii=False)

    uses = [block for block in blocks if block.get("type") == "tool_use"]
    written = {
        "content": "".join(block.get("text") or "" for block in blocks),
        "reasoning": "".join(block.get("thinking") or "" for block in blocks),
        "tool_calls": [{"function": {"name": each["name"], "arguments": arguments(each)}} for each in uses],
    }
    finish = {"max_tokens": "length", "tool_use": "tool_calls"}.get(stop_reason, "stop")
    return {
        "choices": [{"message": written, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": sum(usage.get(name) or 0 for name in _PROMPT_COUNTS),
            "completion_tokens": usage.get("output_tokens"),
            "prompt_tokens_details": {"cached_tokens": usage.get("cache_read_input_tokens")},
        },
    }
