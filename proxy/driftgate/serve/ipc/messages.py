"""What a relay and the auditor tell each other: plain data only. The package's docstring gives the order."""

from typing import NamedTuple

from driftgate.audit.collecting.http_facts import HttpFacts
from driftgate.audit.collecting.step_down import Allowance
from driftgate.audit.outcome import HoldRule
from driftgate.audit.windows import WindowAdvice
from driftgate.core.evidence import Record
from driftgate.core.policy import Policy
from driftgate.engines import Identity
from driftgate.serve.meter import Key
from driftgate.settings import ServeSettings


class RelayState(NamedTuple):
    """All that a relay needs to know of the audits."""

    settings: ServeSettings
    policy: Policy
    waived: tuple[str, ...] = ()
    tripped: bool = False
    candidate: Identity | None = None
    reference: Identity | None = None
    why_unidentified: str | None = None
    """Why the candidate is not identified."""
    allowance: Allowance = Allowance()
    admitted_share: float = 1
    stopped_models: tuple[str, ...] = ()
    """Under `--breaker-scope model`, the breaker is tripped for these even if `tripped` is false."""


class Sync(NamedTuple):
    """Asks the relay for a `Report`. `state` is None if it has not changed since the last `Sync`."""

    number: int
    state: RelayState | None


class Judged(NamedTuple):
    """The audit has ended. `record` is None unless the relay is holding the reply."""

    id: str
    record: Record | None


class Counted(NamedTuple):
    """The verdict includes the audit, so the relay can forget it."""

    id: str


class Report(NamedTuple):
    number: int
    counts: dict[Key, float]
    """What the relay's meter has counted since its last report."""
    gauges: dict[str, int]


class Opened(NamedTuple):
    """A request was sampled. Ties its audit to the current run, which counts it even if the relay dies."""

    api: str | None
    record: Record


class Collected(NamedTuple):
    """The blobs are a long reply's next payloads. Sending them all at its end would stall the relay."""

    id: str


class Submitted(NamedTuple):
    """The reply is complete. The blobs are the request and the reply's remaining payloads."""

    record: Record
    http: HttpFacts
    observed_as: Identity | None
    """The candidate for which the relay edited the request."""
    hold_rule: HoldRule | None


class JudgeWindow(NamedTuple):
    """Asks for the first `payloads` of a stream to be judged. Its blob is the request."""

    record: Record
    http: HttpFacts
    observed_as: Identity | None
    payloads: int


class WindowJudged(NamedTuple):
    id: str
    advice: WindowAdvice


class Overdue(NamedTuple):
    """The relay stopped waiting for a held reply's audit, and has answered the client."""

    id: str
    hold_rule: HoldRule


class Ended(NamedTuple):
    """The audit got its outcome in the relay, so there is no reply to examine."""

    record: Record


class Lost(NamedTuple):
    """Audits that no auditor confirmed, reported as errors. The ledger ignores any that it already has."""

    records: list[Record]


class Captured(NamedTuple):
    """A request to write to the `--capture` log. The blob is its body."""

    api: str
    encoding: str


ToAuditor = Opened | Collected | JudgeWindow | Submitted | Overdue | Ended | Lost | Captured | Report
ToRelay = Sync | WindowJudged | Judged | Counted
