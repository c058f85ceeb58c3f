"""Block mode: keeping a sampled reply back until its audit ends."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from driftgate.evidence import CANDIDATE_FAILURES, Reason, Record, Unauditable
from driftgate.link import LinkedSample
from driftgate.policy import Policy
from driftgate.relay.exchange import refusal
from driftgate.relay.spool import Spool
from driftgate.relay.upstream import Answer

_UNAUDITABLE_KINDS = (
    Reason.CLIENT_ERROR,
    Reason.REFUSAL_UNCHECKED,
    Reason.UNSUPPORTED_ROUTE,
    Reason.OPTION_MATTERS,
    Reason.MULTIMODAL,
    Reason.STATEFUL,
    Reason.HIDDEN_TOKENS,
    Reason.UNSUPPORTED_OPTION,
    Reason.ENCODED_REQUEST,
    Reason.TOO_LONG,
    Reason.CUT_SHORT,
    Reason.NO_CHECK_APPLIED,
    Reason.EMPTY_REPLY,
)
"""Skips that follow from the request. Any other audit with no judgement is unfinished."""

_COUNTED_SECONDS = 0.25
"""How long a refusal waits for the ledger, so that whoever gets it and reads the verdict finds it there."""


@dataclass(frozen=True, slots=True)
class Hold:
    seconds: float
    reject_unfinished: bool

    def withholds(self, policy: Policy, record: Record) -> bool:
        if _blocking_checks(policy, record):
            return True
        # The client is owed the candidate's own errors as they came. A garbled reply is not one of those.
        failed = record.reason in CANDIDATE_FAILURES and record.reason != Reason.CANDIDATE_BAD_REPLY
        excused = failed or record.reason in (None, *_UNAUDITABLE_KINDS)
        return self.reject_unfinished and (record.flagged or not excused)

    def admit(self, sample: LinkedSample) -> bool:
        """Whether to hold the reply. One that cannot be judged is either let through, or refused at once."""
        if sample.collecting and (why := sample.course.unjudgeable):
            if self.reject_unfinished and why[0] not in _UNAUDITABLE_KINDS:
                sample.abandon(Unauditable(*why))
            else:
                sample.withholds = None
        return sample.withholds is not None

    async def wait(self, answer: Answer, sample: LinkedSample, held: Spool) -> Answer:
        """Read the reply into `held` for as long as the sample collects it, and wait for its audit."""
        while sample.collecting and (chunk := await anext(answer.chunks(), None)) is not None:
            await held.add(chunk)
        with suppress(TimeoutError):
            await asyncio.wait_for(sample.ended.wait(), self.seconds)
            if sample.record.withheld:
                await asyncio.wait_for(sample.recorded.wait(), _COUNTED_SECONDS)
        if not sample.ended.is_set():
            sample.overdue(partial(_whatever_it_finds, self.reject_unfinished))
        return replace(answer, body=held.pieces(then=answer.chunks()))

    def refusal(self, sample: LinkedSample) -> Answer | None:
        """What the client gets in place of the reply, if anything."""
        record, ended = sample.record, sample.ended.is_set()
        if sample.collecting or not (record.withheld if ended else self.reject_unfinished):
            return None
        headers = [(b"X-Driftgate-Audit", record.id.encode())]
        if ended and (checks := _blocking_checks(sample.policy, record)):
            message = f"The reply failed its audit ({', '.join(checks)}) and was withheld. Audit {record.id}."
            # The OpenAI SDKs retry a 502, and would most likely get the same reply, unsampled.
            return refusal(502, "policy_violation", message, [*headers, (b"X-Should-Retry", b"false")])
        message = f"The reply's audit could not finish, so it was withheld. Audit {record.id}."
        return refusal(503, "audit_unfinished", message, headers)


def _blocking_checks(policy: Policy, record: Record) -> list[str]:
    checks = dict.fromkeys(finding.check for finding in record.findings)
    return [check for check in checks if policy.action(check) == "block"]


def _whatever_it_finds(withheld: bool, record: Record) -> bool:
    return withheld
