"""Block mode: keeping a sampled reply back until its audit ends."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace

from driftgate.audit.collector import Collector
from driftgate.audit.outcome import SKIPS_DUE_TO_THE_REQUEST, Withholding
from driftgate.core.evidence import Unauditable
from driftgate.core.policy import CHECK_NAMES, Policy
from driftgate.serve.http.exchange import refusal
from driftgate.serve.http.upstream import Answer
from driftgate.serve.ipc import AuditClient
from driftgate.serve.relay.spool import Spool

_COUNTED_SECONDS = 0.25
"""How long a refusal waits for the ledger, so that whoever gets it and reads the verdict finds it there."""


@dataclass(frozen=True, slots=True)
class Hold:
    seconds: float
    reject_unfinished: bool
    audits: AuditClient

    def rule(self, policy: Policy) -> Withholding:
        blocking = tuple(check for check in CHECK_NAMES if policy.action(check) == "block")
        return Withholding(blocking, self.reject_unfinished)

    def admit(self, sample: Collector) -> bool:
        """Whether to hold the reply. One that cannot be judged is either let through, or refused at once."""
        if sample.collecting and (why := sample.course.unjudgeable):
            if self.reject_unfinished and why[0] not in SKIPS_DUE_TO_THE_REQUEST:
                sample.abandon(Unauditable(*why))
            else:
                sample.withholding = None
        return sample.withholding is not None

    async def wait(self, answer: Answer, sample: Collector, held: Spool) -> Answer:
        """Read the reply into `held` for as long as the sample collects it, and wait for its audit."""
        while sample.collecting and (chunk := await anext(answer.chunks(), None)) is not None:
            await held.add(chunk)
        if sample.withholding is None:  # the reply turned out to be a refusal
            return replace(answer, body=held.pieces(then=answer.chunks()))
        with suppress(TimeoutError):
            await asyncio.wait_for(sample.ended.wait(), self.seconds)
            if sample.record.withheld:
                await asyncio.wait_for(sample.recorded.wait(), _COUNTED_SECONDS)
        if not sample.ended.is_set():
            self.audits.overdue(sample)
        return replace(answer, body=held.pieces(then=answer.chunks()))

    def refusal(self, sample: Collector) -> Answer | None:
        """What the client gets in place of the reply, if anything."""
        record, ended = sample.record, sample.ended.is_set()
        unfinished = self.reject_unfinished and sample.withholding is not None
        if sample.collecting or not (record.withheld if ended else unfinished):
            return None
        headers = [(b"X-Driftgate-Audit", record.id.encode())]
        if ended and (checks := self.rule(sample.policy).blocked_by(record)):
            message = f"The reply failed its audit ({', '.join(checks)}) and was withheld. Audit {record.id}."
            # The OpenAI SDKs retry a 502, and would most likely get the same reply, unsampled.
            return refusal(502, "policy_violation", message, [*headers, (b"X-Should-Retry", b"false")])
        message = f"The reply's audit could not finish, so it was withheld. Audit {record.id}."
        return refusal(503, "audit_unfinished", message, headers)
