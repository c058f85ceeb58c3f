"""Block mode: keeping a sampled reply back until its audit ends."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from driftgate.audit.collecting.collector import Collector
from driftgate.audit.outcome import SKIPS_DUE_TO_THE_REQUEST, HoldRule
from driftgate.core.evidence import Unauditable
from driftgate.core.policy import CHECK_NAMES, Policy
from driftgate.engines.http.upstream import Answer
from driftgate.serve.http.exchange import refusal
from driftgate.serve.ipc import AuditClient
from driftgate.serve.relay.spool import Spool

_COUNTED_SECONDS = 0.25
"""How long a refusal waits for its audit to be counted, so that the client finds it in the verdict."""

_SILENT_SECONDS = 1
"""How long keep-alives are held back. Until one is sent, a violation can still get an error status.

No client times out this soon.
"""
_KEEPALIVE = re.compile(rb"^(?::|event: ?ping\r?$)", re.MULTILINE)


class Withheld(NamedTuple):
    status: int
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Hold:
    seconds: float
    reject_unfinished: bool
    audits: AuditClient
    windows: bool = False
    replaces: bool = False
    """Whether a reply that fails a blocking check is replaced by the reference's answer."""

    def rule(self, policy: Policy) -> HoldRule:
        blocking = tuple(check for check in CHECK_NAMES if policy.action(check) == "block")
        return HoldRule(blocking, self.reject_unfinished, awaits_shared=self.replaces)

    def should_hold(self, collector: Collector) -> bool:
        """Whether to hold the reply. One that cannot be judged is either let through, or refused at once."""
        if collector.collecting and (why := collector.http.unjudgeable):
            if self.reject_unfinished and why[0] not in SKIPS_DUE_TO_THE_REQUEST:
                collector.abandon(Unauditable(*why))
            else:
                collector.hold_rule = None
        return collector.hold_rule is not None

    async def read(self, answer: Answer, collector: Collector, held: Spool) -> bool:
        """Read the reply into `held` for as long as the collector is collecting, and return True.

        Returns False early if the candidate sends keep-alives and `_SILENT_SECONDS` have passed, since the
        client may time out without them.
        """
        start, keeps_alive, at_line_start = time.monotonic(), False, True
        while collector.collecting and (chunk := await anext(answer.chunks(), None)) is not None:
            await held.add(chunk)
            if answer.in_plain_events:
                keeps_alive = keeps_alive or bool(_KEEPALIVE.search(chunk, not at_line_start))
                at_line_start = chunk.endswith(b"\n") if chunk else at_line_start
                if keeps_alive and collector.collecting and time.monotonic() - start >= _SILENT_SECONDS:
                    return False
        return True

    async def settle(self, collector: Collector) -> None:
        """Wait for the audit of a reply that has been read."""
        if collector.hold_rule is None:  # the reply turned out to be a refusal, or is not held any more
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self.seconds):
                await collector.ended.wait()
            if collector.record.withheld:
                async with asyncio.timeout(_COUNTED_SECONDS):
                    await collector.recorded.wait()
        if not collector.ended.is_set():
            self.audits.overdue(collector)

    def why_withheld(self, collector: Collector, convicted: bool = False) -> Withheld | None:
        """`convicted` says that the check of a window has already found a violation."""
        record, ended = collector.record, collector.ended.is_set()
        unfinished = self.reject_unfinished and collector.hold_rule is not None
        if not convicted and (collector.collecting or not (record.withheld if ended else unfinished)):
            return None
        checks = self.rule(collector.policy).blocked_by(record) if ended else []
        if checks or convicted:
            named = f" ({', '.join(checks)})" * bool(checks)
            message = f"The reply failed its audit{named} and was withheld. Audit {record.id}."
            return Withheld(502, "policy_violation", message)
        message = f"The reply's audit could not finish, so it was withheld. Audit {record.id}."
        return Withheld(503, "audit_unfinished", message)

    def refusal(self, collector: Collector) -> Answer | None:
        """What the client gets in place of the reply, if anything."""
        if (why := self.why_withheld(collector)) is None:
            return None
        # The OpenAI SDKs retry a 502, and would most likely get the same reply, unsampled.
        no_retry = [(b"X-Should-Retry", b"false")] * (why.status == 502)
        return refusal(*why, [(b"X-Driftgate-Audit", collector.record.id.encode()), *no_retry])

    def may_replace(self, collector: Collector) -> bool:
        """Whether the reference may answer in place of a withheld reply. Not if it has the same fault."""
        record, rule = collector.record, self.rule(collector.policy)
        convicted = collector.ended.is_set() and record.withheld and rule.blocked_by(record)
        return self.replaces and bool(convicted) and not any(each.shared for each in record.findings)
