"""Block mode: keeping a sampled reply back until its audit ends."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from driftgate.audit.collector import Collector
from driftgate.audit.outcome import SKIPS_DUE_TO_THE_REQUEST, Withholding
from driftgate.core.evidence import Unauditable
from driftgate.core.policy import CHECK_NAMES, Policy
from driftgate.engines.http.upstream import Answer
from driftgate.serve.http.exchange import refusal
from driftgate.serve.ipc import AuditClient
from driftgate.serve.relay.spool import Spool

_COUNTED_SECONDS = 0.25
"""How long a refusal waits for the ledger, so that whoever gets it and reads the verdict finds it there."""

_SILENT_SECONDS = 1
"""A hold that ends sooner can still answer a violation with a status, and no client gives up so soon."""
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
    """A convicted reply is replaced by the reference's answer."""

    def rule(self, policy: Policy) -> Withholding:
        blocking = tuple(check for check in CHECK_NAMES if policy.action(check) == "block")
        return Withholding(blocking, self.reject_unfinished, awaits_shared=self.replaces)

    def admit(self, sample: Collector) -> bool:
        """Whether to hold the reply. One that cannot be judged is either let through, or refused at once."""
        if sample.collecting and (why := sample.course.unjudgeable):
            if self.reject_unfinished and why[0] not in SKIPS_DUE_TO_THE_REQUEST:
                sample.abandon(Unauditable(*why))
            else:
                sample.withholding = None
        return sample.withholding is not None

    async def read(self, answer: Answer, sample: Collector, held: Spool) -> bool:
        """Read the reply into `held` for as long as the sample collects it.

        It returns False sooner if the candidate sends keep-alives, which its client may be waiting for.
        """
        start, keeps_alive, at_line_start = time.monotonic(), False, True
        while sample.collecting and (chunk := await anext(answer.chunks(), None)) is not None:
            await held.add(chunk)
            if answer.in_plain_events:
                keeps_alive = keeps_alive or bool(_KEEPALIVE.search(chunk, not at_line_start))
                at_line_start = chunk.endswith(b"\n") if chunk else at_line_start
                if keeps_alive and sample.collecting and time.monotonic() - start >= _SILENT_SECONDS:
                    return False
        return True

    async def settle(self, sample: Collector) -> None:
        """Wait for the audit of a reply that has been read."""
        if sample.withholding is None:  # the reply turned out to be a refusal, or is not held any more
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self.seconds):
                await sample.ended.wait()
            if sample.record.withheld:
                async with asyncio.timeout(_COUNTED_SECONDS):
                    await sample.recorded.wait()
        if not sample.ended.is_set():
            self.audits.overdue(sample)

    def why_withheld(self, sample: Collector, convicted: bool = False) -> Withheld | None:
        """`convicted` says that a look has already found a violation."""
        record, ended = sample.record, sample.ended.is_set()
        unfinished = self.reject_unfinished and sample.withholding is not None
        if not convicted and (sample.collecting or not (record.withheld if ended else unfinished)):
            return None
        checks = self.rule(sample.policy).blocked_by(record) if ended else []
        if checks or convicted:
            named = f" ({', '.join(checks)})" * bool(checks)
            message = f"The reply failed its audit{named} and was withheld. Audit {record.id}."
            return Withheld(502, "policy_violation", message)
        message = f"The reply's audit could not finish, so it was withheld. Audit {record.id}."
        return Withheld(503, "audit_unfinished", message)

    def refusal(self, sample: Collector) -> Answer | None:
        """What the client gets in place of the reply, if anything."""
        if (why := self.why_withheld(sample)) is None:
            return None
        # The OpenAI SDKs retry a 502, and would most likely get the same reply, unsampled.
        no_retry = [(b"X-Should-Retry", b"false")] * (why.status == 502)
        return refusal(*why, [(b"X-Driftgate-Audit", sample.record.id.encode()), *no_retry])

    def may_replace(self, sample: Collector) -> bool:
        """The reference's answer is no better if it has the same fault."""
        record, rule = sample.record, self.rule(sample.policy)
        convicted = sample.ended.is_set() and record.withheld and rule.blocked_by(record)
        return self.replaces and bool(convicted) and not any(each.shared for each in record.findings)
