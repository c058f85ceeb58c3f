"""Taking one line or one JSON value at a time from a source, in bounded memory and linear time.

A value is delimited here and parsed elsewhere. That keeps line numbers, lets the standard library's parser
decide what JSON is, and lets a record that is too large be passed over without being held.
"""

import re

from driftgate.logs.record import RecordError
from driftgate.logs.source import Source
from driftgate.logs.values import CUT_OFF, MAX_DEPTH, MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE

_BOM = b"\xef\xbb\xbf"
# Rotating a log by copy and truncate leaves NUL bytes at its start.
_BLANK = re.compile(rb"[\s\x00]*")
_IN_STRING = re.compile(rb'(?:[^"\\\n]++|\\.)*+')
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\\n]++|\\.)*+")*+')
_SCALAR = re.compile(rb'[^"\[\]{},:\n]*')
_OPENERS = re.compile(rb"[\[{]*")
_CLOSERS = re.compile(rb"[\]}]*")
_MAX_INDENT = 256


class Cursor:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._buffer = bytearray()
        self._ended = False
        self._indent = b""
        self.line = 1

    @property
    def progress(self) -> float | None:
        return self._source.progress(len(self._buffer))

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._buffer

    def peek(self, size: int) -> bytes:
        while len(self._buffer) < size and self._fill():
            pass
        return bytes(self._buffer[:size])

    def peek_line(self, limit: int, start: int = 0) -> bytes:
        """The bytes from `start` to the end of their line, or the first `limit` of them."""
        searched = start
        while (end := self._buffer.find(b"\n", searched) + 1) == 0:
            searched = max(start, len(self._buffer))
            if searched - start >= limit or not self._fill():
                end = searched
                break
        return bytes(self._buffer[start : min(end, start + limit)])

    def skip(self, size: int) -> None:
        self.line += self._buffer.count(b"\n", 0, size)
        del self._buffer[:size]

    def skip_blank(self) -> bytes:
        """Move to the next byte that means something, and return it. At the end there is none."""
        while self._buffer or self._fill():
            if size := self._match(_BLANK, 0):
                _, newline, indent = self._buffer[:size].rpartition(b"\n")
                self._indent = ((b"" if newline else self._indent) + indent)[:_MAX_INDENT]
                self.skip(size)
            elif self._buffer[0] == _BOM[0] and self.peek(len(_BOM)) == _BOM:
                self.skip(len(_BOM))
            else:
                return self.peek(1)
        return b""

    def take_line(self) -> bytes:
        data = self.peek_line(MAX_RECORD_BYTES + len(b"\r\n"))
        if len(data) > MAX_RECORD_BYTES and len(data.rstrip(b"\r\n")) > MAX_RECORD_BYTES:
            self._skip_line()
            raise RecordError(*TOO_LARGE)
        self.skip(len(data))
        return data

    def take_value(self) -> bytes:
        """The object, array, string or scalar that starts here. Always moves on."""
        if self.peek(1) not in b'{["':
            data = self.peek(max(1, _end(_SCALAR, self.peek(_MAX_INDENT), 0)))
            self.skip(len(data))
            return data
        depth, refusal = 0, None
        in_string = self.peek(1) == b'"'
        at = int(in_string)
        while True:
            at = self._match(_IN_STRING if in_string else _TO_BRACKET, at)
            mark = bytes(self._buffer[at : at + 2])
            if mark in (b"", b"\\"):
                if refusal or at > MAX_RECORD_BYTES:
                    refusal = refusal or TOO_LARGE
                    self.skip(at)
                    at = 0
                if not self._fill():
                    self.skip(len(self._buffer))
                    raise RecordError(*refusal or CUT_OFF)
                continue
            if mark.startswith(b'"'):
                in_string, at = not in_string, at + 1
            elif in_string:
                self.skip(at)
                self._skip_to_sibling()
                raise RecordError("not_json", "A string in the record is not closed on its line.")
            elif run := self._match(_OPENERS, at) - at:
                depth, at = depth + run, at + run
                refusal = refusal or (TOO_DEEP if depth > MAX_DEPTH else None)
            else:
                run = min(depth, self._match(_CLOSERS, at) - at)
                depth, at = depth - run, at + run
            if depth == 0:
                break
        refusal = refusal or (TOO_LARGE if at > MAX_RECORD_BYTES else None)
        data = b"" if refusal else self.peek(at)
        self.skip(at)
        if refusal:
            raise RecordError(*refusal)
        return data

    def _skip_to_sibling(self) -> None:
        """Brackets mean nothing after a lost quote, so look for a record indented like the broken one."""
        starts = (self._indent + b"{", self._indent + b"[")
        self._skip_line()
        while (ahead := self.peek(len(starts[0]))) and ahead not in starts:
            self._skip_line()

    def _skip_line(self) -> None:
        while (end := self._buffer.find(b"\n")) < 0:
            self._buffer.clear()
            if not self._fill():
                return
        self.skip(end + 1)

    def _match(self, pattern: re.Pattern[bytes], start: int) -> int:
        return _end(pattern, self._buffer, start)

    def _fill(self) -> bool:
        data = b"" if self._ended else self._source.read()
        self._buffer += data
        self._ended = not data
        return not self._ended


def _end(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
