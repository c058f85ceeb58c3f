"""Sends one request of a replay or a drill to the candidate, and collects the reply for its audit."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from driftgate.audit import Auditor, Sample
from driftgate.audit.collecting.collector import Collector
from driftgate.audit.collecting.reply_copier import ReplyCopier
from driftgate.core.evidence import (
    AuditError,
    EvidenceLevel,
    Reason,
    Record,
    Traits,
    Unauditable,
    Unavailable,
)
from driftgate.core.wire.reply import REFUSALS, FirstEvent
from driftgate.engines.connection import JSON, Connection
from driftgate.engines.http.connection import UpstreamError
from driftgate.engines.http.upstream import Answer

_REFUSAL_BYTES = 1 << 20
"""The most to read of a refusal. A longer first event of a stream is collected as the start of a reply."""


@dataclass(frozen=True, slots=True)
class _LocalAuditor:
    """The `Destination` of a replay's collector."""

    auditor: Auditor
    target: Sample

    def evidence_level(self, traits: Traits) -> EvidenceLevel:
        return self.auditor.step_down.allowance(time.time()).level(traits, self.auditor.settings.evidence)

    def why_no_engine(self) -> str | None:
        return self.auditor.candidate.trouble

    def hand_over_payloads(self, collector: Collector) -> None:
        self.target.payloads += collector.payloads
        collector.payloads = []

    def submit(self, collector: Collector) -> None:
        self.hand_over_payloads(collector)
        self.target.http, self.target.request = collector.http, collector.request
        self.auditor.enqueue(self.target)

    def end(self, collector: Collector) -> None:
        self.auditor.end(self.target)


async def send(auditor: Auditor, record: Record, body: bytes) -> tuple[Sample, Collector]:
    """Returns once the candidate has answered. Release the collector when the sample has ended."""
    record.waived = auditor.waived
    sample = auditor.open(record.traits.endpoint, record)
    dialect, destination = sample.engine.dialect if sample.engine else None, _LocalAuditor(auditor, sample)
    collector = Collector(sample.api, record, dialect, sample.run.policy, auditor.budget, destination)
    try:
        await _generate(auditor.candidate.connection, collector, body, auditor.settings.candidate_timeout)
    except Exception as error:
        collector.abandon(error)
    finally:
        collector.abandon(Unauditable(Reason.SHUTDOWN))
    return sample, collector


async def _generate(
    connection: Connection, collector: Collector, body: bytes, silence_seconds: float
) -> None:
    """Send the request with the audit's fields and, if the candidate refuses that, again without them.

    On return, the sample has been queued for its audit or has ended.
    """
    edited = collector.observe(body, {"content-type": "application/json"})
    # Of the requests that cannot be judged, send only those with media, to see whether the candidate fails
    # on them. The others may depend on the server's state, or make it run tools.
    if (why := collector.http.unjudgeable) and why[0] != Reason.MULTIMODAL:
        collector.abandon(Unauditable(*why))
    if not collector.collecting:
        return
    try:
        refusal = None
        if edited is not None:
            async with _post(connection, collector, edited, silence_seconds) as reply:
                if reply.status in REFUSALS:
                    refusal = await reply.read(_REFUSAL_BYTES)
                else:
                    collector.answered(reply.status, reply.streamed)
                    if (refusal := await _collect(reply, collector, may_retry=True)) is None:
                        return
        async with _post(connection, collector, body, silence_seconds) as reply:
            if refusal is None:
                collector.answered(reply.status, reply.streamed)
            else:
                collector.retried(refusal, reply.status, reply.streamed)
            await _collect(reply, collector, may_retry=False)
    except UpstreamError as error:
        kind = Unavailable if error.never_connected else AuditError
        detail = f"the connection to the candidate failed ({error.cause})"
        collector.abandon(kind(Reason.CANDIDATE_BROKE_OFF, detail))
    except TimeoutError:
        collector.abandon(
            AuditError(Reason.CANDIDATE_BROKE_OFF, f"the candidate was silent for {silence_seconds:g} s")
        )


@asynccontextmanager
async def _post(
    connection: Connection, collector: Collector, body: bytes, silence_seconds: float
) -> AsyncIterator[Answer]:
    async def in_time(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            deadline.reschedule(asyncio.get_running_loop().time() + silence_seconds)
            yield chunk

    async with (
        asyncio.timeout(silence_seconds) as deadline,
        connection.request(collector.http.path, body, JSON) as reply,
    ):
        deadline.reschedule(asyncio.get_running_loop().time() + silence_seconds)
        reply.body = in_time(reply.chunks())
        yield reply


async def _collect(reply: Answer, collector: Collector, may_retry: bool) -> bytes | None:
    """Give the reply to the collector. If `may_retry`, a stream's opening refusal is returned instead."""
    opening, start = FirstEvent(), b""
    while (
        may_retry
        and reply.content_type == "text/event-stream"
        and len(start) < _REFUSAL_BYTES
        and (chunk := await anext(reply.chunks(), None))
    ):
        start += chunk
        if opening.feed(chunk):
            break
    if opening.status in REFUSALS:
        return start

    async def chunks() -> AsyncIterator[bytes]:
        yield start
        while collector.collecting and (chunk := await anext(reply.chunks(), None)):
            yield chunk

    async for _ in ReplyCopier(collector, reply.streamed).copying(chunks()):
        pass
    return None
