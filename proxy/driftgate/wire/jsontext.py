"""JSON that must survive being edited in transit.

The standard library keeps key order, integers of any size, NaN and lone surrogates, all of which Python
engines accept. A stricter parser would let a client dodge the audit by sending one of them.
"""

import json
from typing import Any

Json = dict[str, Any]

LARGE_BYTES = 1 << 17
"""Parsing more than this takes milliseconds, so it belongs in a thread."""

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)


def parse_object(data: bytes) -> Json | None:
    """The JSON object in `data`, or None if it holds anything else."""
    try:
        # The C parser holds the GIL to the end, unless it has a Python function to call on the way.
        value = json.loads(data, object_hook=(lambda each: each) if len(data) > LARGE_BYTES else None)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def dump(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="backslashreplace")
