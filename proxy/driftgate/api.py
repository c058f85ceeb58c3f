"""driftgate from Python: `replay` and `compare`, as the commands of those names.

Each blocks until its verdict. From async code, call it in a thread. Any other setting is a keyword with the
flag's name, and `DRIFTGATE_*` variables apply. Bad input raises `ConfigError`. Audits are logged through
structlog if it is configured, and otherwise to the standard library's `driftgate` logger.
"""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import structlog

from driftgate import offline
from driftgate.config import ConfigError, unknown_key
from driftgate.settings import CompareSettings, ReplaySettings, S, load_settings

__all__ = ["ConfigError", "Reason", "Verdict", "compare", "replay"]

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
    """True only if it is a pass, so `assert replay(...)` is safe."""

    verdict: Literal["pass", "fail", "undecided"]
    reasons: tuple[Reason, ...]
    audits: Mapping[str, int]
    json: Mapping[str, Any]
    """The whole verdict object, as `--json` prints it."""

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Self:
        return cls(
            stated["verdict"], tuple(Reason(**each) for each in stated["reasons"]), stated["audits"], stated
        )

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
    chosen = _settings(
        ReplaySettings, settings | {"candidate": candidate, "reference": reference, "policy": policy}
    )
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    return Verdict.of(
        asyncio.run(offline.replay(chosen, [os.fspath(path) for path in paths], lambda progress: None))
    )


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
    chosen = _settings(
        CompareSettings, settings | {"candidate": candidate, "reference": reference, "policy": policy}
    )
    paths = [os.fspath(path) for path in (recording, other) if path is not None]
    return Verdict.of(asyncio.run(offline.compare(chosen, paths, lambda progress: None)))


def _settings(kind: type[S], given: Mapping[str, object]) -> S:
    for name in given.keys() - kind.model_fields.keys():
        raise ConfigError(f"{name}: {unknown_key(name, kind.model_fields)}")
    if not structlog.is_configured():  # its default is to print to standard output
        logging.getLogger("driftgate").addHandler(logging.NullHandler())
        structlog.configure(
            [structlog.processors.KeyValueRenderer()], logger_factory=structlog.stdlib.LoggerFactory()
        )
    plain = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()
    }
    return load_settings(kind, {name: value for name, value in plain.items() if value is not None})
