"""Checks: pure functions from evidence and limits to measures and findings.

A check is one module that defines `CHECK` (see base.py), and one line in `_MODULES` below. It then has a
table in every policy, can be waived, and shows in records, metrics and reports. prompt.py is a short example.
"""

from importlib import import_module
from typing import Any

from driftgate.core.checks.base import Check, Fact
from driftgate.core.checks.limits import Limits
from driftgate.core.checks.result import CheckResult

__all__ = [
    "CHECKS",
    "NUMERIC_CHECKS",
    "PICK_CHECKS",
    "REFERENCE_CHECKS",
    "TRANSCRIPT_CHECKS",
    "Check",
    "CheckResult",
    "Fact",
    "Limits",
]

_MODULES = (
    "health",
    "prompt",
    "stop",
    "structure",
    "text",
    "sampling",
    "kl",
    "drift",
    "agreement",
    "surprise",
    "equality",
    "divergence",
)
"""A record lists its findings in this order, and summaries name its first one."""

CHECKS: dict[str, Check[Any]] = {
    check.name: check for check in (import_module(f"{__name__}.{name}").CHECK for name in _MODULES)
}

TRANSCRIPT_CHECKS = {name: check.on_transcript for name, check in CHECKS.items() if check.on_transcript}

_ON_ROWS = {name: check.on_rows for name, check in CHECKS.items() if check.on_rows}
NUMERIC_CHECKS = {name: run for name, run in _ON_ROWS.items() if name not in TRANSCRIPT_CHECKS}
"""The checks that use only the two servers' logprobs. A reply is clean only if one of them applied."""
REFERENCE_CHECKS = NUMERIC_CHECKS | _ON_ROWS
PICK_CHECKS = {name: run for name, run in REFERENCE_CHECKS.items() if CHECKS[name].judges_picks}
