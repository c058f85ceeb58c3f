"""Parses a complete tool call, in XML or in JSON with any key order, and applies the faults that alter it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from driftgate.lab.config import Faults

_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n(.*?)\n</parameter>", re.DOTALL)


def read_call(body: str, schemas: Mapping[str, Any], faults: Faults) -> tuple[str, str] | None:
    """The name and the arguments. None if the call is malformed, or is to a tool that was not offered."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        if function := _FUNCTION.fullmatch(body):
            name, properties = function[1], schemas[function[1]].get("properties", {})
            arguments = {
                key: text if properties.get(key, {}).get("type", "string") == "string" else json.loads(text)
                for key, text in _PARAMETER.findall(function[2])
            }
        else:
            call = json.loads(body)
            name, arguments = call["name"], call["arguments"]
        if name in schemas:
            damaged = {key: _damaged(value, faults) for key, value in arguments.items()}
            return name + "_v2" * faults.rename_calls, json.dumps(damaged, ensure_ascii=False)
    return None


def _damaged(value: Any, faults: Faults) -> Any:
    if isinstance(value, str) and faults.guess_types and value.isdecimal():
        return int(value)
    if isinstance(value, str) and faults.strip_arguments:
        return value.strip()
    return value + 1 if type(value) is int and faults.alter_numbers else value
