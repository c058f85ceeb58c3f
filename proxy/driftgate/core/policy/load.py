"""Finding a policy by name or path, and laying it over the shipped default."""

import json
import os
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from driftgate.core.config import ConfigError, bad_value, printable, read_toml, unknown_key
from driftgate.core.policy.model import Policy, Spread
from driftgate.core.policy.shipped import default_tables, shipped_policies


def load_policy(name_or_path: str | Path, changes: dict[str, Any] | None = None) -> Policy:
    """A shipped policy by name, or the one in a file.

    Keys that the policy leaves out come from the shipped policy that it `extends`, or else from the default.
    """
    shipped = shipped_policies()
    file = shipped.get(str(name_or_path)) or Path(name_or_path)
    if isinstance(file, Path) and not os.path.exists(file):  # noqa: PTH110 (a name may be too long)
        raise ConfigError(f"{file}: no such policy. Give a file, or one of: {', '.join(shipped)}.")
    base = default_tables()
    own = read_toml(file)
    if not own:
        raise ConfigError(f"{file}: the policy is empty. For the default rules, use --policy default.")
    parent = own.pop("extends", "default")
    if not isinstance(parent, str) or parent not in shipped:
        raise ConfigError(f"{file}: extends: should be one of {', '.join(shipped)}, not {parent!r:.60}")
    try:
        return Policy.model_validate(
            reduce(_overlay, [read_toml(shipped[parent]), {"description": ""}, own, changes or {}], base)
        )
    except ValidationError as error:
        raise ConfigError("\n".join(f"{file}: {_explain(each)}" for each in error.errors())) from error


def stored_policy(text: str) -> Policy:
    """A run's policy, from the JSON in the ledger. Tables and keys that the JSON lacks get their defaults."""
    return Policy.model_validate_json(json.dumps(_overlay(default_tables(), json.loads(text))))


def _overlay(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: base[key] | value if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in own.items()
    }


def _explain(error: ErrorDetails) -> str:
    key = printable(".".join(map(str, error["loc"])))
    if error["loc"] == ("version",):
        return f"version: this release reads version 1, not {error['input']!r:.60}"
    if error["type"] == "list_type" and len(error["loc"]) == 1:
        return f"{key}: write each one under its own [[{key}]]"
    if error["type"] != "extra_forbidden":
        return f"{key}: {bad_value(error)}"
    name = str(error["loc"][-1])
    if error["loc"][0] == "noise" and len(error["loc"]) > 2:
        return f"{key}: {unknown_key(name, Spread.model_fields)}"
    tables = _tables()
    if homes := [f"[{table}]" for table, keys in tables.items() if name in keys]:
        return f"{key}: unknown key here. Put it under {' or '.join(homes)}."
    known = tables[str(error["loc"][0])] if len(error["loc"]) > 1 else [*Policy.model_fields, "extends"]
    return f"{key}: {unknown_key(name, known)}"


def _tables() -> dict[str, list[str]]:
    """The keys of each table, and of each array of tables."""
    return {
        name: list(kind.model_fields)
        for name, field in Policy.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }
