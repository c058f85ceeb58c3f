"""The policies that come with driftgate."""

import functools
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from driftgate.core.checks import CHECKS
from driftgate.core.config import read_toml


def shipped_policies() -> dict[str, Traversable]:
    shipped = sorted(files("driftgate.core.policies").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file for file in shipped if file.name.endswith(".toml")}


@functools.cache
def default_tables() -> dict[str, Any]:
    """Every key of a policy with its default value. Callers share the result, and must not change it."""
    tables = read_toml(shipped_policies()["default"])
    return tables | {name: each.limits().model_dump() for name, each in CHECKS.items() if name not in tables}
