"""Reading one log file, from its bytes to its requests."""

import sys
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import cast

from driftgate.core.config import ConfigError, printable
from driftgate.offline.logs.cursor import Cursor
from driftgate.offline.logs.formats import Formats
from driftgate.offline.logs.framing import records
from driftgate.offline.logs.record import FileError, LoggedRequest, NoRequestsError, Problem, Unusable
from driftgate.offline.logs.source import Source

MAX_LINES_BEFORE_FIRST_RECORD = 1_000_000

_NOT_JSON = (Problem.NOT_JSON, "The line is not a JSON record.")
_NOT_A_LOG = (
    "holds neither JSON records nor vLLM's request lines. Give JSON Lines with one request body per line, "
    "or run vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG."
)


def read_log(path: str | Path, *, body_field: str | None = None) -> Iterator[LoggedRequest | Unusable]:
    """Yield every request in the log, and every unusable record, in order. "-" is standard input.

    The same bytes always give the same items. Raises ConfigError, during iteration, if the whole file cannot
    be used.
    """
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
            yield from _read(Source(cast(BufferedReader, stream)), body_field)
    except OSError as error:
        raise ConfigError(f"{display_name(path)}: cannot be read: {error.strerror}") from error
    except NoRequestsError as error:
        raise NoRequestsError(f"{display_name(path)}: {error}") from None
    except FileError as error:
        raise ConfigError(f"{display_name(path)}: {error}") from None


def _read(source: Source, body_field: str | None) -> Iterator[LoggedRequest | Unusable]:
    cursor, formats = Cursor(source), Formats(body_field)
    # A line of plain text is an error in JSON Lines, but normal in a server's log. The numbers of such lines
    # are kept until the first real record shows which kind of file this is.
    text_lines = array("Q")
    started = cut_reported = False
    for record in records(cursor):
        for item in formats.read(record):
            if item is None:
                text_lines.append(record.line)
            started = started or item is not None or formats.server_log
            if started and text_lines:
                if not formats.server_log:
                    yield from (Unusable(line, *_NOT_JSON) for line in text_lines)
                del text_lines[:]
            if len(text_lines) > MAX_LINES_BEFORE_FIRST_RECORD:
                raise NoRequestsError(_NOT_A_LOG)
            if isinstance(item, LoggedRequest):
                item = replace(item, line=item.line or record.line, progress=cursor.progress)
            if item is not None:
                cut_reported = (
                    isinstance(item, Unusable) and item.reason == Problem.CUT_OFF and cursor.exhausted
                )
                yield item
    yield from formats.vllm.finish()
    if source.error and (source.error.reason != Problem.CUT_OFF or not cut_reported):
        yield source.error.at(cursor.line)
    elif text_lines and not formats.server_log:
        raise NoRequestsError(_NOT_A_LOG)


def display_name(path: str | Path) -> str:
    return "standard input" if path == "-" else printable(str(path))
