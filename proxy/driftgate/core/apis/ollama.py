"""Ollama's own two routes, translated to chat. They stream by default, as lines of JSON."""

import json
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from driftgate.core.apis.base import Api, Translation
from driftgate.core.apis.chat import tool_call
from driftgate.core.apis.fields import FIELDS
from driftgate.core.apis.images import image_part
from driftgate.core.evidence import Neutral, Reason, Unauditable
from driftgate.core.wire.jsontext import Json, dump
from driftgate.core.wire.reply import error_status, failure

_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
"""The options that a chat has under another name."""

_SETTINGS = frozenset(
    """
    frequency_penalty min_p mirostat num_ctx num_predict presence_penalty repeat_penalty seed stop temperature
    top_k top_p typical_p
    """.split()  # noqa: SIM905
)
_NO_EFFECT = FIELDS.keys() | set(
    """
    draft_num_predict f16_kv logits_all low_vram main_gpu mirostat_eta mirostat_tau num_batch num_gpu num_keep
    num_thread numa penalize_newline repeat_last_n tfs_z use_mlock use_mmap vocab_only
    """.split()  # noqa: SIM905
)
"""Options to drop: other servers' fields, loading options, and tuning for settings that are allowed for."""

_KEPT = ("model", "tools", "logprobs", "top_logprobs")


class OllamaChat(Api):
    name = "ollama_chat"
    path = "/api/chat"
    only_on = "ollama"
    streams_lines = True
    text_field: ClassVar[str] = "messages"

    def streams(self, body: Json) -> object:
        return True if body.get("stream") is None else body["stream"]

    def translate(self, body: Json, translation: Translation) -> Json:
        """Fields that are not named here are dropped, since Ollama ignores those that it does not know."""
        if not body.get(self.text_field) or body.get("_debug_render_only"):
            raise Neutral(Reason.CLIENT_ERROR, "the request only loads or unloads a model, or shows a prompt")
        think, shape = body.get("think"), body.get("format")
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": shape}}
        chat = {
            **chat_settings(body.get("options") or {}),
            **{name: body.get(name) for name in _KEPT},
            **self._prompt(body),
            "stream": self.streams(body),
            "reasoning_effort": "none" if think is False else think if isinstance(think, str) else None,
            "response_format": {"type": "json_object"} if shape == "json" else schema if shape else None,
        }
        return {name: value for name, value in chat.items() if value is not None}

    def _prompt(self, body: Json) -> Json:
        return {"messages": [_turn(each) for each in body["messages"]]}

    def as_chunks(self, payloads: list[Json]) -> list[Json]:
        numbers = count()
        return [_as_chunk(each, numbers) for each in payloads]

    def ended(self, events: list[Json]) -> list[Json]:
        return [*events, {"done": True, "done_reason": "length"}] if events else []

    def error_event(self, code: str, message: str) -> bytes:
        return dump({"error": message, "code": code}) + b"\n"

    def may_hold_evidence(self, chunk: Json) -> bool:
        return "logprobs" in chunk


class OllamaGenerate(OllamaChat):
    name = "ollama_generate"
    path = "/api/generate"
    text_field = "prompt"

    def _prompt(self, body: Json) -> Json:
        if body.get("context"):
            raise Unauditable(Reason.STATEFUL, "its earlier turns are given as a context")
        for name in ("suffix", "template", *["images"] * bool(body.get("raw"))):
            if body.get(name):
                raise Unauditable(Reason.UNSUPPORTED_OPTION, name)
        if body.get("raw"):
            return {"prompt": body["prompt"]}
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        user = _turn({"role": "user", "content": body["prompt"], "images": body.get("images")})
        return {"messages": [*system, user]}


def chat_settings(options: Json) -> Json:
    """Ollama's `options`, or a Modelfile's parameters, as the fields of a chat."""
    kept = {name: value for name, value in options.items() if name in _SETTINGS or name not in _NO_EFFECT}
    if isinstance(limit := kept.get("num_predict"), int | float) and limit <= 0:  # that means no limit
        del kept["num_predict"]
    return {_RENAMED.get(name, name): value for name, value in kept.items()}


def _turn(message: Json) -> Json:
    turn = {"role": message["role"].lower(), "content": message.get("content") or ""}
    if images := message.get("images"):
        # The real format is not given, and servers tell it from the bytes.
        parts = [image_part(f"data:image/png;base64,{each}") for each in images]
        turn["content"] = [*parts, {"type": "text", "text": turn["content"]}]
    if thought := message.get("thinking"):
        turn |= {"reasoning": thought, "reasoning_content": thought}
    if calls := message.get("tool_calls"):
        turn["tool_calls"] = [_call(each, at) for at, each in enumerate(calls)]
    if turn["role"] == "tool":
        turn["tool_call_id"] = message.get("tool_call_id") or "call00000"
    return turn


def _call(call: Json, at: int) -> Json:
    arguments = json.dumps(call["function"].get("arguments") or {}, ensure_ascii=False)
    return tool_call(call.get("id") or f"call{at:05}", call["function"]["name"], arguments)


def _as_chunk(line: Json, numbers: Iterator[int]) -> Json:
    """One line as a chat chunk. A tool call is never split, so each takes the next of `numbers` as index."""
    if status := error_status(line):
        raise failure(status)
    message = line.get("message") or {"content": line.get("response"), "thinking": line.get("thinking")}
    calls = [_call(each, 0) | {"index": next(numbers)} for each in message.get("tool_calls") or ()]
    choice = {
        "delta": {
            "content": message.get("content"),
            "reasoning": message.get("thinking"),
            "tool_calls": calls,
        },
        "logprobs": {"content": line.get("logprobs")},
        "finish_reason": line.get("done_reason") or "stop" if line.get("done") else None,
    }
    counts = {
        "prompt_tokens": line.get("prompt_eval_count"),
        "completion_tokens": line.get("eval_count"),
        "prompt_tokens_details": {"cached_tokens": line.get("prompt_eval_cached_count")},
    }
    return {"choices": [choice], "usage": counts}
