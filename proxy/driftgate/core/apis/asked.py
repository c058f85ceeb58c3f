"""What a request asks of its reply's ending, shape and sampler.

No field of the request is assumed to be well formed.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from driftgate.core.apis.penalties import split_penalties
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Asked, Reason, Sampler, Unauditable

MAX_STOPS = 1024

NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
NEUTRAL_SAMPLER = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | NO_PENALTIES

_COLDEST = 0.05
"""The lowest temperature that is modelled. Engines round lower ones, each in its own way."""


def asked(request: GenerationRequest) -> Asked:
    body = request.body
    lengths = [
        body[name]
        for name in ("max_tokens", "max_completion_tokens", "n_predict")
        if body.get(name) is not None
    ]
    stops = body.get("stop") if isinstance(body.get("stop"), list) else [body.get("stop")]
    texts = tuple(each for each in stops or () if each and isinstance(each, str))
    if len(texts) > MAX_STOPS:
        raise Unauditable(Reason.UNSUPPORTED_OPTION, f"more than {MAX_STOPS:,} stop strings")
    stop_tokens = body["stop_token_ids"] if isinstance(body.get("stop_token_ids"), list) else []
    choice = body.get("tool_choice")
    functions = (
        [_at(tool, "function") for tool in body["tools"]] if isinstance(body.get("tools"), list) else []
    )
    messages = body["messages"] if request.sets("messages") and isinstance(body["messages"], list) else None
    tools = _schemas(functions)
    return Asked(
        max_tokens=max(lengths)
        if lengths and all(type(each) is int and each > 0 for each in lengths)
        else None,
        lowest_limit=min((limit for each in lengths if (limit := _number(each)) >= 0), default=None),
        stops=texts,
        stop_tokens=tuple(each for each in stop_tokens if type(each) is int),
        passes_end=request.sets("ignore_eos") or request.sets("min_tokens"),
        stop_may_show=bool(body.get("include_stop_str_in_output") or body.get("min_tokens")),
        schema=_schema(body.get("response_format")),
        tools={} if choice == "none" else tools,
        strict_tools=frozenset(str(_at(each, "name")) for each in functions if _at(each, "strict") is True),
        is_chat=request.endpoint == "chat",
        must_call=request.must_call,
        named_tool=named if isinstance(named := _at(_at(choice, "function"), "name"), str) else None,
        one_call=body.get("parallel_tool_calls") is False or isinstance(choice, dict),
        prefill=_prefill(messages[-1]) if messages else "",
        hides_reasoning=body.get("include_reasoning") is False,
    )


def _number(value: Any) -> float:
    """The value as a float, or NaN if it is not a number. Engines accept `"5"` and `5.0` as 5."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _prefill(message: Any) -> str:
    if _at(message, "role") != "assistant":
        return ""
    content = message.get("content")
    parts = [_at(part, "text") for part in content] if isinstance(content, list) else [content]
    text = "".join(part for part in parts if isinstance(part, str))
    thought = message.get("reasoning_content") or message.get("reasoning")
    return f"<think>{thought}</think>{text}" if isinstance(thought, str) else text


def sampler(request: GenerationRequest, defaults: Mapping[str, float]) -> Sampler | None:
    """The sampler's settings. None unless each is stated or among the known `defaults`, and nothing steers.

    The request's penalties and grammar are ignored, because the `sampling` check uses only tokens that they
    do not touch.
    """
    decoding = split_penalties(request)[0].without_grammar.decoding
    values: dict[str, Any] = {
        name: defaults.get(name) if request.body.get(name) is None else request.body[name]
        for name in NEUTRAL_SAMPLER
    } | {name: off for name, off in NO_PENALTIES.items() if request.sets(name)}
    if (
        decoding.greedy
        or decoding.steered
        or not all(type(each) in (int, float) and abs(each) < math.inf for each in values.values())
    ):
        return None
    top_k = values["top_k"]
    if (
        not NO_PENALTIES.items() <= values.items()
        or type(request.body.get("seed")) not in (int, type(None))  # one seed could pass as two: "7", "07"
        or not _COLDEST <= values["temperature"] <= 100
        or top_k == 1
        or type(top_k) is not int
    ):
        return None
    if not (0 < values["top_p"] <= 1 and 0 <= values["min_p"] <= 1):
        return None
    observed = not any(
        request.sets(name) for name in ("logprobs", "top_logprobs", "n_probs", "logprob_token_ids")
    )
    return Sampler(values["temperature"], max(0, top_k), values["top_p"], values["min_p"], observed)


def _schemas(functions: list[Any]) -> dict[str, Any]:
    """Each tool's schema. If two tools share a name, a call may fit either, so that name gets None."""
    names = Counter(str(_at(each, "name")) for each in functions)
    schemas = {str(_at(each, "name")): _at(each, "parameters") for each in functions}
    return {name: schemas[name] if count == 1 else None for name, count in names.items()}


def _schema(response_format: Any) -> Any:
    kind = _at(response_format, "type")
    if kind == "json_object" and len(response_format) == 1:
        return {"type": "object"}
    return (
        (_at(_at(response_format, "json_schema"), "schema") or {})
        if kind in ("json_schema", "json_object")
        else None
    )


def _at(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
