"""Reading the Python `repr`s in vLLM's log lines as literals, without running any of them."""

import ast
import re
import warnings
from typing import Any

from driftgate.core.wire.jsontext import Json, walk
from driftgate.offline.logs.body import NOT_GENERATION
from driftgate.offline.logs.parsing import CUT_OFF, parse
from driftgate.offline.logs.record import Problem, RecordError

MAX_PARAMS_CHARS = 1 << 18  # a syntax tree takes hundreds of times the memory of its text

_MALFORMED = (Problem.MALFORMED, "The line does not follow a known layout of vLLM's request log.")
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_NAME = re.compile(r"(?:, )?([a-z_ ]{1,40}): ")
_TOKEN = re.compile(rf"{_STRING}|[(\[{{]|[)\]}}]|, (?=[a-z_ ]{{1,40}}: )|['\"]")
_ENUM = re.compile(rf"({_STRING})|<[\w.]+: [^<>]{{1,40}}>")

# A server fills these from the model's own defaults if a request leaves them out, so they are always kept.
_ALWAYS_KEPT = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")
# These are kept only if they differ from the value given here.
_DEFAULTS: Json = {
    "n": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": None,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "thinking_token_budget": None,
    "include_stop_str_in_output": False,
    "ignore_eos": False,
    "min_tokens": 0,
    "logprobs": None,
    "prompt_logprobs": None,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "truncate_prompt_tokens": None,
}
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


def split(text: str) -> dict[str, str]:
    """The fields of `name: value, name: value.`, with each value still as text."""
    fields, at = {}, 0
    while name := _NAME.match(text, at):
        depth, at = 0, len(text) - 1
        for token in _TOKEN.finditer(text, name.end()):
            mark = text[token.start()]
            if mark in "'\"" and token.end() - token.start() == 1:
                raise RecordError(*CUT_OFF)
            if mark == "," and depth == 0:
                at = token.start()
                break
            depth += (mark in "([{") - (mark in ")]}")
        else:
            if depth or not text.endswith("."):
                raise RecordError(*CUT_OFF)
        fields[name[1]] = text[name.end() : at]
    if at != len(text) - 1:
        raise RecordError(*CUT_OFF)
    return fields


def string(text: str) -> str | None:
    if text == "None":
        return None
    if not re.fullmatch(_STRING, text):
        raise RecordError(*_MALFORMED)
    return str(_literal(_syntax_tree(text)))


def token_ids(text: str) -> list[int] | None:
    ids = None if text == "None" else parse(text)
    if ids is not None and not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise RecordError(*_MALFORMED)
    return ids


def adapter(text: str) -> str | None:
    name = re.search(rf"lora_name=({_STRING})", text)
    return string(name[1]) if name else None


def sampling(text: str) -> Json:
    """Turn the text `SamplingParams(...)` into the matching fields of a completions request."""
    if text.startswith("BeamSearchParams(") or "use_beam_search=True" in text:
        raise RecordError(Problem.UNSUPPORTED, "The request used beam search.")
    if not text.startswith("SamplingParams("):
        raise RecordError(*NOT_GENERATION)
    if len(text) > MAX_PARAMS_CHARS:
        raise RecordError(Problem.TOO_LARGE, "The sampling parameters are longer than the limit of 256 KiB.")
    body: Json = {}
    for name, node in _keywords(_syntax_tree(_ENUM.sub(lambda match: match[1] or "None", text))).items():
        if name in ("structured_outputs", "guided_decoding") and isinstance(node, ast.Call):
            given = {key: _literal(each) for key, each in _keywords(node).items() if key in _CONSTRAINTS}
            body["structured_outputs"] = {key: value for key, value in given.items() if value is not None}
        elif name in _ALWAYS_KEPT or name in _DEFAULTS:
            if (value := _literal(node)) not in (None, _DEFAULTS.get(name)):
                body[name] = value
        elif name == "extra_args" and isinstance(value := _literal(node), dict):
            value.pop("kv_transfer_params", None)  # it would make the server call another host
            body |= {"vllm_xargs": value} if value else {}
    return body


def _syntax_tree(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise RecordError(*_MALFORMED) from None


def _keywords(node: ast.expr) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Call):
        raise RecordError(*_MALFORMED)
    return {each.arg: each.value for each in node.keywords if each.arg}


def _literal(node: ast.expr) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, OverflowError):
        raise RecordError(*_MALFORMED) from None
    if not all(map(_is_json, walk(value))):
        raise RecordError(*_MALFORMED)
    return value


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value)
    return value is None or isinstance(value, str | int | float | list)
