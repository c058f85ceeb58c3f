"""What a model may have written, given only the reasoning, text and tool calls that its client got.

Parsers drop the markup, and often the layout of a call's JSON. So these are guesses, the likeliest first.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from driftgate.core.checks.delivery.literals import BROKEN, parse_json
from driftgate.core.evidence import Delivered

Span = tuple[int, int]

_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)(?:"(\s*:)?|\\?\Z)', re.DOTALL)
"""A JSON string, and the colon that follows if it is a key."""
_LAYOUTS: tuple[dict[str, Any], ...] = ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4})
_THOUGHTS = (("<think>\n", "\n</think>\n\n"), ("<think>", "</think>"), ("<think>\n", "</think>\n\n"))


class Wording(NamedTuple):
    text: str
    prose: list[Span]
    """Where the reasoning and the answer are. The client got these as they were written."""
    calls_from: int
    """Where the calls start, or the text's length."""


def wordings(seen: Delivered, opens_thought: bool, templated: str | None, forced: bool) -> Iterator[Wording]:
    """Guesses at the text that the model wrote for the reply `seen`, the likeliest first.

    `templated` is the calls as the chat template writes them. `forced` says that the request required a call,
    which may then be bare JSON.
    """
    for calls in _calls(seen.calls, templated, forced) if seen.calls else [""]:
        for opener, closer in _THOUGHTS if seen.reasoning or opens_thought else [("", "")]:
            thought, answer = seen.reasoning, seen.content
            if closer:
                opener = "" if opens_thought else opener.rstrip() if thought[:1].isspace() else opener
                closer = closer.lstrip() if thought[-1:].isspace() else closer
                closer = "" if not (answer or calls) else closer.rstrip() if answer[:1].isspace() else closer
            head = opener + thought + closer
            spans = [(len(opener), len(opener + thought)), (len(head), len(head + answer))]
            for gap in ("", "\n", "\n\n") if calls and answer and not answer[-1].isspace() else [""]:
                before = head + answer + gap
                yield Wording(before + calls, [each for each in spans if each[0] < each[1]], len(before))


def _calls(calls: Sequence[tuple[str, str]], templated: str | None, forced: bool) -> list[str]:
    values = [parse_json(arguments, strict=False) for _, arguments in calls]
    as_delivered = [arguments for _, arguments in calls]
    layouts = [] if BROKEN in values else _LAYOUTS
    spelled = [
        as_delivered,
        *([json.dumps(each, ensure_ascii=False, **how) for each in values] for how in layouts),
    ]
    names = [json.dumps(name, ensure_ascii=False) for name, _ in calls]
    marked, bare = [templated] if templated else [], []
    for arguments, space in product(spelled, (" ", "")):
        usual, other = (_objects(names, key, arguments, space) for key in ("arguments", "parameters"))
        listed = f"[{f',{space}'.join(usual)}]"
        marked.append("\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in usual))
        marked += [f"<tool_call>{listed}", f"<|tool_call|>{listed}", listed, "; ".join(other)]
        bare += [f"[{f',{space}'.join(other)}]", *arguments[: len(calls) == 1]]
    return list(dict.fromkeys(marked + bare * forced))


def _objects(names: list[str], key: str, arguments: list[str], space: str) -> list[str]:
    pairs = zip(names, arguments, strict=True)
    return [f'{{"name":{space}{name},{space}"{key}":{space}{each}}}' for name, each in pairs]


def value_spans(text: str, start: int, documents: Sequence[str], schemas: str, numbers: bool) -> list[Span]:
    """Where the values of these JSON `documents` stand in `text`, from `start` on.

    A string that occurs in `schemas` (the request's, as JSON) is left out: a grammar may have chosen it.
    """
    spans, parsed = [], [parse_json(each, strict=False) for each in documents]
    for value in (each for document in parsed if document is not BROKEN for each in _leaves(document)):
        if isinstance(value, str) and value and json.dumps(value, ensure_ascii=False) not in schemas:
            forms = [(f'"{json.dumps(value, ensure_ascii=False)[1:-1]}"', 1), (f"\n{value}\n", 1), (value, 0)]
        elif numbers and type(value) in (int, float, bool):
            forms = [(json.dumps(value), 0)]
        else:
            continue
        for form, margin in forms:
            if (found := text.find(form, start)) >= 0:
                start = found + len(form)
                spans.append((found + margin, start - margin))
                break
    return spans


def string_spans(text: str, schemas: str) -> list[Span]:
    """Where the JSON string values in `text` are, even if it is cut off. For `schemas`, see `value_spans`."""
    strings = (each for each in _STRING.finditer(text) if each[1] and not each[2])
    return [each.span(1) for each in strings if f'"{each[1]}' not in schemas]


def _leaves(value: Any) -> Iterator[Any]:
    """The scalars in a JSON value, in the order in which they were written."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value
