"""Having the candidate answer one logged request, for a sample."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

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
from driftgate.core.wire.sse import STREAM_TYPES
from driftgate.engines.connection import JSON, Connection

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
    edited = sample.observe(body, {name.lower(): value for name, value in JSON.items()})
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
                    refusal = await reply.content.read(1 << 16)
                else:
                    sample.answered(reply.status, _streamed(reply))
                    if (refusal := await _collect(reply, sample, may_retry=True)) is None:
                        return
        async with _post(connection, sample, body, silence_seconds) as reply:
            if refusal is None:
                sample.answered(reply.status, _streamed(reply))
            else:
                sample.retried(refusal, reply.status, _streamed(reply))
            await _collect(reply, sample, may_retry=False)
    except (aiohttp.ClientError, TimeoutError) as error:
        kind = Unavailable if isinstance(error, aiohttp.ClientConnectorError) else AuditError
        sample.abandon(
            kind(
                Reason.CANDIDATE_BROKE_OFF, f"the connection to the candidate failed ({type(error).__name__})"
            )
        )


@asynccontextmanager
async def _post(
    connection: Connection, sample: Collector, body: bytes, silence_seconds: float
) -> AsyncIterator[aiohttp.ClientResponse]:
    async with connection.session.post(
        connection.url + sample.course.path,
        data=body,
        headers=JSON | {"Connection": "close"},  # llama.cpp hangs up after a stream without saying so
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence_seconds),
        allow_redirects=False,
    ) as reply:
        yield reply


def _streamed(reply: aiohttp.ClientResponse) -> bool:
    return reply.content_type in STREAM_TYPES


async def _collect(reply: aiohttp.ClientResponse, sample: Collector, may_retry: bool) -> bytes | None:
    """Give the reply to the sample. If `may_retry`, a stream's opening refusal is returned instead."""
    opening, start = Opening(), b""
    while (
        may_retry
        and reply.content_type == "text/event-stream"
        and len(start) < _REFUSAL_BYTES
        and (chunk := await reply.content.readany())
    ):
        start += chunk
        if opening.feed(chunk):
            break
    if opening.status in REFUSALS:
        return start

    async def chunks() -> AsyncIterator[bytes]:
        yield start
        while sample.collecting and (chunk := await reply.content.readany()):
            yield chunk

    async for _ in ReplyCopier(sample, _streamed(reply)).copying(chunks()):
        pass
    return None
