"""Taking one line or one JSON value at a time from a source, in bounded memory and linear time.

The cursor only finds where a value ends, and `parsing` parses it. That way line numbers are kept, the
standard library decides what is valid JSON, and an oversized record is skipped without being held in memory.
"""

import re

from driftgate.offline.logs.parsing import CUT_OFF, MAX_DEPTH, MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE
from driftgate.offline.logs.record import Problem, RecordError
from driftgate.offline.logs.source import Source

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
        """Skip white space, NULs and byte order marks. Return the next byte, or no bytes at the end."""
        while self._buffer or self._fill():
            if size := _match_end(_BLANK, self._buffer, 0):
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

    def take_through(self, marker: bytes) -> bytes | None:
        """Take the bytes up to the end of `marker`, or of the input. None if they are over the size limit."""
        searched, too_large = 0, False
        while (found := self._buffer.find(marker, searched)) < 0:
            searched = max(0, len(self._buffer) - len(marker))
            if too_large or searched > MAX_RECORD_BYTES:
                self.skip(searched)
                searched, too_large = 0, True
            if not self._fill():
                break
        size, end = (found, found + len(marker)) if found >= 0 else (len(self._buffer), len(self._buffer))
        data = None if too_large or size > MAX_RECORD_BYTES else self.peek(end)
        self.skip(end)
        return data

    def take_value(self) -> bytes:
        """Take the JSON value that starts here. The cursor always advances, even if this raises."""
        if self.peek(1) not in b'{["':
            data = self.peek(max(1, _match_end(_SCALAR, self.peek(_MAX_INDENT), 0)))
            self.skip(len(data))
            return data
        depth, problem = 0, None
        in_string = self.peek(1) == b'"'
        at = int(in_string)
        while True:
            at = _match_end(_IN_STRING if in_string else _TO_BRACKET, self._buffer, at)
            mark = bytes(self._buffer[at : at + 2])
            if mark in (b"", b"\\"):
                if problem or at > MAX_RECORD_BYTES:
                    problem = problem or TOO_LARGE
                    self.skip(at)
                    at = 0
                if not self._fill():
                    self.skip(len(self._buffer))
                    raise RecordError(*problem or CUT_OFF)
                continue
            if mark.startswith(b'"'):
                in_string, at = not in_string, at + 1
            elif in_string:
                self.skip(at)
                self._skip_to_next_record()
                raise RecordError(Problem.NOT_JSON, "A string in the record is not closed on its line.")
            elif run := _match_end(_OPENERS, self._buffer, at) - at:
                depth, at = depth + run, at + run
                problem = problem or (TOO_DEEP if depth > MAX_DEPTH else None)
            else:
                run = min(depth, _match_end(_CLOSERS, self._buffer, at) - at)
                depth, at = depth - run, at + run
            if depth == 0:
                break
        problem = problem or (TOO_LARGE if at > MAX_RECORD_BYTES else None)
        data = b"" if problem else self.peek(at)
        self.skip(at)
        if problem:
            raise RecordError(*problem)
        return data

    def _skip_to_next_record(self) -> None:
        """After an unclosed string, brackets cannot be counted, so find the next record by its indent."""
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

    def _fill(self) -> bool:
        data = b"" if self._ended else self._source.read()
        self._buffer += data
        self._ended = not data
        return not self._ended


def _match_end(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
