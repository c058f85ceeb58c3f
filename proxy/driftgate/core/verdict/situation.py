"""The facts besides the records that a verdict depends on, and helpers to word its reasons."""

from collections.abc import Mapping
from dataclasses import dataclass

from driftgate.core.verdict.slices import ALL

ReasonEntry = dict[str, str | None]
"""One entry of the verdict object's `reasons`."""


@dataclass(frozen=True, slots=True)
class Situation:
    now: float
    build: tuple[str, ...] = ()
    """The names by which a waiver may refer to the candidate's build."""
    why_undecided: str | None = None
    """Why the records may not describe the running candidate. If set, the verdict is undecided."""
    why_no_pass: str | None = None
    """A problem that rules out a pass but still allows a fail, such as an unreachable ledger."""
    tripped: bool = False
    """The ledger says that the run tripped the breaker. The run fails even if those records are lost."""
    overdue: int = 0
    """How many sampled requests have been open far longer than recent audits took."""
    unread: Mapping[str, int] | None = None
    """For a replay: the log's requests that could not be sent, by kind of traffic. None for live traffic."""
    blind_spots: tuple[str, ...] = ()
    has_baseline: bool = False


def reason(code: str, message: str, check: str | None = None, name: str = ALL) -> ReasonEntry:
    return {"check": check, "slice": name, "message": message, "code": code}


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
