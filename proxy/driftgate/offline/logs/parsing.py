"""Parsing a record's bytes into JSON, within the limits on size and nesting, and parsing its timestamps."""

import json
import math
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from driftgate.core.wire.jsontext import Json
from driftgate.offline.logs.record import Problem, RecordError

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 128

TOO_LARGE = (Problem.TOO_LARGE, f"The record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
TOO_DEEP = (Problem.TOO_DEEP, f"The record is nested deeper than the limit of {MAX_DEPTH} levels.")
CUT_OFF = (Problem.CUT_OFF, "The record stops before its end.")
CUT_BY_LOGGER = (Problem.TRUNCATED, "The logger kept only the start of the request.")

_TIME_FIELDS = (
    "start_time",
    "startTime",
    "request_created_at",
    "msec",
    "time",
    "timestamp",
    "@timestamp",
    "time_iso8601",
    "time_local",
)
# No log is from after the year 5000, so a larger timestamp must be in milli-, micro- or nanoseconds.
_LATEST_SECOND = 1e11


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise RecordError(*CUT_OFF) from None
        raise RecordError(
            Problem.NOT_UTF8, f"The record is not UTF-8 at its byte {error.start + 1}."
        ) from None


def parse(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise RecordError(*TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise _describe_json_error(error) from None
    except ValueError:
        raise RecordError(Problem.NOT_JSON, "The record holds a number that is too long to read.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
        raise RecordError(*TOO_DEEP)
    return value


def embedded(value: Any) -> Any:
    """The value of a field that some loggers write directly, and others as JSON inside a string."""
    if not isinstance(value, str):
        return value
    if value.strip() in ("", "-"):
        return None
    try:
        return parse(value)
    except RecordError as error:
        if error.reason == Problem.CUT_OFF:
            raise RecordError(*CUT_BY_LOGGER) from None
        if error.reason == Problem.NOT_JSON:
            raise RecordError(Problem.NOT_JSON, "The logged request body is not valid JSON.") from None
        raise


def epoch(value: object) -> float | None:
    """Seconds since the epoch, or None if `value` is not a time. A time with no zone is taken as UTC."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError, OverflowError):
        seconds = float(value)
        if not 0 <= seconds < math.inf:
            return None
        while seconds > _LATEST_SECOND:
            seconds /= 1000
        return seconds
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    with suppress(ValueError):
        return datetime.strptime(str(value), "%d/%b/%Y:%H:%M:%S %z").timestamp()
    return None


def arrival_in(record: Json) -> float | None:
    """The arrival time in a record with no fixed layout, from the first common time field that it has."""
    times = (epoch(record.get(name)) for name in _TIME_FIELDS)
    return next((time for time in times if time is not None), None)


def _describe_json_error(error: json.JSONDecodeError) -> RecordError:
    text = error.doc.strip()
    if error.msg.startswith("Invalid \\escape") and "\\x22" in text:
        return RecordError(
            Problem.NOT_JSON, "Quotes are escaped in nginx's way; add escape=json to log_format."
        )
    rest = error.doc[error.pos :].strip()
    at_end = len(rest) <= len("-Infinity") and not set(rest) & set(',:"]}') and error.msg != "Extra data"
    if text.startswith(("{", "[")) and (at_end or error.msg.startswith("Unterminated string")):
        return RecordError(*CUT_OFF)
    return RecordError(Problem.NOT_JSON, f"The record is not valid JSON at its character {error.pos + 1}.")


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for inner in chain.from_iterable(children) if isinstance(inner, (dict, list))]
        if not level:
            return False
    return True
