"""Having the candidate answer one logged request, for a sample."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from driftgate.audit import Auditor, Sample
from driftgate.audit.collector import Collector
from driftgate.audit.reply_copier import ReplyCopier
from driftgate.core.evidence import (
    AuditError,
    EvidenceLevel,
    Reason,
    Record,
    Traits,
    Unauditable,
    Unavailable,
)
from driftgate.core.wire.reply import REFUSALS, Opening
from driftgate.engines.connection import JSON, Connection
from driftgate.engines.http.connection import UpstreamError
from driftgate.engines.http.upstream import Answer

_REFUSAL_BYTES = 1 << 20
"""A longer first event is taken for the start of a reply, and counts against the queue."""


@dataclass(frozen=True, slots=True)
class _LocalAuditor:
    """The `Destination` of a replay's collector."""

    auditor: Auditor
    target: Sample

    def evidence_level(self, traits: Traits) -> EvidenceLevel:
        return self.auditor.step_down.allowance(time.time()).level(traits, self.auditor.settings.evidence)

    def why_no_engine(self) -> str | None:
        return self.auditor.candidate.trouble

    def take_part(self, sample: Collector) -> None:
        self.target.payloads += sample.payloads
        sample.payloads = []

    def submit(self, sample: Collector) -> None:
        self.take_part(sample)
        self.target.course, self.target.request = sample.course, sample.request
        self.auditor.enqueue(self.target)

    def end(self, sample: Collector) -> None:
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


async def _generate(connection: Connection, sample: Collector, body: bytes, silence_seconds: float) -> None:
    """Leaves the sample submitted or ended."""
    edited = sample.observe(body, {"content-type": "application/json"})
    # Images are sent, to see whether the candidate fails on them. The rest may need state or run tools.
    if (why := sample.course.unjudgeable) and why[0] != Reason.MULTIMODAL:
        sample.abandon(Unauditable(*why))
    if not sample.collecting:
        return
    try:
        refusal = None
        if edited is not None:
            async with _post(connection, sample, edited, silence_seconds) as reply:
                if reply.status in REFUSALS:
                    refusal = await reply.read(_REFUSAL_BYTES)
                else:
                    sample.answered(reply.status, reply.streamed)
                    if (refusal := await _collect(reply, sample, may_retry=True)) is None:
                        return
        async with _post(connection, sample, body, silence_seconds) as reply:
            if refusal is None:
                sample.answered(reply.status, reply.streamed)
            else:
                sample.retried(refusal, reply.status, reply.streamed)
            await _collect(reply, sample, may_retry=False)
    except UpstreamError as error:
        kind = Unavailable if error.never_connected else AuditError
        detail = f"the connection to the candidate failed ({error.cause})"
        sample.abandon(kind(Reason.CANDIDATE_BROKE_OFF, detail))
    except TimeoutError:
        sample.abandon(
            AuditError(Reason.CANDIDATE_BROKE_OFF, f"the candidate was silent for {silence_seconds:g} s")
        )


@asynccontextmanager
async def _post(
    connection: Connection, sample: Collector, body: bytes, silence_seconds: float
) -> AsyncIterator[Answer]:
    async def in_time(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            deadline.reschedule(asyncio.get_running_loop().time() + silence_seconds)
            yield chunk

    async with (
        asyncio.timeout(silence_seconds) as deadline,
        connection.request(sample.course.path, body, JSON) as reply,
    ):
        deadline.reschedule(asyncio.get_running_loop().time() + silence_seconds)
        reply.body = in_time(reply.chunks())
        yield reply


async def _collect(reply: Answer, sample: Collector, may_retry: bool) -> bytes | None:
    """Give the reply to the sample. If `may_retry`, a stream's opening refusal is returned instead."""
    opening, start = Opening(), b""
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
        while sample.collecting and (chunk := await anext(reply.chunks(), None)):
            yield chunk

    async for _ in ReplyCopier(sample, reply.streamed).copying(chunks()):
        pass
    return None
