"""Looks for delivered names and values in a text whose calls could not be read."""

import html
import json
import re
from typing import Any

from driftgate.core.checks.delivery.literals import whole_literal
from driftgate.core.wire.jsontext import walk

_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*+(?:[eE][+-]?\d+)?")
_WORD = re.compile(r"\w+")
_NOT_ALPHANUMERIC = re.compile(r"\\u[0-9a-fA-F]{4}|\\.|[^0-9A-Za-z]")


class Words:
    def __init__(self, text: str) -> None:
        self._text = text
        self._words = set(_WORD.findall(text))
        self._numbers = set(map(whole_literal, _NUMBER.findall(text)))

    def has_all_of(self, value: Any) -> bool:
        """Whether every key, string and number of a JSON value is in the text."""
        nested = list(walk(value))
        strings = {key for each in nested if isinstance(each, dict) for key in each}
        strings |= {each for each in nested if isinstance(each, str)}
        numbers = {each for each in nested if type(each) in (int, float)}
        return numbers <= self._numbers and all(map(self.has, strings))

    def has(self, string: str) -> bool:
        """Whether `string` is in the text, escaped or not, and is not part of a longer word."""
        if string in self._words:
            return True
        escaped = json.dumps(string), json.dumps(string, ensure_ascii=False), repr(string)
        forms = {string, html.escape(string, quote=False), *(each[1:-1] for each in escaped)}
        return re.search(rf"(?<!\w)(?:{'|'.join(map(re.escape, forms))})(?!\w)", self._text) is not None


def is_spelled(arguments: str, text: str) -> bool:
    """Whether the letters and digits of some broken or partial JSON come in that order in the text."""
    rest = iter(text.lower().replace("none", "none null"))
    return all(each in rest for each in _NOT_ALPHANUMERIC.sub("", arguments).lower())
