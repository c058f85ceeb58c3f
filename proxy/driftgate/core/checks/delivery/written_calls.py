"""Finds the tool calls in a model's text, by the few shapes that all formats are made of.

A call is either one object that holds its name and its arguments:

    {"name": "pay", "arguments": {"to": "Ann"}}

or the name of a tool, then any markup, then the arguments in one of three ways:

    {"to": "Ann"}                              Harmony, Mistral, DeepSeek, Kimi, Gemma
    (to="Ann")                                 pythonic
    <parameter=to>Ann</parameter>              Qwen3-Coder, GLM, MiniMax and other XML-like formats
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from driftgate.core.checks.delivery.literals import literal, members, whole_literal
from driftgate.core.checks.markup import MARKER
from driftgate.core.wire.jsontext import Json

_MAX_FALSE_STARTS = 64
"""Each may read far ahead, so their number is bounded."""

_NAME_KEYS = ("name", "tool_name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

_HEADER_STEP = re.compile(
    rf"""\s+|["']?\s*>|:\d+|```(?:json)?|(?:json|code|commentary|analysis)\b|\[CALL_ID\]\w+|{MARKER.pattern}"""
)
_MAX_HEADER_STEPS = 16
_TAG_KEY = re.compile(
    r"""\s*(?:<(?P<tag>[^<>\s=/]*(?:param|arg)[^<>\s=]*)(?:=|\s+(?:name|key)=)["']?(?P<key>[^<>"']+)["']?[^<>]*>"""
    r"""|<\w*key>(?P<pair_key>[^<>]+)</\w*key>\s*<(?P<pair_tag>\w*value)>)"""
)
_CLOSING_TAG = re.compile(r"""["']?>?\s*</""")
_NAMED_IN_TAG = re.compile(r"""[=>]["']?\Z""")


class Raw(NamedTuple):
    """A value between tags. Its text does not show its type."""

    text: str


class WrittenCall(NamedTuple):
    name: str
    arguments: Json
    start: int
    end: int


def calls_in(text: str, names: Collection[str], named_tool: str | None = None) -> list[WrittenCall]:
    """The well-formed calls. Outside an object, only `names` are recognised as tools.

    If the request named a tool, a bare object is that tool's arguments.
    """
    if named_tool and isinstance(bare := whole_literal(MARKER.split(text)[0] or text), dict):
        return [WrittenCall(named_tool, bare, 0, literal(text, 0)[1])]
    alternatives = "|".join(re.escape(name) for name in sorted(filter(None, names), key=len, reverse=True))
    opening = re.compile(rf"\{{|(?<![\w-])(?:{alternatives or '(?!)'})(?![\w-])")
    calls: list[WrittenCall] = []
    at = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (found := opening.search(text, at)):
        call = None
        with suppress(ValueError):
            call = _in_object(text, found.start(), names) if found[0] == "{" else _after_name(text, found)
        calls += [call] if call else []
        at, false_starts = call.end if call else found.end(), false_starts + (not call)
    return calls


def _in_object(text: str, start: int, names: Collection[str]) -> WrittenCall | None:
    value, end = literal(text, start)
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
    if len(value) == 1 and (only := next(iter(value))) in names:
        name, arguments = only, value[only]
    elif arguments is None and name in names and len(value) == 1:
        arguments = {}
    arguments = whole_literal(arguments) if isinstance(arguments, str) else arguments
    return WrittenCall(name, arguments, start, end) if name and isinstance(arguments, dict) else None


def _after_name(text: str, name: re.Match[str]) -> WrittenCall | None:
    at = name.end()
    if text.startswith("(", at):
        arguments, end = members(text, at + 1, "=", ")")
        return WrittenCall(name[0], arguments, name.start(), end)
    if _CLOSING_TAG.match(text, at) and _NAMED_IN_TAG.search(text, max(0, name.start() - 2), name.start()):
        return WrittenCall(name[0], {}, name.start(), at)
    for _ in range(_MAX_HEADER_STEPS):
        if text.startswith("{", at) or _TAG_KEY.match(text, at):
            arguments, end = literal(text, at) if text[at] == "{" else _tagged(text, at)
            return WrittenCall(name[0], arguments, name.start(), end)
        if not (step := _HEADER_STEP.match(text, at)):
            break
        at = step.end()
    return None


def _tagged(text: str, at: int) -> tuple[Json, int]:
    arguments = {}
    while key := _TAG_KEY.match(text, at):
        closer = re.compile(rf"</{re.escape(key['tag'] or key['pair_tag'])}>(?=\s*(?:<|\Z))")
        end = closer.search(text, key.end())
        if not end or _TAG_KEY.search(text, key.end(), end.start()):
            raise ValueError("a value's closing tag is missing")
        arguments[(key["key"] or key["pair_key"]).strip()] = Raw(text[key.end() : end.start()])
        at = end.end()
    return arguments, at
