"""The Python API: `replay`, `drill` and `compare` do what the commands of those names do.

Each blocks until it has a verdict, so async code should call it in a thread. Pass any other setting as a
keyword named after its flag. `DRIFTGATE_*` variables apply too. Bad input raises `ConfigError`. Audits are
logged through structlog if it is configured, and otherwise to the standard library's `driftgate` logger.
"""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import structlog

from driftgate.core.config import ConfigError, unknown_key
from driftgate.offline import commands
from driftgate.settings import CompareSettings, DrillSettings, ReplaySettings, S, load_settings

__all__ = ["ConfigError", "Reason", "Verdict", "compare", "drill", "replay"]

StrPath = str | os.PathLike[str]

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


@dataclass(frozen=True, slots=True)
class Reason:
    check: str | None
    slice: str
    message: str
    code: str


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of a run. It is truthy only for a pass, so `assert replay(...)` is safe."""

    verdict: Literal["pass", "fail", "undecided"]
    reasons: tuple[Reason, ...]
    audits: Mapping[str, int]
    json: Mapping[str, Any]
    """The whole verdict object, as `--json` prints it."""

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Self:
        reasons = tuple(Reason(**each) for each in stated["reasons"])
        return cls(stated["verdict"], reasons, stated["audits"], stated)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def __bool__(self) -> bool:
        return self.verdict == "pass"


def replay(
    logs: StrPath | Sequence[StrPath],
    *,
    candidate: str,
    reference: str,
    policy: StrPath | None = None,
    **settings: object,
) -> Verdict:
    """Send the requests in `logs` to the candidate, and audit every reply on the reference."""
    chosen = _settings(ReplaySettings, candidate=candidate, reference=reference, policy=policy, **settings)
    paths = [os.fspath(path) for path in ([logs] if isinstance(logs, str | os.PathLike) else logs)]
    return Verdict.of(asyncio.run(commands.replay(chosen, paths, lambda progress: None)))


def drill(*, candidate: str, reference: str, policy: StrPath | None = None, **settings: object) -> Verdict:
    """Judge the candidate on requests that driftgate writes. `reference` is a URL, or "self"."""
    chosen = _settings(DrillSettings, candidate=candidate, reference=reference, policy=policy, **settings)
    return Verdict.of(asyncio.run(commands.drill(chosen, lambda progress: None)))


def compare(
    recording: StrPath,
    other: StrPath | None = None,
    *,
    candidate: str | None = None,
    reference: str | None = None,
    policy: StrPath | None = None,
    **settings: object,
) -> Verdict:
    """Compare a recording with another, or with a live candidate or reference."""
    chosen = _settings(CompareSettings, candidate=candidate, reference=reference, policy=policy, **settings)
    paths = [os.fspath(path) for path in (recording, other) if path is not None]
    return Verdict.of(asyncio.run(commands.compare(chosen, paths, lambda progress: None)))


def _settings(kind: type[S], /, **given: object) -> S:
    for name in given.keys() - kind.model_fields.keys():
        raise ConfigError(f"{name}: {unknown_key(name, kind.model_fields)}")
    if not structlog.is_configured():  # unconfigured, structlog would print to standard output
        logging.getLogger("driftgate").addHandler(logging.NullHandler())
        structlog.configure(
            [structlog.processors.KeyValueRenderer()], logger_factory=structlog.stdlib.LoggerFactory()
        )
    plain = {key: os.fspath(each) if isinstance(each, os.PathLike) else each for key, each in given.items()}
    return load_settings(kind, {key: each for key, each in plain.items() if each is not None})
