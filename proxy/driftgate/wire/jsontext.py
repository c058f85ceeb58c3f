"""JSON that must survive being edited in transit.

The standard library keeps key order, integers of any size, NaN and lone surrogates, all of which Python
engines accept. A stricter parser would let a client dodge the audit by sending one of them. msgspec is three
times as fast and refuses what it would not keep, so it has the first go at anything small.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec

Json = dict[str, Any]

LARGE_BYTES = 1 << 17
"""Parsing more than this takes milliseconds, so it belongs in a thread."""

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
_STRICT = msgspec.json.Decoder()


def parse_object(data: bytes) -> Json | None:
    """The JSON object in `data`, or None if it holds anything else."""
    return parse_for_editing(data)[0]


def parse_for_editing(data: bytes, alone: bool = False) -> tuple[Json | None, Callable[[Json], bytes]]:
    """The same, with the fastest writer that keeps its values. `alone` says that no thread wants the GIL."""
    large = len(data) > LARGE_BYTES and not alone
    try:
        if not large:
            try:
                value = _STRICT.decode(data)
                return value if isinstance(value, dict) else None, msgspec.json.encode
            except ValueError:
                pass
        # The C parser holds the GIL to the end, unless it has a Python function to call on the way.
        value = json.loads(data, object_hook=(lambda each: each) if large else None)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else None, dump


def dump(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="backslashreplace")
