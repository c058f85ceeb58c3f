"""The Responses API, translated to chat. The reference gets only the translation, so it stores nothing."""

from typing import Any, ClassVar

from driftgate.core.apis.base import Api, Translation
from driftgate.core.apis.chat import tool_call
from driftgate.core.apis.images import image_part
from driftgate.core.evidence import AuditError, Reason, Unauditable
from driftgate.core.wire.jsontext import Json, dump, without
from driftgate.core.wire.reply import error_status, failure
from driftgate.core.wire.sse import data_event

LOGPROBS = "message.output_text.logprobs"
"""What `include` must hold for a reply to have logprobs."""

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")

_STATEFUL = ("conversation", "prompt", "background", "previous_input_messages")
_OF_CHAT = ("response_format", "max_tokens", "max_completion_tokens", "n_predict")
_TRANSLATED = ("input", "instructions", "max_output_tokens", "text", "reasoning", "tools", "tool_choice")
_WITHOUT_EFFECT = (
    "include",
    "top_logprobs",
    "store",
    "truncation",
    "max_tool_calls",
    "enable_response_messages",
)


class Responses(Api):
    name = "responses"
    path = "/v1/responses"
    aliases = ("/responses",)
    last_events = _LAST_EVENTS
    length_field = "max_output_tokens"
    unstored: ClassVar[Json] = {"store": False}

    def translate(self, body: Json, translation: Translation) -> Json:
        return _as_chat(body, translation)

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        return [_as_chunk(payloads)]

    def ended(self, events: list[Json]) -> list[Json]:
        thoughts = [
            {"text": each["delta"]} for each in events if each.get("type") == "response.reasoning_text.delta"
        ]
        response = {"status": "incomplete", "output": [{"type": "reasoning", "content": thoughts}]}
        return [*events, {"type": "response.incomplete", "response": response}]

    def error_event(self, code: str, message: str) -> bytes:
        """The API's event has its fields at the top, but the SDKs raise only on an `error` key."""
        fields = {"code": code, "message": message, "param": None}
        return b"event: error\n" + data_event(dump({"type": "error", **fields, "error": fields}))

    def asking_for_logprobs(self, body: Json, top_k: int) -> Json:
        return {"include": [*(body.get("include") or ()), LOGPROBS], "top_logprobs": top_k}

    def may_hold_evidence(self, chunk: Json) -> bool:
        return True


def _as_chat(body: Json, translation: Translation) -> Json:
    """The request as a chat. Unknown fields are kept, so that they count as unknown options."""
    for name in _STATEFUL:
        if body.get(name):
            raise Unauditable(Reason.STATEFUL, f"with {name}, the prompt or the reply is kept on the server")
    for name in _OF_CHAT:
        if body.get(name) is not None:
            raise Unauditable(
                Reason.UNSUPPORTED_OPTION, f"{name} is not a Responses field, and may be ignored"
            )
    chat = without(body, _STATEFUL + _TRANSLATED + _WITHOUT_EFFECT)
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    choice, shape = body.get("tool_choice"), (body.get("text") or {}).get("format")
    translated = {
        "messages": system + _turns(items),
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "tools": [_tool(tool) for tool in body.get("tools") or ()] or None,
        "tool_choice": _tool_choice(choice),
        "response_format": shape
        and (
            {"type": "json_schema", "json_schema": shape} if shape.get("schema") else {"type": shape["type"]}
        ),
        "logprobs": LOGPROBS in (body.get("include") or ()) or None,
    }
    if not translation.reads_all_options:
        translated |= {"reasoning_effort": None, "response_format": None}
    if body.get("truncation") == "auto":  # a prompt that was cut is no longer what the reference renders
        translated["truncation"] = "auto"
    return chat | {name: value for name, value in translated.items() if value is not None}


def _turns(items: list[Json]) -> list[Json]:
    """Input items as chat turns. An earlier reply's reasoning, text and call items merge into one turn."""
    turns: list[Json] = []
    for turn in map(_message, items):
        last = turns[-1] if turns else {}
        follows = "tool_calls" in turn or not (
            last.get("content") or "tool_calls" in last or "reasoning" in turn
        )
        if last.get("role") == turn["role"] == "assistant" and follows:
            calls = last.get("tool_calls", []) + turn.get("tool_calls", [])
            last |= {"content": last["content"] or turn["content"]} | ({"tool_calls": calls} if calls else {})
        else:
            turns.append(turn)
    return turns


def _message(item: Json) -> Json:
    kind = item.get("type", "message")
    if kind == "message":
        return {"role": item["role"], "content": _content(item["content"])}
    if kind == "function_call":
        call = tool_call(item["call_id"], item["name"], item["arguments"])
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
    if kind == "reasoning":
        thought = _text(item.get("content") or item.get("summary") or ())
        return {"role": "assistant", "content": "", "reasoning": thought, "reasoning_content": thought}
    raise Unauditable(
        Reason.STATEFUL if kind == "item_reference" else Reason.UNSUPPORTED_OPTION, "an item of the input"
    )


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    parts = [
        {"type": "text", "text": part["text"]}
        if part["type"] in ("input_text", "output_text")
        else image_part(part["image_url"])
        if part["type"] == "input_image" and part.get("image_url")
        else part
        for part in content
    ]
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    kind = "allowed_tools" if choice.get("type") == "allowed_tools" else "function"
    return {"type": kind, kind: choice}


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise Unauditable(Reason.UNSUPPORTED_OPTION, "a tool that the server runs itself")
    return {"type": "function", "function": without(tool, ("type",))}


def _text(parts: Any) -> str:
    return "".join(part.get("text") or "" for part in parts)


def _as_chunk(payloads: list[Json]) -> Json:
    """A whole reply or a stream's events, as one chat completion. `response` keeps the original."""
    for payload in payloads:
        if status := error_status(payload) or (payload.get("type") == "error" and 500):
            raise failure(status)
    ends = [each["response"] for each in payloads if each.get("type") in _LAST_EVENTS]
    response = ends[-1] if ends else payloads[-1] if payloads else {}
    if response.get("status") not in ("completed", "incomplete"):
        raise AuditError(Reason.CANDIDATE_BROKE_OFF, "the reply ended without finishing")

    def items(kind: str) -> list[Json]:
        return [item for item in response["output"] if item["type"] == kind]

    parts = [part for item in items("message") for part in item["content"]]
    deltas = [each for each in payloads if each.get("type") == "response.output_text.delta"]
    message: Json = {
        "content": "".join(each["delta"] for each in deltas) if ends else _text(parts),
        "reasoning": "".join(
            _text(each.get("content") or each.get("summary") or ()) for each in items("reasoning")
        ),
        "tool_calls": [{"function": item} for item in items("function_call")],
    }
    if ends:
        _require_one_text(message["content"], _text(parts), response)
    entries = [entry for part in parts for entry in part.get("logprobs") or ()] or [
        entry for delta in deltas for entry in delta.get("logprobs") or ()
    ]
    ended = "tool_calls" if message["tool_calls"] else "stop"
    usage = response.get("usage") or {}
    return {
        "choices": [
            {
                "message": message,
                "logprobs": {"content": entries},
                "finish_reason": "length" if response["status"] == "incomplete" else ended,
            }
        ],
        "usage": {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
        },
        "response": response,
    }


def _require_one_text(streamed: str, final: str, response: Json) -> None:
    """Raise if the deltas and the last event differ in text, since clients may read either.

    With tools, or in an incomplete reply, a parser may hold back the end of one, so a prefix is enough.
    """
    shorter, longer = sorted(
        ("".join(each.split()).replace("\ufffd", "") for each in (streamed, final)), key=len
    )
    may_be_held = response.get("tools") or response["status"] == "incomplete"
    if not (longer.startswith(shorter) if may_be_held else longer == shorter):
        raise AuditError(Reason.CANDIDATE_BAD_REPLY, "its last event has another text than its deltas")


def logprob_holders(event: Json) -> list[Json]:
    """The content parts of a reply or event, which may hold `logprobs`. A delta event holds its own."""
    response = event.get("response") or event
    items = [*(response.get("output") or ()), event.get("item") or {}]
    return [event.get("part") or {}, *(part for item in items for part in item.get("content") or ())]


def blank_logprobs(event: Json) -> None:
    for part in logprob_holders(event):
        if part.get("logprobs"):
            part["logprobs"] = None
    if event.get("logprobs"):
        event["logprobs"] = []
