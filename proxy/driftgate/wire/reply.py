"""The parts of an OpenAI reply that every engine shares. A plain reply is a stream of one chunk."""

from collections import defaultdict
from typing import NamedTuple

from driftgate.evidence import AuditError, Unauditable
from driftgate.wire.jsontext import Json, dump, parse_object
from driftgate.wire.sse import EventSplitter

REFUSALS = (400, 422)
"""The only statuses after which a request is sent again without the audit's fields."""


class Part(NamedTuple):
    """One choice's share of one chunk."""

    chunk: Json
    choice: Json


def error_status(chunk: Json) -> int | None:
    """The status that an error inside a 200 stands for, or None if the chunk is no error."""
    error = chunk.get("error")
    if not error:
        return None
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 500


class Opening:
    """Watches a stream's bytes for its first event, which may be an error in place of a status."""

    def __init__(self) -> None:
        self.status: int | None = None
        self._splitter = EventSplitter()

    def feed(self, chunk: bytes) -> int | None:
        if self.status is None and (
            first := next(filter(None, (each.data for each in self._splitter.feed(chunk))), None)
        ):
            self.status = error_status(parse_object(first) or {}) or 200
        return self.status


def failure(status: int) -> Unauditable | AuditError:
    """How an audit ends when the candidate answers with `status` in place of a reply."""
    detail = f"the candidate answered {status}"
    return AuditError("candidate_error", detail) if status >= 500 else Unauditable("client_error", detail)


def parts_by_choice(chunks: list[Json]) -> dict[int, list[Part]]:
    """Untangle interleaved choices. Raises unless each of them ran to its end."""
    choices: dict[int, list[Part]] = defaultdict(list)
    for chunk in chunks:
        if status := error_status(chunk):
            raise failure(status)
        for choice in chunk.get("choices") or ():
            choices[int(choice.get("index", 0))].append(Part(chunk, choice))
    if not choices:
        raise AuditError("candidate_bad_reply", "the reply has no choices")
    for parts in choices.values():
        reasons = [part.choice.get("finish_reason") for part in parts]
        if not any(reasons) or "error" in reasons or "abort" in reasons:
            raise AuditError("candidate_broke_off", "the reply ended without finishing")
    return dict(sorted(choices.items()))


def delivered(chunks: list[Json]) -> dict[int, str]:
    """For each choice, all that the client got as text: reasoning, content and tool calls."""
    pieces: dict[int, list[str | None]] = defaultdict(list)
    for chunk in chunks:
        for choice in chunk.get("choices") or ():
            message = choice.get("delta") or choice.get("message") or {}
            calls = [call.get("function") or {} for call in message.get("tool_calls") or ()]
            pieces[int(choice.get("index", 0))] += [
                message.get("reasoning") or message.get("reasoning_content"),
                choice.get("text") or message.get("content"),
                *(call.get(part) for call in calls for part in ("name", "arguments")),
            ]
    return {
        index: "".join(filter(None, texts)).encode(errors="replace").decode()
        for index, texts in pieces.items()
    }


def was_parsed(chunks: list[Json]) -> bool:
    """Whether a parser made tool calls or reasoning of the text, and so took markup out of it."""
    messages = (
        each.get("delta") or each.get("message") or {}
        for chunk in chunks
        for each in chunk.get("choices") or ()
    )
    return any(
        message.get(part) for message in messages for part in ("tool_calls", "reasoning", "reasoning_content")
    )


def cached_tokens(chunks: list[Json]) -> int | None:
    for chunk in reversed(chunks):
        details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
        if details.get("cached_tokens") is not None:
            return int(details["cached_tokens"])
    return None


def error_body(code: str, message: str, kind: str = "driftgate_error") -> bytes:
    return dump({"error": {"message": message, "type": kind, "param": None, "code": code}})
