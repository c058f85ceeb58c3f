"""Each dialect's `hide` and `read`. Two bytes pick the dialect and the API, and a stream follows."""

import asyncio
import json
from contextlib import suppress
from copy import deepcopy
from typing import Any

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import AuditError, Unauditable
from driftgate.core.wire.jsontext import Json, dump, parse_object
from driftgate.core.wire.reply import delivered, parts_by_choice
from driftgate.core.wire.sse import EventSplitter, data_event
from driftgate.engines import ENGINES, Engine, Identity
from driftgate.engines.connection import Connection

_TURNS = [{"role": "user", "content": "Hi"}]
_ASKED: dict[str, Json] = {
    "chat": {"messages": _TURNS},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": _TURNS},
}
REQUESTS = {api: GenerationRequest.of(api, body | {"stream": True}) for api, body in _ASKED.items()}

_TOKEN = {"token": "token_id:7", "id": 7, "bytes": [97], "logprob": -0.5}
_ENTRIES = [_TOKEN | {"top_logprobs": [_TOKEN]}]
_IDS = {"index": 0, "token_ids": [7], "prompt_token_ids": [1, 2], "finish_reason": "length"}
_COUNTS = {
    "prompt_token_ids": [1, 2],
    "usage": {"prompt_tokens": 2, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}},
    "timings": {"cache_n": 0, "prompt_n": 2, "predicted_n": 1},
    "sglext": {"input_ids": [1, 2], "output_ids": [[7]]},
}
_CALL = {"name": "f", "arguments": "{}"}
_DELTA = {"content": "a", "reasoning": "", "tool_calls": [{"index": 0, "function": _CALL}]}
_LISTS = {"tokens": ["token_id:7"], "token_logprobs": [-0.5], "top_logprobs": [{"token_id:7": -0.5}]}
_RESPONSE = {
    "status": "completed",
    "output": [
        {"type": "reasoning", "summary": [{"text": ""}]},
        {"type": "message", "content": [{"text": "a", "logprobs": _ENTRIES}]},
        {"type": "function_call", **_CALL},
    ],
    "usage": {"input_tokens": 2, "output_tokens": 1, "input_tokens_details": {"cached_tokens": 0}},
    "input_messages": [{"tokens": [1, 2]}],
    "output_messages": [{"tokens": [7]}],
}
REPLIES: dict[str, list[Json]] = {
    "chat": [{"choices": [_IDS | {"delta": _DELTA, "logprobs": {"content": _ENTRIES}}], **_COUNTS}],
    "completions": [
        {"choices": [_IDS | {"text": "a", "logprobs": _LISTS | {"content": _ENTRIES}}], **_COUNTS}
    ],
    "responses": [
        {"type": "response.output_text.delta", "delta": "a", "logprobs": _ENTRIES},
        {"type": "response.completed", "response": _RESPONSE},
    ],
    "messages": [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 2}}},
        {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "f"}},
        {"type": "content_block_delta", "delta": {"text": "a"}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 1}},
    ],
}
"""One token, with the fields of every dialect at once."""


class _Tokeniser(Connection):
    """Answers the calls that llama.cpp's dialect makes while it reads, with no socket."""

    def __init__(self) -> None:
        self.role = "candidate"

    async def call(self, path: str, body: Json | None = None, logprobs: int = 0) -> Json:
        if body and body.get("with_pieces"):
            return {"tokens": [{"id": 7, "piece": "a"} for _ in body["content"]]}
        return {
            "data": [{"id": "m", "meta": {"n_vocab": 16}}],
            "prompt": "Hi",
            "content": "a",
            "tokens": [1, 2],
        }


def engine_of(dialect: str) -> Engine:
    return ENGINES[dialect](_Tokeniser(), Identity(dialect, "1", ("m",)))


def seeds() -> list[bytes]:
    return [
        bytes([dialect, api]) + b"".join(data_event(json.dumps(each).encode()) for each in payloads)
        for dialect in range(len(ENGINES))
        for api, payloads in enumerate(REPLIES.values())
    ]


def check(data: bytes) -> None:
    dialect, api = (
        list(ENGINES)[sum(data[:1]) % len(ENGINES)],
        list(REQUESTS)[sum(data[1:2]) % len(REQUESTS)],
    )
    parsed = (parse_object(event.data or b"") for event in EventSplitter().feed(data[2:]))
    payloads = [each for each in parsed if each is not None]
    with suppress(Unauditable, AuditError):
        hide(engine_of(dialect), REQUESTS[api], payloads)
    with suppress(Unauditable, AuditError):
        asyncio.run(read(engine_of(dialect), REQUESTS[api], payloads))


def hide(engine: Engine, request: GenerationRequest, payloads: list[Json]) -> None:
    """Hiding leaves JSON, or raises an error of shape, as AuditError here."""
    if not engine.dialect.reports_on(request):
        return
    observation = engine.dialect.observe(request)
    for payload in payloads:
        with suppress(RecursionError), engine.connection.reading("the request"):
            shown = observation.hide(chunk := deepcopy(payload))
            assert isinstance(shown, bool)
            assert parse_object(dump(chunk)) is not None


async def read(engine: Engine, request: GenerationRequest, payloads: list[Json]) -> None:
    """As an audit reads a reply. It raises Unauditable or AuditError, or gives sound values."""
    with engine.connection.reading("the request"):
        chunks = request.as_chunks(payloads)
        seen = delivered(parts_by_choice(chunks))
        reply = await engine.read(request, chunks) if engine.dialect.reports_on(request) else None
    for index, each in seen.items():
        assert _is_count(index)
        assert isinstance(each.finish_reason, str)
    if reply is not None:
        assert reply.choices
        assert all(map(_is_count, reply.usage or ()))
        for served in reply.choices:
            assert served.index in seen
            assert len(served.rows) == len(served.token_ids)
            assert all(map(_is_count, [served.prompt_tokens, *served.prompt_ids, *served.token_ids]))


def _is_count(value: Any) -> bool:
    """Counts go into the ledger, and tokens into numpy. Neither takes more than 64 bits."""
    return type(value) is int and 0 <= value < 2**63
