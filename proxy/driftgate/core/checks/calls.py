"""Comparing the tool calls that a model wrote as sound JSON with those that its client got."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from driftgate.core.checks.markup import MARKER, thought_end
from driftgate.core.evidence import Asked

_MAX_OBJECTS = 64
_OBJECT = re.compile(r'\{\s*["}]')
_BEFORE_ARGUMENTS = re.compile(r"(?:\[ARGS\]|to=[^{}]+<\|message\|>|argument_begin\|>|sep\uff5c>)\s*\Z")
"""The end of a header that names the tool, in formats whose JSON holds only the arguments."""
_LONGEST_HEADER = 128

# Numbers are wrapped so that 1 equals 1.0, and not true.
_DECODER = json.JSONDecoder(
    parse_int=lambda text: (int(text),),
    parse_float=lambda text: (float(text),),
    parse_constant=lambda text: (text,),
    strict=False,
)


def were_altered(calls: Sequence[tuple[str, str]], written: str, asked: Asked) -> bool:
    """Whether a call arrived with a name or values that were not written. Lost calls are `text`'s concern."""
    if not calls:
        return False
    answer = written[thought_end(written) :]
    left = list(_sound_calls(answer, asked, {name for name, _ in calls}))
    unmatched = min(len(left), len(calls))
    for name, arguments in calls:
        try:
            value = _DECODER.decode(arguments.strip() or "{}")
            readings = [(name, value), *[(None, value)] * (name in answer or name == asked.named_tool)]
            match = next((each for each in left if any(reading in each for reading in readings)), None)
        except (ValueError, RecursionError):
            continue
        if match:
            left.remove(match)
            unmatched -= 1
    return unmatched > 0


def _sound_calls(answer: str, asked: Asked, called: set[str]) -> Iterator[list[tuple[str | None, Any]]]:
    """For each call, the ways to read it as a name and arguments. None is a name outside the JSON."""
    at = 0
    for _ in range(_MAX_OBJECTS):
        if not (opening := _OBJECT.search(answer, at)):
            return
        start = opening.start()
        try:
            value, at = _DECODER.raw_decode(answer, start)
        except (ValueError, RecursionError):
            at = opening.end()
            continue
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
        readings: list[tuple[str | None, Any]] = []
        if isinstance(name, str) and (name in asked.tools or name in called) and isinstance(arguments, dict):
            readings.append((name, arguments))
        alone = asked.named_tool and not (answer[:start] + MARKER.sub("", answer[at:])).strip()
        if alone or _BEFORE_ARGUMENTS.search(answer, max(0, start - _LONGEST_HEADER), start):
            readings.append((None, value))
        if readings:
            yield readings
