"""Parsing and writing JSON so that editing a body in transit changes none of its other values.

The standard library keeps key order, integers of any size, NaN and lone surrogates, all of which Python
engines accept. A stricter parser would let a client dodge the audit by sending one of them. msgspec is three
times as fast and rejects any input that it could not preserve, so it is tried first on anything small.
"""

import json
import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

import msgspec

Json = dict[str, Any]

LARGE_BYTES = 1 << 17
"""Parsing more than this takes milliseconds, so it belongs in a thread."""

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
_STRICT = msgspec.json.Decoder()
_ONE_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])
_LOGPROBS = re.compile(rb'"logprobs"')
_LOGPROBS_DEPTH = 6
"""How deep a `logprobs` key can lie. In a Responses event it is `response.output[].content[].logprobs`."""
_SHORT_BYTES = 1024


def parse_object(data: bytes) -> Json | None:
    """The JSON object in `data`, or None if it holds anything else."""
    return _parse(data)[0]


def parse_for_editing(data: bytes, may_hold_gil: bool = False) -> tuple[Json | None, Callable[[Json], bytes]]:
    """Parse `data`, and return it with the fastest writer that keeps its values.

    `may_hold_gil` says that no other thread needs the GIL. In large `data`, each long `logprobs` value stays
    unparsed, and can only be kept, dropped or replaced. Those values are nearly all of such a reply, and as
    objects they would take six times their bytes.
    """
    if len(data) > LARGE_BYTES:
        try:
            one_line = msgspec.json.format(data, indent=-1) if b"\n" in data else data  # as an event needs
            value = _around_logprobs(msgspec.Raw(one_line), _LOGPROBS_DEPTH)
            return value if isinstance(value, dict) else None, msgspec.json.encode
        except (ValueError, RecursionError):
            pass
    return _parse(data, may_hold_gil)


def _around_logprobs(raw: msgspec.Raw, depth: int) -> Any:
    if not depth or len(raw) <= _SHORT_BYTES or not _LOGPROBS.search(memoryview(raw)):
        return _STRICT.decode(raw)
    try:
        members = _ONE_LEVEL.decode(raw)
    except msgspec.ValidationError:  # a string that only contains that word
        return _STRICT.decode(raw)
    if isinstance(members, list):
        return [_around_logprobs(each, depth - 1) for each in members]
    return {
        name: each if name == "logprobs" and len(each) > _SHORT_BYTES else _around_logprobs(each, depth - 1)
        for name, each in members.items()
    }


def _parse(data: bytes, may_hold_gil: bool = False) -> tuple[Json | None, Callable[[Json], bytes]]:
    large = len(data) > LARGE_BYTES and not may_hold_gil
    try:
        if not large:
            try:
                value = _STRICT.decode(data)
                return value if isinstance(value, dict) else None, msgspec.json.encode
            except ValueError:
                pass
        # The C parser holds the GIL until it finishes. A no-op Python hook lets other threads run meanwhile.
        value = json.loads(data, object_hook=(lambda each: each) if large else None)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else None, dump


def dump(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def dump_quickly(value: object) -> bytes:
    """Like `dump`, but several times as fast. A float's exponent may be spelled differently."""
    with suppress(ValueError, TypeError, OverflowError):
        if b"null" not in (data := msgspec.json.encode(value)):  # msgspec writes NaN as null
            return data
    return dump(value)


def without(body: Json, names: Container[str]) -> Json:
    return {name: value for name, value in body.items() if name not in names}


def walk(value: Any) -> Iterator[Any]:
    """Yield `value` and every value nested inside it."""
    stack = [value]
    while stack:
        yield (value := stack.pop())
        if isinstance(value, dict | list):
            stack.extend(value.values() if isinstance(value, dict) else value)
