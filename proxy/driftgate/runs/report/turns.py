"""Turns a stored request and its reply into labelled passages of text, whichever API they used."""

from contextlib import suppress
from typing import Any

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Unauditable
from driftgate.core.wire.jsontext import dump

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What reading malformed content can raise. The ledger does not validate the content that it stores."""

Passage = tuple[str, str]


def prompt_turns(api: str, request: str) -> list[Passage]:
    """A chat's messages by role, a completion's prompt, or else the whole request."""
    with suppress(Unauditable, *MALFORMED):
        body = GenerationRequest.parse(api, request.encode(errors="replace")).body
        if "messages" in body:
            return [(str(each["role"]), _message(each)) for each in body["messages"]]
        return [("prompt", _text(body["prompt"]))]
    return [("request", request)]


def delivered_passages(stored: dict[str, Any], kept: dict[str, Any]) -> list[Passage]:
    """What the client got of the choice `kept`. Some records have only its text, all in one piece."""
    if got := kept.get("delivered"):
        calls = [("call", " ".join(call)) for call in got["calls"]]
        parts = [("reasoning", got["reasoning"]), ("", got["content"]), *calls]
    else:
        parts = [("", stored.get("text", {}).get(str(kept.get("index", 0)), ""))]
    return [(label, text) for label, text in parts if text]


def _message(turn: dict[str, Any]) -> str:
    content = turn.get("content") or ""
    parts = [_part(each) for each in content] if isinstance(content, list) else [_text(content)]
    for call in turn.get("tool_calls") or ():
        function = call.get("function") or {}
        parts.append(f"[calls {function.get('name')} with {_text(function.get('arguments'))}]")
    return "\n".join(filter(None, parts))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part)
    return _text(part["text"]) if "text" in part else f"[{str(part.get('type')).removesuffix('_url')}]"


def _text(value: object) -> str:
    return value if isinstance(value, str) else dump(value).decode()
