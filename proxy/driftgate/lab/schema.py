"""A subset of JSON Schema, compiled to patterns.

A pattern admits only part of what its schema does: compact JSON, the required properties in their
declared order, and short values. So even a model that would never close a string has to finish.
"""

from typing import Any

import msgspec

from driftgate.lab.grammar import Either, Pattern, Repeat

LONGEST_STRING = 24
LONGEST_ARRAY = 3
MAX_DEPTH = 8
MAX_SCHEMA_BYTES = 16 << 10

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
}


class SchemaError(ValueError):
    """The schema is malformed, or outside the subset."""


def _span(first: int, last: int) -> frozenset[int]:
    return frozenset(range(first, last + 1))


DIGIT = frozenset(b"0123456789")
TAIL = _span(0x80, 0xBF)
CHARACTER = Either(
    (
        _span(0x20, 0x7E) - frozenset(b'"\\'),
        (_span(0xC2, 0xDF), TAIL),
        (b"\xe0", _span(0xA0, 0xBF), TAIL),
        (b"\xed", _span(0x80, 0x9F), TAIL),
        (_span(0xE1, 0xEF) - {0xED}, TAIL, TAIL),
        (b"\xf0", _span(0x90, 0xBF), TAIL, TAIL),
    )
)
INTEGER: Pattern = Either((b"0", (Repeat(b"-", 0, 1), DIGIT - {ord("0")}, Repeat(DIGIT, 0, 3))))
SCALARS: dict[str, Pattern] = {
    "integer": INTEGER,
    "number": (INTEGER, Repeat((b".", Repeat(DIGIT, 1, 2)), 0, 1)),
    "boolean": Either((b"true", b"false")),
    "null": b"null",
}


def _string(least: int, most: int) -> Pattern:
    return (b'"', Repeat(CHARACTER, least, most), b'"')


def _list(item: Pattern, least: int, most: int) -> Pattern:
    return Repeat((item, Repeat((b",", item), least - 1, most - 1)), min(least, 1), min(most, 1))


ANY_VALUE = Either((_string(0, LONGEST_STRING), *SCALARS.values()))
ANY_OBJECT: Pattern = (b"{", _list((_string(1, 8), b":", ANY_VALUE), 1, 2), b"}")


def compile_schema(schema: Any) -> Pattern:
    try:
        size = len(msgspec.json.encode(schema))
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    if size > MAX_SCHEMA_BYTES:
        raise SchemaError(f"it is longer than {MAX_SCHEMA_BYTES} bytes")
    return _value(schema, MAX_DEPTH)


def _value(schema: Any, depth: int) -> Pattern:
    if not isinstance(schema, dict):
        raise SchemaError("a schema must be an object")
    if not depth:
        raise SchemaError("it is nested too deeply")
    kind = schema.get("type", "object" if "properties" in schema else "")
    if not isinstance(kind, str):
        raise SchemaError("`type` must be one name")
    listed = {"const"} if "const" in schema else {"enum"} & schema.keys()
    if unknown := schema.keys() - ANNOTATIONS - {"type"} - (listed or KEYWORDS.get(kind, set())):
        raise SchemaError(f"`{min(unknown)}` is not supported here")

    if listed:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        if not isinstance(values, list) or not values:
            raise SchemaError("`enum` must list at least one value")
        return Either(tuple(map(msgspec.json.encode, values)))
    if kind == "object":
        return _object(schema, depth)
    if kind == "array":
        item = _value(schema.get("items", {}), depth - 1)
        return (b"[", _list(item, *_bounds(schema, "Items", LONGEST_ARRAY)), b"]")
    if kind == "string":
        return _string(*_bounds(schema, "Length", LONGEST_STRING))
    if kind and kind not in SCALARS:
        raise SchemaError(f"the type `{kind}` is unknown")
    return SCALARS.get(kind, ANY_VALUE)


def _object(schema: dict[str, Any], depth: int) -> Pattern:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise SchemaError("`properties` must be an object, and `required` a list")
    if not all(isinstance(name, str) and name in properties for name in required):
        raise SchemaError("`required` may name only what `properties` declares")
    values = {name: _value(inner, depth - 1) for name, inner in properties.items()}
    members: list[Pattern] = []
    for name in filter(required.__contains__, values):
        members += [(b"," if members else b"") + msgspec.json.encode(name) + b":", values[name]]
    return (b"{", *members, b"}")


def _bounds(schema: dict[str, Any], noun: str, cap: int) -> tuple[int, int]:
    least = schema.get(f"min{noun}", 0)
    most = schema.get(f"max{noun}", max(least, cap) if type(least) is int else cap)
    if type(least) is not int or type(most) is not int or not 0 <= least <= most:
        raise SchemaError(f"`min{noun}` and `max{noun}` must be counts, in that order")
    return least, max(least, min(most, cap))
