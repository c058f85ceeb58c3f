"""Having the candidate answer one logged request, for a sample."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from driftgate.audit import Sample
from driftgate.engines.connection import JSON, Connection
from driftgate.evidence import AuditError
from driftgate.wire.jsontext import parse_object
from driftgate.wire.reply import REFUSALS, Opening, error_status, failure
from driftgate.wire.request import PATHS
from driftgate.wire.sse import DONE, Event, EventSplitter


async def generate(connection: Connection, sample: Sample, body: bytes, silence_seconds: float) -> None:
    """Leaves the sample submitted or ended."""
    observed = sample.observed(body)
    if observed is None:
        return
    try:
        async with _post(connection, sample, observed, silence_seconds) as reply:
            if reply.status in REFUSALS:
                refusal: bytes | None = await reply.content.read(1 << 16)
            elif reply.status != 200:
                sample.abandon(failure(reply.status))
                return
            else:
                refusal = await _collect(reply, sample)
        if refusal is None:
            sample.submit()
            return
        async with _post(connection, sample, body, silence_seconds) as reply:
            opening = Opening()
            while reply.content_type == "text/event-stream" and (chunk := await reply.content.readany()):
                if opening.feed(chunk):
                    break
            sample.refused(refusal, opening.status or reply.status)
    except (aiohttp.ClientError, TimeoutError) as error:
        sample.abandon(
            AuditError(
                "candidate_broke_off", f"the connection to the candidate failed ({type(error).__name__})"
            )
        )


@asynccontextmanager
async def _post(
    connection: Connection, sample: Sample, body: bytes, silence_seconds: float
) -> AsyncIterator[aiohttp.ClientResponse]:
    async with connection.session.post(
        connection.url + PATHS[sample.api],
        data=body,
        headers=JSON | {"Connection": "close"},  # llama.cpp hangs up after a stream without saying so
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence_seconds),
        allow_redirects=False,
    ) as reply:
        yield reply


async def _collect(reply: aiohttp.ClientResponse, sample: Sample) -> bytes | None:
    """Give the reply to the sample. Returns the error, if a stream opens with a refusal."""
    splitter = EventSplitter()
    streamed = reply.content_type == "text/event-stream"
    async for chunk in reply.content.iter_any():
        if streamed:
            for data in _payloads(splitter.feed(chunk)):
                if not sample.payloads and error_status(parse_object(data) or {}) in REFUSALS:
                    return data
                sample.keep(data)
        else:
            splitter.rest += chunk
        if not sample.collecting or not sample.fits(len(splitter.rest)):
            break
    rest = bytes(splitter.rest)
    for data in _payloads([Event(rest)]) if streamed else [rest]:
        sample.keep(data)
    return None


def _payloads(events: list[Event]) -> list[bytes]:
    return [data for event in events if (data := event.data) and data.strip() != DONE]
