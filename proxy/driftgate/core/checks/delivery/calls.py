"""Compares delivered tool calls with the model's text, with no parser: nothing invented, nothing lost."""

import html
import json
import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from driftgate.core.checks.delivery import fault
from driftgate.core.checks.delivery.alignment import SEAM, Alignment, align
from driftgate.core.checks.delivery.fault import Fault, of_calls
from driftgate.core.checks.delivery.literals import BROKEN, parse_json, same_value, whole_literal
from driftgate.core.checks.delivery.written_calls import Raw, WrittenCall, calls_in
from driftgate.core.checks.markup import CALL_CLOSES, CALL_OPENS, MARKER, SPECIAL
from driftgate.core.evidence import Delivered, Transcript
from driftgate.core.wire.jsontext import dump, walk

_FRAME = re.compile(
    rf"""(?:{SPECIAL.pattern}|<[^<>\s]{{1,40}}(?:\s+name)?=["']?|[\s\[\]{{}},;:."'>=`]"""
    r"""|(?:to|functions?|type|tool_calls|call|assistant|commentary|analysis|json|functools)\b)*+"""
)
"""What may stand before, between and after calls without being part of the reply."""
_CDATA = re.compile(r"\A\s*<!\[CDATA\[(.*)\]\]>\s*\Z", re.DOTALL)
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_NOT_ALPHANUMERIC = re.compile(r"\\u[0-9a-fA-F]{4}|\\.|[^0-9A-Za-z]")


def fault_in(transcript: Transcript, delivered: Delivered, tail: str, start: int, extra: str) -> Fault | None:
    """`tail` is the text from `start`, where the first call begins. `extra` is the content from there on."""
    asked = transcript.asked
    wrote = calls_in(tail, {*asked.tools, *(name for name, _ in delivered.calls)}, asked.named_tool)
    edges = [0, *(edge for call in wrote for edge in (call.start, call.end)), len(tail)]
    prose = [tail[begin:end] for begin, end in list(pairwise(edges))[::2]]
    prose = [each for each in prose if not _FRAME.fullmatch(each)]
    all_sound = bool(wrote) and not any("{" in each or len(CALL_OPENS.findall(each)) > 1 for each in prose)
    all_sound = all_sound and not any(_holds_a_call(each) for each in prose)
    unfinished = transcript.cut or transcript.may_have_stopped
    if not delivered.calls:
        return _withheld(transcript, wrote if all_sound else [], start, extra, unfinished)
    if not asked.tools:
        return of_calls(
            "tool calls that were not allowed", "made a call, and none was allowed", start, "doubt"
        )
    if unfinished or transcript.partly_known:
        return _in_unfinished(transcript, delivered, wrote, tail, start)
    if not all_sound:
        return _in_unsound(delivered, wrote, tail, start, transcript)
    for number, (call, got) in enumerate(zip(wrote, delivered.calls, strict=False), 1):
        if found := _in_call(transcript, number, call, got, start):
            return found
    if len(delivered.calls) not in (len(wrote), 1 if asked.one_call else None):
        return fault.miscounted(len(wrote), len(delivered.calls), start)
    return _in_prose(prose, extra, tail, start)


def left_as_text(transcript: Transcript, tail: str, start: int) -> Fault | None:
    """For a reply whose call markup reached the client as content. That is right for a bad call."""
    wrote = calls_in(tail, transcript.asked.tools)
    if transcript.cut or transcript.may_have_stopped or not wrote:
        return None
    if not all(call.name in transcript.asked.tools for call in wrote):
        return None
    return of_calls(
        "tool calls left in the text as markup", "left a well-formed call in the text", start, "doubt"
    )


def as_delivered(transcript: Transcript, text: str) -> tuple[tuple[str, str], ...]:
    """The well-formed calls in `text`, as a parser would most likely deliver them."""
    asked = transcript.asked

    def value(wrote: Any, schema: Any) -> Any:
        if not isinstance(wrote, Raw):
            return wrote
        readings = whole_literal(wrote.text), _own_lines(wrote.text)
        return next(
            (each for each in readings if each is not BROKEN and _is_faithful(wrote, each, schema)),
            wrote.text,
        )

    return tuple(
        (
            name,
            dump(
                {
                    key: value(each, _properties(asked.tools.get(name)).get(key))
                    for key, each in arguments.items()
                }
            ).decode(),
        )
        for name, arguments, _, _ in (calls_in(text, asked.tools, asked.named_tool) if asked.tools else ())
    )


def _properties(schema: Any) -> dict[str, Any]:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def _own_lines(raw: str) -> str:
    """Many formats put a value on lines of its own, so one line break at each end is markup."""
    return raw[1:-1] if len(raw) > 1 and raw[0] == raw[-1] == "\n" else raw.removeprefix("\n")


def _holds_a_call(text: str) -> bool:
    opening = CALL_OPENS.search(text)
    return bool(opening and not _FRAME.fullmatch(text, opening.start()))


def _withheld(
    transcript: Transcript, wrote: list[WrittenCall], start: int, extra: str, unfinished: bool
) -> Fault | None:
    """The model began a call, and the client got it neither as a call nor as text."""
    if not extra and (unfinished or transcript.partly_known):
        return None
    if wrote and transcript.asked.tools and not unfinished:
        return fault.miscounted(len(wrote), 0, start)
    return of_calls("replies with lost tool calls", "dropped what may be a call", start, "doubt")


def _in_call(
    transcript: Transcript, number: int, call: WrittenCall, got: tuple[str, str], start: int
) -> Fault | None:
    name, arguments, at = got[0], parse_json(got[1]), start + call.start
    if name != call.name:
        return fault.renamed(number, at)
    if arguments is BROKEN:
        return fault.broken(number, at)
    schema = transcript.asked.tools.get(name)
    return None if _is_faithful(call.arguments, arguments, schema) else fault.altered(number, at)


def _is_faithful(wrote: Any, got: Any, schema: Any) -> bool:
    """Whether `got` is what the model wrote. The tool's schema may decide a value's type."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(wrote, Raw):
        return _is_reading_of(wrote.text, got, _types(schema))
    if isinstance(wrote, dict) and isinstance(got, dict):
        inner = _properties(schema)
        return wrote.keys() == got.keys() and all(_is_faithful(wrote[k], got[k], inner.get(k)) for k in got)
    if isinstance(wrote, list) and isinstance(got, list):
        pairs = zip(wrote, got, strict=False)
        return len(wrote) == len(got) and all(_is_faithful(*pair, schema.get("items")) for pair in pairs)
    if same_value(wrote, got):
        return True
    # Some parsers convert a value to the type that the schema asks for.
    if _type(got) not in (types := _types(schema)) or _type(wrote) in types:
        return False
    text, value = (wrote, got) if isinstance(wrote, str) else (got, wrote)
    return isinstance(text, str) and same_value(whole_literal(text), value)


def _is_reading_of(raw: str, got: Any, types: set[str]) -> bool:
    """Whether the text between two tags stands for `got`, given the types that the schema allows."""
    value = whole_literal(raw)
    if not isinstance(got, str):
        return same_value(value, got) and (_type(got) in types or "string" not in types)
    if types and "string" not in types and value is not BROKEN and _type(value) in types:
        return False
    own_lines = _own_lines(raw)
    return got in (raw, own_lines, html.unescape(own_lines), _CDATA.sub(r"\1", raw), value)


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _types(schema: dict[str, Any]) -> set[str]:
    """The JSON types that a schema names, with `integer` as `number`."""
    options = (
        each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]
    )
    named = walk([each.get("type") for each in (schema, *options) if isinstance(each, dict)])
    return {each.replace("integer", "number") for each in named if isinstance(each, str)}


def _in_unfinished(
    transcript: Transcript, delivered: Delivered, wrote: list[WrittenCall], tail: str, start: int
) -> Fault | None:
    """The last call may be incomplete, but it can hold only what was written."""
    last = len(delivered.calls)
    for number, (call, got) in enumerate(zip(wrote, delivered.calls, strict=False), 1):
        # A stream's parser may hold the end of the last call back, and a cut may leave tagged values out.
        unclosed = not got[1].strip() or parse_json(got[1]) is BROKEN
        tagged = all(isinstance(each, Raw) for each in call.arguments.values())
        in_progress = number == last >= len(wrote) and got[0] == call.name and (unclosed or tagged)
        lagging = number == last and got[0] == call.name and not transcript.whole
        if not (in_progress or lagging) and (found := _in_call(transcript, number, call, got, start)):
            return found
    name, arguments = delivered.calls[-1]
    if transcript.partly_known:
        return None
    if last > len(wrote) + 1:
        return replace(fault.miscounted(len(wrote) + 1, last, start), unconfirmed="doubt")
    if name not in tail and name != transcript.asked.named_tool:
        return fault.renamed(last, start)
    return None if _is_spelled(arguments, tail) else fault.altered(last, start)


def _is_spelled(arguments: str, tail: str) -> bool:
    """Whether the letters and digits of some broken or partial JSON come in that order in the text."""
    rest = iter(tail.lower().replace("none", "none null"))
    return all(each in rest for each in _NOT_ALPHANUMERIC.sub("", arguments).lower())


def _in_unsound(
    delivered: Delivered, wrote: list[WrittenCall], tail: str, start: int, transcript: Transcript
) -> Fault | None:
    """The model's markup is malformed or of an unknown format, so only whole names and values are sought."""
    matched = [
        any(not _in_call(transcript, 0, call, got, start) for call in wrote) for got in delivered.calls
    ]
    for number, (name, arguments) in enumerate(delivered.calls, 1):
        if matched[number - 1]:
            continue
        if name != transcript.asked.named_tool and not _is_whole_in(name, tail):
            return fault.renamed(number, start)
        value = parse_json(arguments)
        if value is BROKEN and not _is_spelled(arguments, tail):
            return fault.broken(number, start)
        if value is not BROKEN and not all(_is_whole_in(each, tail) for each in _atoms(value)):
            return fault.altered(number, start)
    if sum(matched) < len(wrote) and not transcript.asked.one_call:
        return of_calls("replies with lost tool calls", "lost or changed a well-formed call", start, "doubt")
    did = "cannot be checked in full, since the model's markup is malformed or of an unknown format"
    return replace(of_calls("unreadable tool calls", did, start, "unverified"), can_convict=False)


def _atoms(value: Any) -> list[Any]:
    """Every key, string and number."""
    nested = list(walk(value))
    keys = [key for each in nested if isinstance(each, dict) for key in each]
    return keys + [each for each in nested if type(each) in (str, int, float)]


def _is_whole_in(atom: Any, text: str) -> bool:
    """Whether a string or a number is in the text, escaped or not, and is not part of a longer word."""
    if isinstance(atom, str):
        forms = {atom, json.dumps(atom)[1:-1], json.dumps(atom, ensure_ascii=False)[1:-1], repr(atom)[1:-1]}
        spelled = "|".join(map(re.escape, {*forms, html.escape(atom, quote=False)}))
        return re.search(rf"(?<!\w)(?:{spelled})(?!\w)", text) is not None
    numbers = re.findall(r"(?<![\w.])-?\d[\d.]*(?:[eE][+-]?\d+)?", text)
    return any(same_value(whole_literal(each), atom) for each in numbers)


def _in_prose(prose: list[str], extra: str, tail: str, start: int) -> Fault | None:
    """The text between and after the calls. Many parsers drop it, so only the reference can blame a loss."""
    if CALL_OPENS.search(extra) or CALL_CLOSES.search(extra):
        return of_calls(
            "tool calls left in the text as markup", "left a call's markup in the text", start, "doubt"
        )
    plain = MARKER.sub("", SEAM.join(prose))
    if any(word not in plain and word not in tail for word in extra.split()):
        why = f"the text that the client got is not what the tokens decode to, after character {start}"
        return Fault("text", "texts that the tokens do not decode to", why, start)
    text = SEAM.join(_without_frame(each) for each in prose)
    if align(text, Delivered(extra), len(text), fenced=True, plain=frozenset()) == Alignment(None):
        return None
    if extra:
        return of_calls("changed texts after a call", "changed the text that follows a call", start, "doubt")
    lost = of_calls("texts lost after a call", "dropped the text that follows a call", start, "pass")
    return replace(lost, is_setting=True)


def _without_frame(text: str) -> str:
    """Drop the end of the previous call's markup, and the start of the next one's."""
    opening = CALL_OPENS.search(text)
    return re.sub(r"""\A(?:["']?>|\s*[\]}])+""", "", text[: opening.start() if opening else None])
