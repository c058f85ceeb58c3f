"""From a record's bytes to its JSON value, within the limits on size and nesting."""

import json
from collections.abc import Iterator
from typing import Any

from driftgate.logs.record import RecordError

MAX_RECORD_BYTES = 16 << 20
MAX_DEPTH = 128

TOO_LARGE = ("too_large", f"The record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB.")
TOO_DEEP = ("too_deep", f"The record is nested deeper than the limit of {MAX_DEPTH} levels.")
CUT_OFF = ("cut_off", "The record stops before its end.")
CUT_BY_LOGGER = ("truncated", "The logger kept only the start of the request.")


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise RecordError(*CUT_OFF) from None
        raise RecordError("not_utf8", f"The record is not UTF-8 at its byte {error.start + 1}.") from None


def parse(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise RecordError(*TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise _explain(error) from None
    except ValueError:
        raise RecordError("not_json", "The record holds a number that is too long to read.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
        raise RecordError(*TOO_DEEP)
    return value


def embedded(value: Any) -> Any:
    """A field that loggers write either as it is or as JSON inside a string."""
    if not isinstance(value, str):
        return value
    if value.strip() in ("", "-"):
        return None
    try:
        return parse(value)
    except RecordError as error:
        if error.reason == "cut_off":
            raise RecordError(*CUT_BY_LOGGER) from None
        if error.reason == "not_json":
            raise RecordError("not_json", "The logged request body is not valid JSON.") from None
        raise


def walk(value: Any) -> Iterator[Any]:
    """`value` and everything inside it."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict | list):
            waiting.extend(value.values() if isinstance(value, dict) else value)


def _explain(error: json.JSONDecodeError) -> RecordError:
    text = error.doc.strip()
    if error.msg.startswith("Invalid \\escape") and "\\x22" in text:
        return RecordError("not_json", "Quotes are escaped in nginx's way; add escape=json to log_format.")
    rest = error.doc[error.pos :].strip()
    at_end = len(rest) <= len("-Infinity") and not set(rest) & set(',:"]}') and error.msg != "Extra data"
    if text.startswith(("{", "[")) and (at_end or error.msg.startswith("Unterminated string")):
        return RecordError(*CUT_OFF)
    return RecordError("not_json", f"The record is not valid JSON at its character {error.pos + 1}.")


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return False
    return True
