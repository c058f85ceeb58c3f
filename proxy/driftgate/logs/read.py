"""From a file to its requests."""

from array import array
from collections.abc import Iterator
from pathlib import Path

from driftgate.config import ConfigError, printable
from driftgate.logs.body import Request
from driftgate.logs.cursor import Cursor
from driftgate.logs.formats import Formats
from driftgate.logs.framing import Text, Value, records
from driftgate.logs.record import FileError, Logged, RecordError, Unusable
from driftgate.logs.source import Source, open_source

MAX_OPENING_LINES = 1_000_000

_NOT_JSON = ("not_json", "The line is not a JSON record.")
_NOT_A_LOG = (
    "holds neither JSON records nor vLLM's request lines. Give JSON Lines with one request body to a line, "
    "or run vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG."
)


def read_log(path: str | Path, *, body_field: str | None = None) -> Iterator[Logged | Unusable]:
    """Every request in the log, and every record that is not one, in order. "-" is standard input.

    The same bytes always give the same items. Raises ConfigError, during iteration, if the file as a whole
    is of no use.
    """
    name = "standard input" if path == "-" else printable(str(path))
    try:
        with open_source(path) as source:
            yield from _read(source, body_field)
    except OSError as error:
        raise ConfigError(f"{name}: cannot be read: {error.strerror}") from error
    except FileError as error:
        raise ConfigError(f"{name}: {error}") from None


def _read(source: Source, body_field: str | None) -> Iterator[Logged | Unusable]:
    cursor, formats = Cursor(source), Formats(body_field)
    # Plain text is damage in JSON Lines but ordinary in a server's log. Only a record shows which this is.
    text_lines = array("Q")
    started = end_reported = False
    for record in records(cursor):
        for item in _items(record, formats, cursor):
            if item is None:
                text_lines.append(record.line)
            started = started or item is not None or formats.server_log
            if started and text_lines:
                if not formats.server_log:
                    yield from (Unusable(line, *_NOT_JSON) for line in text_lines)
                del text_lines[:]
            if len(text_lines) > MAX_OPENING_LINES:
                raise FileError(_NOT_A_LOG)
            if item is not None:
                end_reported = isinstance(item, Unusable) and item.reason == "cut_off" and cursor.exhausted
                yield item
    yield from formats.finish()
    if source.fault and (source.fault.reason != "cut_off" or not end_reported):
        yield source.fault.at(cursor.line)
    elif text_lines and not formats.server_log:
        raise FileError(_NOT_A_LOG)


def _items(
    record: Value | Text | Unusable, formats: Formats, cursor: Cursor
) -> Iterator[Logged | Unusable | None]:
    """What one record holds. None stands for a line of text that is not about a request."""
    if isinstance(record, Unusable):
        yield record
        return
    try:
        record = formats.unwrap(record)
        found = formats.read_text(record) if isinstance(record, Text) else formats.read_value(record.value)
        for each in [None] if found is None else found:
            if isinstance(each, Request):
                yield Logged(
                    each.line or record.line, each.endpoint, each.body, each.arrival, cursor.progress
                )
            else:
                yield each
    except RecordError as error:
        yield error.at(record.line)
