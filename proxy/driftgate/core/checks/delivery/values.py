"""Whether a delivered argument is the one that the model wrote. The tool's schema may decide its type."""

import html
import re
from enum import IntEnum
from typing import Any

from driftgate.core.checks.delivery.literals import BROKEN, parse_json, same_value, whole_literal
from driftgate.core.checks.delivery.written_calls import Raw
from driftgate.core.wire.jsontext import Json, walk

_CDATA = re.compile(r"\A\s*<!\[CDATA\[(.*)\]\]>\s*\Z", re.DOTALL)
_WRAPPERS = {"arguments", "parameters", "input"}
"""A model may wrap its arguments once too often, and some parsers undo that."""
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class Likeness(IntEnum):
    SAME = 0
    CONVERTED = 1
    """Converted in a way that only some parsers use, such as by decoding HTML entities."""
    CHANGED = 2


def of_arguments(wrote: Json, got: Any, schema: Any) -> Likeness:
    found = _likeness(wrote, got, schema)
    inner = [wrote[key] for key in wrote.keys() & _WRAPPERS]
    if found is Likeness.CHANGED and len(inner) == 1 == len(wrote.keys() - {"name"}):
        return max(Likeness.CONVERTED, _likeness(inner[0], got, schema))
    return found


def likeliest(wrote: Json, schema: Any) -> Json:
    """The arguments as a parser would most likely deliver them."""

    def value(each: Any, own: Any) -> Any:
        if not isinstance(each, Raw):
            return each
        read = whole_literal(each.text)
        return read if read is not BROKEN and _likeness(each, read, own) is Likeness.SAME else each.text

    return {key: value(each, _properties(schema).get(key)) for key, each in wrote.items()}


def _likeness(wrote: Any, got: Any, schema: Any) -> Likeness:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(wrote, Raw):
        return _as_string(wrote, got, schema) if isinstance(got, str) else _as_value(wrote.text, got, schema)
    if isinstance(wrote, dict) and isinstance(got, dict) and wrote.keys() == got.keys():
        inner = _properties(schema)
        return max((_likeness(wrote[key], got[key], inner.get(key)) for key in got), default=Likeness.SAME)
    if isinstance(wrote, list) and isinstance(got, list) and len(wrote) == len(got):
        pairs = zip(wrote, got, strict=True)
        return max((_likeness(*pair, schema.get("items")) for pair in pairs), default=Likeness.SAME)
    if same_value(wrote, got):
        return Likeness.SAME
    # Some parsers convert a value to the type that the schema asks for.
    types = _types(schema)
    text, value = (wrote, got) if isinstance(wrote, str) else (got, wrote)
    to_schema = _type(got) in types and _type(wrote) not in types
    fits = to_schema and isinstance(text, str) and same_value(whole_literal(text), value)
    return Likeness.SAME if fits else Likeness.CHANGED


def _as_string(raw: Raw, got: str, schema: Json) -> Likeness:
    """Compares a value that the model wrote between two tags with the string that was delivered."""
    types, value = _types(schema), whole_literal(raw.text)
    if got != raw.text:
        others = raw.other, html.unescape(raw.text), _CDATA.sub(r"\1", raw.text), value
        return Likeness.CONVERTED if got in others else Likeness.CHANGED
    if value is BROKEN or "string" in types:
        return Likeness.SAME
    if _type(value) in types:
        return Likeness.CONVERTED if parse_json(raw.text) is BROKEN else Likeness.CHANGED
    return Likeness.CONVERTED if isinstance(value, dict | list) else Likeness.SAME


def _as_value(text: str, got: Any, schema: Json) -> Likeness:
    """Compares a value that the model wrote between two tags with a delivered value that is not a string."""
    types, value = _types(schema), whole_literal(text)
    if "string" in types and _type(got) not in types:
        return Likeness.CHANGED
    if same_value(value, got):
        return Likeness.CONVERTED if "string" in types and parse_json(text) is BROKEN else Likeness.SAME
    if isinstance(got, bool) and "boolean" in types and text.strip() == str(int(got)):
        return Likeness.CONVERTED
    return _likeness(value, got, schema) if isinstance(value, dict | list) else Likeness.CHANGED


def _properties(schema: Any) -> Json:
    found = schema.get("properties") if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _types(schema: Json) -> set[str]:
    """The JSON types that a schema allows, if it says, with `integer` as `number`."""
    lists = {key: schema[key] for key in ("anyOf", "oneOf", "enum") if isinstance(schema.get(key), list)}
    options = (schema, *lists.get("anyOf", ()), *lists.get("oneOf", ()))
    named = walk([each.get("type") for each in options if isinstance(each, dict)])
    types = {each.replace("integer", "number") for each in named if isinstance(each, str)}
    return types or set(map(_type, lists.get("enum", ())))
