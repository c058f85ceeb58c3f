"""The result of one trial. A trial that fails to run has a result too."""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, Literal

from driftgate.core.evidence import AuditError, Unauditable
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.rows import NotLogprobs

Status = Literal["ok", "absent", "gap", "unfit", "unknown"]
"""`absent`: a missing feature that audits work around. `gap`: narrows or endangers audits. `unfit`: rules
them out."""

PAIR = "pair"


@dataclass(frozen=True, slots=True)
class Result:
    trial: str
    server: str
    """`candidate`, `reference` or `pair`."""
    status: Status
    detail: str
    fix: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)


def any_unfit(results: list[Result]) -> bool:
    return any(result.status == "unfit" for result in results)


async def attempt(
    trial: str, server: str, connection: Connection, work: Awaitable[Result | list[Result]]
) -> list[Result]:
    """A trial that cannot finish says nothing of the capability, so its result is `unknown`."""
    try:
        with connection.reading("a trial", reraise=NotLogprobs):
            found = await work
    except NotLogprobs:
        return [Result(trial, server, "unknown", "the values that came back are not logprobs")]
    except (AuditError, Unauditable) as error:
        return [Result(trial, server, "unknown", str(error), measured={"may_pass": is_temporary(error)})]
    return found if isinstance(found, list) else [found]


def is_temporary(error: Exception) -> bool:
    """Whether the server was only away or busy."""
    if isinstance(error, CallRefused):
        return error.status == 429 or error.status > 501
    return isinstance(error, AuditError) and error.reason.endswith(("_timeout", "_unreachable"))
