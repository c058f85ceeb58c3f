"""What a relay and the auditor tell each other."""

from collections.abc import Callable
from typing import NamedTuple

from driftgate.audit.course import Course
from driftgate.audit.step_down import Allowance
from driftgate.engines import Identity
from driftgate.evidence import Record
from driftgate.meter import Key
from driftgate.policy import Policy
from driftgate.settings import ServeSettings

Withholds = Callable[[Record], bool]


class RelayState(NamedTuple):
    """All that a relay needs to know of the audits."""

    settings: ServeSettings
    policy: Policy
    waived: tuple[str, ...] = ()
    tripped: bool = False
    candidate: Identity | None = None
    reference: Identity | None = None
    unknown: str | None = None
    """Why there is no candidate."""
    allowance: Allowance = Allowance()


class Sync(NamedTuple):
    """Asks for a `Report`. It has a state only if that has changed."""

    number: int
    state: RelayState | None


class Judged(NamedTuple):
    """The audit has ended. It has the record only if the reply is being held."""

    id: str
    record: Record | None


class Counted(NamedTuple):
    """The verdict includes the audit, so the relay can forget it."""

    id: str


class Report(NamedTuple):
    number: int
    counts: dict[Key, float]
    """Since the last report."""
    gauges: dict[str, int]


class Opened(NamedTuple):
    """Ties an audit to the run of that moment, and lets it be counted even if the relay dies."""

    api: str | None
    record: Record


class Collected(NamedTuple):
    """Its blobs are a long reply's next payloads. Handing them all over at its end would stall the relay."""

    id: str


class Submitted(NamedTuple):
    """Its blobs are the request and the reply's remaining payloads."""

    record: Record
    course: Course
    observed_as: Identity | None
    withholds: Withholds | None


class Overdue(NamedTuple):
    """A held reply has been dealt with, without its audit."""

    id: str
    withholds: Withholds


class Ended(NamedTuple):
    record: Record


class Lost(NamedTuple):
    """Audits that no auditor counted, as errors. The ledger passes over any that it has after all."""

    records: list[Record]


class Captured(NamedTuple):
    """Its blob is the request's body."""

    api: str
    encoding: str
