"""Splitting a log into records: one per line, the values of a JSON document, or GoReplay's payloads."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from driftgate.offline.logs import bare, goreplay, unsupported
from driftgate.offline.logs.cursor import Cursor
from driftgate.offline.logs.parsing import decode, parse
from driftgate.offline.logs.record import FileError, Problem, RecordError, Unusable

_SNIFF_BYTES = 1 << 20
# Stricter than JSON's own rule, because plain text can also start with a bracket: "[12:00:01] ready".
_JSON_START = re.compile(rb'\{\s*(?:["}]|$)|\[\s*(?:[\[{\]]|$)')
_HAR_START = re.compile(
    rb'\{\s*"log"\s*:\s*\{\s*(?="(?:version|creator|browser|pages|entries|comment|_\w*)")'
)
_COMMENT = re.compile(rb"(?:#|//|```)[^\x00]*\n")
_LONE_CARRIAGE_RETURN = re.compile(rb"[}\].]\r[^\s\]},]")


class Value(NamedTuple):
    line: int
    value: Any


class Text(NamedTuple):
    line: int
    data: bytes  # with its line ending, if it has one


def records(cursor: Cursor) -> Iterator[Value | Text | goreplay.Payload | Unusable]:
    while cursor.skip_blank() in (b"#", b"/", b"`") and _COMMENT.fullmatch(comment := cursor.peek_line(1024)):
        yield Text(cursor.line, comment)
        cursor.skip(len(comment))
    first = cursor.peek_line(_SNIFF_BYTES)
    if goreplay.FIRST_LINE.match(first):
        yield from goreplay.payloads(cursor)
        return
    unsupported.check_bytes(first if _JSON_START.match(first) else cursor.peek(512))
    if not first.endswith(b"\n") and _LONE_CARRIAGE_RETURN.search(first):
        raise FileError("its lines end with a carriage return alone. Save it with LF or CRLF line endings.")
    yield from _documents(cursor) if _opens_document(cursor, first) else _lines(cursor)


def _opens_document(cursor: Cursor, first: bytes) -> bool:
    """Whether the file is a JSON document, rather than JSON Lines whose `first` line may be damaged."""
    if _HAR_START.match(first):
        return True
    if not _JSON_START.match(first):
        return False
    if not first.endswith(b"\n"):
        return first.startswith(b"[")
    with suppress(RecordError):
        parse(decode(first))
        return False
    second, start = b"\n", len(first)
    while second.isspace() and start < 2 * _SNIFF_BYTES:
        second = cursor.peek_line(_SNIFF_BYTES, start)
        start += len(second)
    if first.startswith(b"["):
        return first.rstrip() == b"[" or first.rstrip().endswith(b"],") or not second.startswith(b"[")
    if first.rstrip() == b"{":
        return not second.startswith(b"{")
    return second[:1].isspace() or second.startswith((b'"', b"}", b"]"))


def _lines(cursor: Cursor) -> Iterator[Value | Text | Unusable]:
    while cursor.skip_blank():
        line = cursor.line
        try:
            data = cursor.take_line()
            if not _JSON_START.match(data):
                yield Text(line, data)
            elif isinstance(value := parse(decode(data.rstrip())), list):
                yield from _elements_or_pair(line, (Value(line, each) for each in value))
            else:
                yield Value(line, value)
        except RecordError as error:
            yield error.at(line)


def _documents(cursor: Cursor) -> Iterator[Value | Unusable]:
    while mark := cursor.skip_blank():
        if mark == b"[":
            yield from _elements_or_pair(cursor.line, _elements(cursor))
        elif mark == b",":
            cursor.skip(1)
        elif har := _HAR_START.match(cursor.peek(256)):
            cursor.skip(har.end())
            yield from _har_entries(cursor)
        else:
            yield _value(cursor)


def _value(cursor: Cursor) -> Value | Unusable:
    line = cursor.line
    try:
        return Value(line, parse(decode(cursor.take_value())))
    except RecordError as error:
        return error.at(line)


def _elements(cursor: Cursor) -> Iterator[Value | Unusable]:
    cursor.skip(1)
    reported = False
    while (mark := cursor.skip_blank()) not in (b"]", b""):
        if mark == b",":
            cursor.skip(1)
        else:
            yield (element := _value(cursor))
            reported = isinstance(element, Unusable) and not cursor.peek(1)
    if not mark and not reported:
        yield Unusable(cursor.line, Problem.CUT_OFF, "The log stops before the end of its array.")
    cursor.skip(1)


def _elements_or_pair(line: int, elements: Iterable[Value | Unusable]) -> Iterator[Value | Unusable]:
    """An array's elements, or the whole array as one record if it is a request with its response."""
    rest = iter(elements)
    head = list(islice(rest, 2))
    if bare.is_pair(pair := [each.value for each in head if isinstance(each, Value)]):
        head += islice(rest, 2)
        if len(head) <= 3 and all(isinstance(each, Value) for each in head):
            return iter([Value(line, pair)])
    return chain(head, rest)


def _har_entries(cursor: Cursor) -> Iterator[Value | Unusable]:
    """The entries of a HAR file, from just inside its `log` object to the end of the document."""
    depth, previous, found = 2, b"", False
    while depth and (mark := cursor.skip_blank()):
        line = cursor.line
        if mark in b",:}":
            cursor.skip(1)
            depth -= mark == b"}"
        elif mark == b"[" and previous == b'"entries"':
            previous, found = b"", True
            yield from _elements(cursor)
        else:
            try:
                previous = cursor.take_value()
            except RecordError as error:
                yield error.at(line)
                found = found or not cursor.peek(1)
    if depth and not found:
        yield Unusable(cursor.line, Problem.CUT_OFF, "The HAR file stops before its entries.")
