"""Cutting a byte stream into server-sent events without decoding it.

Only CR and LF end a line, so characters split across chunks and U+2028 need no care. Every byte fed in
comes out again, in an event's `raw` or in `rest`.
"""

import re
from collections.abc import Callable

DONE = b"[DONE]"
STREAM_TYPES = ("text/event-stream", "application/x-ndjson")

_BLANK_LINE = re.compile(rb"(?>\r\n|\n|\r){2}")
_USUAL_BLANK_LINE = re.compile(rb"\n\n")
"""A much faster `_BLANK_LINE`, for data that has no CR."""
_CR, _LF = b"\r\n"
_DATA = (b"data:", b"data\r", b"data\n")


class Event:
    __slots__ = ("_usual", "data", "raw")

    def __init__(self, raw: bytes, usual_data: bytes | None = None) -> None:
        """Pass `usual_data` if `_usual_data(raw)` has already been worked out."""
        self.raw = raw
        self.data = usual_data or _usual_data(raw)
        """The event's data lines, joined. None for a comment."""
        self._usual = self.data is not None
        if not self._usual:
            lines = self._values(b"data")
            self.data = b"\n".join(lines) if lines else None

    @property
    def name(self) -> str | None:
        """The value of the event's last `event` field, whether that comes before or after the data."""
        names = self._values(b"event") if not self._usual else None
        return names[-1].decode(errors="replace") or None if names else None

    def _values(self, field: bytes) -> list[bytes]:
        """Every value of `field` in the event. A line with no colon is a field with an empty value."""
        values = []
        for line in self.raw.splitlines():
            name, _, value = line.partition(b":")
            if name == field:
                values.append(value.removeprefix(b" "))
        return values

    def with_data(self, data: bytes) -> bytes:
        """The event's bytes with its data replaced by one line. Other fields and line endings are kept."""
        if self._usual:
            return data_event(data)
        lines = self.raw.splitlines(keepends=True)
        # Keep the last data line's place. Otherwise a CR before it would join the blank line's LF into one
        # line ending.
        *others, last = (at for at, line in enumerate(lines) if line.startswith(_DATA) or line == b"data")
        line = lines[last]
        name = b"data: " if line.startswith(b"data: ") else b"data:"
        lines[last] = name + data + line[len(line.rstrip(b"\r\n")) :]
        for at in others:
            lines[at] = b""
        return b"".join(lines)


class EventSplitter:
    event: Callable[[bytes], Event] = Event
    """Builds an `Event` from one event's raw bytes."""

    def __init__(self) -> None:
        self.rest = bytearray()
        """The start of an event whose end has not come."""

    def feed(self, chunk: bytes) -> list[Event]:
        if not self.rest and (data := _usual_data(chunk)):
            return [Event(chunk, data)]
        unsearched = max(0, len(self.rest) - 3)
        self.rest += chunk
        events, start = [], 0
        blank_line = _BLANK_LINE if self.rest.find(b"\r", unsearched) >= 0 else _USUAL_BLANK_LINE
        while blank := blank_line.search(self.rest, max(start, unsearched)):
            events.append(Event(bytes(self.rest[start : blank.end()])))
            start = blank.end()
        del self.rest[:start]
        return events


class Line(Event):
    """One line of a stream of JSON lines, which is how Ollama's own routes stream."""

    def __init__(self, raw: bytes) -> None:
        self.raw, self.data, self._usual = raw, raw.strip() or None, True

    def with_data(self, data: bytes) -> bytes:
        return data + self.raw[len(self.raw.rstrip()) :]


class LineSplitter(EventSplitter):
    event = Line

    def feed(self, chunk: bytes) -> list[Event]:
        self.rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self.rest = self.rest.split(b"\n")
        return [Line(bytes(line) + b"\n") for line in lines]


def _usual_data(raw: bytes) -> bytes | None:
    """The data, if `raw` is exactly one single-line event as `data_event` writes it. Otherwise None."""
    data = raw[6:-2]
    usual = raw[:6] == b"data: " and raw[-2:] == b"\n\n" and _LF not in data and _CR not in data
    return data if usual else None


def data_event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
