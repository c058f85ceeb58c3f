"""Validates a value against a client's JSON Schema, within limits on size and time, and fetching nothing."""

import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from driftgate.core.wire.jsontext import dump, parse_object, walk

MAX_SCHEMA_BYTES = 1 << 17
MAX_VALUE_BYTES = 1 << 20
MAX_SECONDS = 0.25
"""The most CPU time that one validation may take, measured on its own thread."""

_MAX_ERRORS = 16
_MAX_UNIQUE_ITEMS = 200
"""Testing that objects are unique takes quadratic time."""

_deadline: ContextVar[float] = ContextVar("deadline")


class Unchecked(Exception):
    """The schema is malformed, points to a remote one, or is over a limit."""


def broken_keywords(value: Any, schema: Any) -> set[str]:
    """The keywords of `schema` that `value` breaks, such as `type` or `maximum`. Raises `Unchecked`."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        text = dump({"schema": schema})
        if len(text) > MAX_SCHEMA_BYTES or len(dump(value)) > MAX_VALUE_BYTES:
            raise Unchecked
        own = (parse_object(text) or {})["schema"]
        for node in (each for each in walk(own) if isinstance(each, dict)):
            node.pop("$schema", None)  # it would select a validator without these limits
            if "patternProperties" in node:  # the library runs those with a backtracking engine
                raise Unchecked
        errors = _Validator(own, registry=Registry()).iter_errors(value)
        return {str(error.validator) for error in islice(errors, _MAX_ERRORS)}
    except Exception as error:  # a malformed schema can raise anything
        raise Unchecked from error


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterable[ValidationError]:
    """Replaces jsonschema's `pattern` keyword with pydantic's regex engine, which takes linear time."""
    matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield ValidationError("does not match")


def _limited(name: str, keyword: Callable[..., Any]) -> Callable[..., Any]:
    def run(validator: Any, argument: Any, value: Any, schema: Any) -> Any:
        too_many = name == "uniqueItems" and isinstance(value, list) and len(value) > _MAX_UNIQUE_ITEMS
        if too_many or time.thread_time() > _deadline.get():
            raise Unchecked
        return keyword(validator, argument, value, schema)

    return run


_KEYWORDS: dict[str, Callable[..., Any]] = {**Draft202012Validator.VALIDATORS, "pattern": _pattern}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _limited(name, keyword) for name, keyword in _KEYWORDS.items()}
)
