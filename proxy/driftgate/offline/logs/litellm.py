"""LiteLLM's standard logging payloads and spend logs."""

import re
from collections.abc import Iterator
from typing import Any

from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs.body import NOT_GENERATION, OTHER_GENERATION, request
from driftgate.offline.logs.parsing import embedded, epoch
from driftgate.offline.logs.record import LoggedRequest, Problem, RecordError

_CALLS: dict[str, str | None] = {
    "completion": "chat",
    "acompletion": "chat",
    "text_completion": "completions",
    "atext_completion": "completions",
    "anthropic_messages": "messages",
    "aanthropic_messages": "messages",
    "responses": "responses",
    "aresponses": "responses",
    "": None,  # a call that failed before it was routed
}
_GENERATES_NO_TEXT = re.compile(
    r"embedding|rerank|moderation|search|image_|video|speech|transcription|ocr|file|batch|fine_tuning|mcp"
    r"|vector_store|container|sandbox|^a?(get|list|retrieve|delete|cancel)_"
)
"""Call types that are known to generate no text. Any other type may, so it counts against coverage."""
_GATEWAY_FIELDS = ("extra_body", "max_retries", "metadata", "proxy_server_request")
_REDACTED = "redacted-by-litellm"
_TRUNCATED = re.compile(
    r"litellm_truncated|\.\.\. ?\(truncated \d+ chars\)|truncated by litellm|\[base64_data truncated"
)


def matches(record: Json) -> bool:
    return "call_type" in record and not record.keys().isdisjoint(
        ("startTime", "model_parameters", "proxy_server_request")
    )


def read(record: Json) -> Iterator[LoggedRequest]:
    call = str(record["call_type"] or "")
    if call not in _CALLS:
        raise RecordError(*(NOT_GENERATION if _GENERATES_NO_TEXT.search(call) else OTHER_GENERATION))
    body = _original_body(record) or _rebuild_body(record, _CALLS[call])
    for text in walk(body):
        if text == _REDACTED:
            raise RecordError(Problem.REDACTED, "LiteLLM replaced the request's text with a placeholder.")
        if isinstance(text, str) and _TRUNCATED.search(text):
            raise RecordError(Problem.TRUNCATED, "LiteLLM shortened the request's text.")
    body |= _as_object(body.get("extra_body"))
    body = {k: v for k, v in body.items() if k not in _GATEWAY_FIELDS and not k.startswith("litellm_")}
    yield request(body, epoch(record.get("startTime")), _CALLS[call])


def _original_body(record: Json) -> Json:
    call = _as_object(record.get("proxy_server_request"))
    return _as_object(call["body"]) if "body" in call and "url" in call else call


def _rebuild_body(record: Json, endpoint: str | None) -> Json:
    messages = record.get("messages")
    if "model_parameters" not in record or not messages:
        raise RecordError(
            Problem.NO_BODY, "LiteLLM did not keep the request; see store_prompts_in_spend_logs."
        )
    if endpoint in ("messages", "responses"):
        raise RecordError(Problem.UNSUPPORTED, "A Messages or Responses call is read only from a spend log.")
    body: Json = {}
    if isinstance(model := record.get("model"), str) and model:
        body["model"] = model.removeprefix(f"{record.get('custom_llm_provider')}/")
    if endpoint == "completions":
        body["prompt"] = _prompt(messages)
    else:
        body["messages"] = (
            embedded(messages) if isinstance(messages, str) and messages[0] == "[" else messages
        )
    body |= {k: v for k, v in _as_object(record["model_parameters"]).items() if k not in body}
    if isinstance(record.get("stream"), bool):
        body["stream"] = record["stream"]
    return body


def _prompt(messages: Any) -> Any:
    """LiteLLM logs each prompt of a text completion as a user's message."""
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        return messages
    prompts = [each.get("content") for each in messages]
    return prompts[0] if len(prompts) == 1 else prompts


def _as_object(value: Any) -> Json:
    value = embedded(value)
    return value if isinstance(value, dict) else {}
