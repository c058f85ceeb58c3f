"""Reads the values that models write in tool calls: JSON, Python literals, and their loose relatives."""

import ast
import json
import re
from typing import Any

from driftgate.core.wire.jsontext import Json

MAX_DEPTH = 64

BROKEN: Any = object()
"""Stands for text that is not a value."""

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+$-]+")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d+)(?:[eE][+-]?\d+)?")
_PYTHON_STRING = re.compile(r"""('''|\"\"\"|'|")(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_ESCAPE = re.compile(
    r"\\(?:[\\'\"abfnrtv]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})"
)
QUOTE_TOKEN = re.compile(r'<\|"\|>|<escape>')
"""Some models put a special token on each side of a string, and escape nothing."""
_CLOSERS = {"[": "]", "(": ")"}


def parse_json(text: str, strict: bool = True) -> Any:
    """Parses a call's arguments as a client would, or returns `BROKEN`. An empty text means no arguments."""
    try:
        return json.loads(text.strip() or "{}", strict=strict)
    except (ValueError, RecursionError):
        return BROKEN


def whole_literal(text: str) -> Any:
    """The value that all of `text` spells, or `BROKEN`."""
    try:
        value, end = literal(text, 0)
    except ValueError:
        return BROKEN
    return BROKEN if text[end:].strip() else value


def literal(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises `ValueError` if there is none."""
    at = skip_space(text, at)
    first = text[at : at + 1]
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    if first == "{":
        return members(text, at + 1, ":", "}", depth)
    if first in _CLOSERS:
        items, at = [], skip_space(text, at + 1)
        while not text.startswith(_CLOSERS[first], at):
            item, at = literal(text, at, depth + 1)
            items.append(item)
            at = _after_item(text, at, _CLOSERS[first])
        return items, at + 1
    if first in ("'", '"'):
        return _string(text, at)
    if quote := QUOTE_TOKEN.match(text, at):
        end = text.index(quote[0], quote.end())
        return text[quote.end() : end], end + len(quote[0])
    if (word := _WORD.match(text, at)) and word[0].lower() in _CONSTANTS:
        return _CONSTANTS[word[0].lower()], word.end()
    if word and _NUMBER.fullmatch(word[0]):
        return (int if word[0].lstrip("+-").isdecimal() else float)(word[0]), word.end()
    raise ValueError("not a value")


def members(text: str, at: int, between: str, closer: str, depth: int = 0) -> tuple[Json, int]:
    """Reads `key: value, ...}` or `key=value, ...)`. Keys need no quotes."""
    found, at = {}, skip_space(text, at)
    while not text.startswith(closer, at):
        key, at = (word[0], word.end()) if (word := _WORD.match(text, at)) else literal(text, at, depth + 1)
        at = skip_space(text, at)
        if not (isinstance(key, str) and text.startswith(between, at)):
            raise ValueError("not a member")
        found[key], at = literal(text, at + 1, depth + 1)
        at = _after_item(text, at, closer)
    return found, at + 1


def _string(text: str, at: int) -> tuple[str, int]:
    if not (string := _PYTHON_STRING.match(text, at)):
        raise ValueError("an unfinished string")
    if (value := parse_json(string[0], strict=False)) is BROKEN:
        body = string[0][len(string[1]) : -len(string[1])]
        value = _ESCAPE.sub(lambda escape: ast.literal_eval(f'"{escape[0]}"'), body)
    return value, string.end()


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _after_item(text: str, at: int, closer: str) -> int:
    at = skip_space(text, at)
    if text.startswith(",", at):
        return skip_space(text, at + 1)
    if not text.startswith(closer, at):
        raise ValueError("not a list")
    return at


def same_value(one: Any, other: Any) -> bool:
    """Whether two values are the same JSON, whatever the order of keys. 1 is 1.0, but is not true or "1"."""
    todo = [(one, other)]
    while todo:
        one, other = todo.pop()
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            todo += [(value, other[key]) for key, value in one.items()]
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            todo += zip(one, other, strict=True)
        elif isinstance(one, dict | list) or not _same_scalar(one, other):
            return False
    return True


def _same_scalar(one: Any, other: Any) -> bool:
    both_nan = one != one and other != other
    return (one == other or both_nan) and isinstance(one, bool) == isinstance(other, bool)
