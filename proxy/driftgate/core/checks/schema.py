"""The part of JSON Schema that every engine's grammar enforces.

A client writes the schema, and engines pass over what they do not support. So a value is held only to types,
enums and required properties, and a node with any other keyword that shapes a value is not judged. No `$ref`
is followed and no pattern is run. The work is bounded by the sizes of the value and the schema.
"""

from typing import Any

MAX_DEPTH = 32
MAX_STEPS = 100_000

_JUDGED = frozenset(("type", "enum", "properties", "required", "items"))
_IGNORED = frozenset(
    (
        "title",
        "description",
        "default",
        "additionalProperties",
        "$schema",
        "maxLength",
        "minLength",
        "maxItems",
        "minItems",
    )
)
_TYPES = {
    "object": "dict",
    "array": "list",
    "string": "str",
    "number": "float",
    "integer": "float",
    "boolean": "bool",
}


def misfits(value: Any, schema: Any) -> bool:
    """Whether `value`, parsed with every number as a float, certainly breaks `schema`."""
    todo, steps = [(value, schema, 0)], 0
    while todo and steps < MAX_STEPS:
        value, node, depth = todo.pop()
        steps += 1
        if not judged(node) or depth > MAX_DEPTH or value is None:
            continue
        if "enum" in node:
            options = node["enum"] if isinstance(node["enum"], list) else []
            steps += len(options)
            if (
                options
                and all(isinstance(each, str) and each.isalnum() for each in options)
                and value not in options
            ):
                return True
            continue
        kind = node["type"]
        if type(value).__name__ != _TYPES[kind]:
            return True
        if kind == "array":
            todo += [(each, node.get("items"), depth + 1) for each in value]
        elif kind == "object" and isinstance(properties := node.get("properties"), dict):
            required = node["required"] if isinstance(node.get("required"), list) else []
            steps += len(required)
            if any(
                isinstance(name, str) and name.isidentifier() and name in properties and name not in value
                for name in required
            ):
                return True
            todo += [(each, properties.get(name), depth + 1) for name, each in value.items()]
    return False


def judged(node: Any) -> bool:
    if not isinstance(node, dict) or len(node) > 16 or not node.keys() <= _JUDGED | _IGNORED:
        return False
    kind = node.get("type")
    contradictory = ("properties" in node and kind != "object") or ("items" in node and kind != "array")
    return not contradictory and ("enum" in node or (isinstance(kind, str) and kind in _TYPES))
