"""Finds the tool calls in a model's text, by the few shapes that all formats are made of.

A call is either one object that holds its name and its arguments:

    {"name": "pay", "arguments": {"to": "Ann"}}

or the name of a tool, then any markup, then the arguments in one of three ways:

    {"to": "Ann"}                              Harmony, Mistral, DeepSeek, Kimi, Gemma
    (to="Ann")                                 pythonic
    <parameter=to>Ann</parameter>              Qwen3-Coder, GLM, MiniMax and other XML-like formats
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from driftgate.core.checks.delivery.literals import (
    BROKEN,
    QUOTE_TOKEN,
    literal,
    members,
    parse_json,
    skip_space,
    whole_literal,
)
from driftgate.core.checks.markup import CALL_CLOSES, CALL_OPENS, MARKER, SPECIAL
from driftgate.core.wire.jsontext import Json

FRAME = re.compile(
    rf"""(?:{SPECIAL.pattern}|<[^<>\s]{{1,40}}(?: \w+){{0,2}}=["']?|[\s\[\]{{}},;:."'>=`]"""
    r"""|(?:to|functions?|type|tool_calls|call|assistant|commentary|analysis|json|functools)\b)*+"""
)
"""What may stand before, between and after calls without being part of the reply."""

_LONGEST_FRAME = 512
_MAX_FALSE_STARTS = 64
"""A failed try at reading a call may scan far ahead, so the number of such tries is bounded."""

_NAME_KEYS = ("name", "tool_name", "function", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

_HEADER_STEP = re.compile(
    rf"""\s+|["']?\s*>|:\d+|```(?:json)?|(?:json|code|commentary|analysis)\b|\[CALL_ID\]\w+|{MARKER.pattern}"""
)
_MAX_HEADER_STEPS = 16
_TAG_KEY = re.compile(
    r"""<(?P<tag>(?:[^<>\s=/]{1,20} ?)?(?:param|arg)[^<>\s=]{0,20})(?:(?P<short>=)|\s{1,8}(?:name|key)=)"""
    r"""["']?(?P<key>[^<>"']++)["']?[^<>]*+>"""
    r"""|<\w{0,20}key>(?P<pair_key>[^<>]++)</\w{0,20}key>\s*<(?P<pair_tag>\w{0,20}value)>"""
)
_CLOSING_TAG = re.compile(r"""["']?>?\s*</""")
_NAMED_IN_TAG = re.compile(r"""[=>]["']?\Z""")


class Raw(NamedTuple):
    """A value between tags. Its text does not show its type."""

    text: str
    other: str
    """The other reading of the line breaks at the value's ends: kept if `text` drops them, and vice versa."""


class WrittenCall(NamedTuple):
    name: str
    arguments: Json
    start: int
    end: int
    sloppy: bool = False
    """The call was written as JSON, but is not strictly valid JSON."""


def calls_in(text: str, names: Collection[str], named_tool: str | None = None) -> list[WrittenCall]:
    """The calls that can be read. Outside an object, only `names` are recognised as tools.

    `text` starts where the first call does. If the request named a tool, a bare object is its arguments.
    """
    with suppress(ValueError):
        if named_tool and text.lstrip().startswith("{"):
            return [_with_object(named_tool, text, 0, 0)]
    alternatives = "|".join(re.escape(name) for name in sorted(filter(None, names), key=len, reverse=True))
    opening = re.compile(rf"\{{|(?<![\w-])(?:{alternatives or '(?!)'})(?![\w-])")
    marks = sorted((*CALL_OPENS.finditer(text), *CALL_CLOSES.finditer(text)), key=re.Match.start)
    calls: list[WrittenCall] = []
    at = false_starts = 0
    while false_starts < _MAX_FALSE_STARTS and (found := opening.search(text, at)):
        call = None
        if _may_start(text, found, calls[-1].end if calls else 0, marks):
            with suppress(ValueError):
                call = _in_object(text, found.start(), names) if found[0] == "{" else _after_name(text, found)
            calls += [call] if call else []
            false_starts += not call
        at = call.end if call else found.end()
    return calls


def _may_start(text: str, found: re.Match[str], since: int, marks: list[re.Match[str]]) -> bool:
    """Whether a call may start at `found`: after an opening marker or another call, not within a sentence."""
    at = found.start()
    before = bisect_right(marks, at, key=re.Match.start)
    if before and (mark := marks[before - 1]).start() >= since:
        if mark.re is CALL_CLOSES:
            return False
        since = min(mark.end(), at)
    if at - since > _LONGEST_FRAME:
        return False
    among_words = found[0] == "{" and not CALL_OPENS.match(text) and "{" not in text[since:at]
    return among_words or FRAME.fullmatch(text, since, at) is not None


def _in_object(text: str, start: int, names: Collection[str]) -> WrittenCall | None:
    whole = _with_object("", text, start, start)
    value = whole.arguments
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    arguments: Any = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
    if len(value) == 1 and (only := next(iter(value))) in names:
        name, arguments = only, value[only]
    elif arguments is None and name in names and len(value) == 1:
        arguments = {}
    arguments = whole_literal(arguments) if isinstance(arguments, str) else arguments
    return whole._replace(name=name, arguments=arguments) if name and isinstance(arguments, dict) else None


def _with_object(name: str, text: str, start: int, at: int) -> WrittenCall:
    value, end = literal(text, at)
    sloppy = parse_json(text[at:end]) is BROKEN and not QUOTE_TOKEN.search(text, at, end)
    return WrittenCall(name, value, start, end, sloppy or text.startswith("}", end))


def _after_name(text: str, name: re.Match[str]) -> WrittenCall | None:
    at = name.end()
    if text.startswith("(", at):
        arguments, end = members(text, at + 1, "=", ")")
        return WrittenCall(name[0], arguments, name.start(), end)
    in_tag = _NAMED_IN_TAG.search(text, max(0, name.start() - 2), name.start())
    if in_tag and _CLOSING_TAG.match(text, at):
        return WrittenCall(name[0], {}, name.start(), at)
    if text.startswith(">", at) and not in_tag:  # a tool has the name of the tag itself
        return None
    for _ in range(_MAX_HEADER_STEPS):
        if text.startswith("{", at):
            return _with_object(name[0], text, name.start(), at)
        if _TAG_KEY.match(text, at):
            arguments, end = _tagged(text, at)
            return WrittenCall(name[0], arguments, name.start(), end)
        if not (step := _HEADER_STEP.match(text, at)):
            break
        at = step.end()
    return None


def _tagged(text: str, at: int) -> tuple[Json, int]:
    arguments = {}
    while key := _TAG_KEY.match(text, skip_space(text, at)):
        closer = re.compile(rf"</{re.escape(key['tag'] or key['pair_tag'])}>(?=\s*(?:<|\Z))")
        end = closer.search(text, key.end())
        if not end or any(
            each["tag"] == key["tag"] for each in _TAG_KEY.finditer(text, key.end(), end.start())
        ):
            raise ValueError("a value's closing tag is missing")
        whole = text[key.end() : end.start()]
        inner = whole.removeprefix("\n").removesuffix("\n")
        # `<parameter=key>` puts its value on lines of its own. The other forms do not.
        value = Raw(inner, whole) if key["short"] else Raw(whole, inner if whole[:1] == "\n" else whole)
        arguments[(key["key"] or key["pair_key"]).strip()], at = value, end.end()
    return arguments, at
