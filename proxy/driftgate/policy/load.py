"""Finding a policy by name or path, and laying it over the shipped default."""

from functools import reduce
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from driftgate.config import ConfigError, bad_value, printable, read_toml, unknown_key
from driftgate.policy.model import Policy, Spread


def shipped_policies() -> dict[str, Traversable]:
    shipped = sorted(files("driftgate.policies").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file for file in shipped if file.name.endswith(".toml")}


def load_policy(name_or_path: str | Path, changes: dict[str, Any] | None = None) -> Policy:
    """A shipped policy by name, or the one in a file.

    Keys that it leaves out come from the one it extends.
    """
    shipped = shipped_policies()
    file = shipped.get(str(name_or_path)) or Path(name_or_path)
    if isinstance(file, Path) and not file.exists():
        raise ConfigError(f"{file}: no such policy. Give a file, or one of: {', '.join(shipped)}.")
    base = read_toml(shipped["default"])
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


def _overlay(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: base[key] | value if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in own.items()
    }


def _explain(error: ErrorDetails) -> str:
    key = printable(".".join(map(str, error["loc"])))
    if error["loc"] == ("version",):
        return f"version: this release reads version 1, not {error['input']!r:.60}"
    if error["type"] == "list_type":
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
