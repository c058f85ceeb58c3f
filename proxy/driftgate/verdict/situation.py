"""What a verdict needs to know beyond the records, and the shape of its reasons."""

from collections.abc import Mapping
from dataclasses import dataclass

from driftgate.verdict.slices import ALL

Explanation = dict[str, str | None]


@dataclass(frozen=True, slots=True)
class Situation:
    """What the records do not tell."""

    now: float
    build: tuple[str, ...] = ()
    """The names that the candidate's build goes by, for waivers."""
    unsure: str | None = None
    """Why the tally may not be about the server that is there now. Nothing is decided while this holds."""
    doubt: str | None = None
    """A lesser reason, which holds back only a pass."""
    tripped: bool = False
    """The ledger says that the run has failed. That stands, whatever the records that are left add up to."""
    overdue: int = 0
    """Sampled requests that have been open far longer than audits have lately taken."""
    unread: Mapping[str, int] | None = None
    """For a replay: the log's requests that could not be sent, by kind of traffic. None for live traffic."""
    blind_spots: tuple[str, ...] = ()


def reason(code: str, message: str, check: str | None = None, name: str = ALL) -> Explanation:
    return {"check": check, "slice": name, "message": message, "code": code}


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
