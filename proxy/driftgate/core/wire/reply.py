"""The parts of an OpenAI reply that every engine shares. An unstreamed reply is read as a single chunk."""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from driftgate.core.evidence import AuditError, Delivered, Neutral, Reason, Unauditable, Unavailable
from driftgate.core.wire.jsontext import Json, dump, parse_object
from driftgate.core.wire.sse import EventSplitter

REFUSALS = (400, 422)
"""The statuses that call a request invalid. Only after these is it resent without the audit's fields."""

_UNAUTHORISED = (401, 403)
_UNAVAILABLE = (502, 503, 504)
_MAX_COUNT = 2**31


class Part(NamedTuple):
    """One choice's share of one chunk."""

    chunk: Json
    choice: Json


def error_status(chunk: Json) -> int | None:
    """The HTTP status implied by an error in a 200 reply's body, or None if the chunk is not an error."""
    error = chunk if chunk.get("object") == "error" else chunk.get("error")
    if not error:
        return None
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 500


class FirstEvent:
    """Watches a stream for its first event, where a server may report an error after it has sent a 200."""

    def __init__(self) -> None:
        self.status: int | None = None
        self._splitter = EventSplitter()

    def feed(self, chunk: bytes) -> int | None:
        if self.status is None and (
            first := next(filter(None, (each.data for each in self._splitter.feed(chunk))), None)
        ):
            self.status = error_status(parse_object(first) or {}) or 200
        return self.status

    @classmethod
    async def status_of(cls, status: int, content_type: str, chunks: AsyncIterator[bytes]) -> int:
        """A reply's status, or that of the error which opens its stream. Reads only up to the first event."""
        opening = cls()
        if status == 200 and content_type == "text/event-stream":
            async for chunk in chunks:
                if opening.feed(chunk):
                    break
        return opening.status or status


class Refusal(Unauditable):
    """The candidate would not take the request. Only the reference can say whether it was a bad one."""

    def __init__(self, status: int) -> None:
        super().__init__(Reason.CLIENT_ERROR, f"the candidate answered {status}")
        self.status = status


def failure(status: int) -> Unauditable | AuditError:
    """How an audit ends when the candidate answers with `status` in place of a reply."""
    detail = f"the candidate answered {status}"
    if status >= 500:
        return (Unavailable if status in _UNAVAILABLE else AuditError)(Reason.CANDIDATE_ERROR, detail)
    return Neutral(Reason.CLIENT_ERROR, detail) if status in _UNAUTHORISED else Refusal(status)


def count(value: Any) -> int:
    """Validate a count or an index from a server. JSON's integers are unbounded, but a record's are not."""
    if not 0 <= (number := int(value)) < _MAX_COUNT:
        raise ValueError("not a count")
    return number


def parts_by_choice(chunks: list[Json]) -> dict[int, list[Part]]:
    """Untangle interleaved choices. Raises unless each of them ran to its end."""
    choices: dict[int, list[Part]] = defaultdict(list)
    for chunk in chunks:
        if status := error_status(chunk):
            raise failure(status)
        for choice in chunk.get("choices") or ():
            choices[count(choice.get("index", 0))].append(Part(chunk, choice))
    if not choices:
        raise AuditError(Reason.CANDIDATE_BAD_REPLY, "the reply has no choices")
    for parts in choices.values():
        reasons = [part.choice.get("finish_reason") for part in parts]
        if not all(isinstance(reason, str) for reason in reasons if reason):
            raise AuditError(Reason.CANDIDATE_BAD_REPLY, "a finish reason is not a string")
        if not any(reasons) or "error" in reasons or "abort" in reasons:
            raise AuditError(Reason.CANDIDATE_BROKE_OFF, "the reply ended without finishing")
    return dict(sorted(choices.items()))


def delivered(choices: dict[int, list[Part]]) -> dict[int, Delivered]:
    return {index: _delivered([part.choice for part in parts]) for index, parts in choices.items()}


def _delivered(choices: list[Json]) -> Delivered:
    messages = [each.get("delta") or each.get("message") or {"content": each.get("text")} for each in choices]
    calls: dict[int, list[Json]] = defaultdict(list)
    for message in messages:
        for at, call in enumerate(message.get("tool_calls") or ()):
            calls[call.get("index", at)].append(call.get("function") or {})

    def joined(parts: list[Json], name: str, other: str | None = None) -> str:
        return "".join([part.get(name) or part.get(other or name) or "" for part in parts])

    return Delivered(
        content=joined(messages, "content", "text"),
        reasoning=joined(messages, "reasoning", "reasoning_content"),
        calls=tuple((joined(parts, "name"), joined(parts, "arguments")) for parts in calls.values()),
        finish_reason=next(filter(None, (each.get("finish_reason") for each in reversed(choices))), None),
    )


def usage(chunks: list[Json]) -> tuple[int, int] | None:
    told = chunks[-1].get("usage") or {}
    if not told.get("completion_tokens"):
        return None
    return count(told["prompt_tokens"] or 0), count(told["completion_tokens"])


def cached_tokens(chunks: list[Json]) -> int | None:
    for chunk in reversed(chunks):
        details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
        if details.get("cached_tokens") is not None:
            return int(details["cached_tokens"])
    return None


def error_body(code: str, message: str, kind: str = "driftgate_error") -> bytes:
    return dump({"error": {"message": message, "type": kind, "param": None, "code": code}})
