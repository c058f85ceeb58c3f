"""One sampled request as the auditor holds it, from the request's arrival until its record is counted."""

import asyncio
from dataclasses import dataclass, field

from driftgate.audit.collecting.http_facts import HttpFacts
from driftgate.audit.outcome import HoldRule
from driftgate.audit.windows import WindowChecks
from driftgate.core.evidence import Record
from driftgate.engines import Engine
from driftgate.runs.run import Run


@dataclass(eq=False, slots=True)
class Sample:
    api: str | None
    record: Record
    run: Run
    engine: Engine | None
    """The run and the candidate as they were when the request arrived. Either may be replaced later."""
    keep_content: str
    http: HttpFacts = field(default_factory=lambda: HttpFacts(""))
    request: bytes = b""
    payloads: list[bytes] = field(default_factory=list)
    """A stream's events, or the parts of a plain reply."""
    hold_rule: HoldRule | None = None
    window_checks: WindowChecks | None = None
    """Set if the reply is released in windows."""
    is_window: bool = False
    """True for a temporary copy that holds only the start of a stream. Its record is not stored."""
    queued: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the record has its outcome."""
    recorded: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the verdict includes the record."""

    def answer_client_early(self) -> None:
        """Release or withhold a held reply before its audit ends. Call this once the findings are final."""
        if self.hold_rule and self.hold_rule.awaits_shared:
            return
        self.record.withheld = self.hold_rule is not None and self.hold_rule.withholds(self.record)
        self.ended.set()
