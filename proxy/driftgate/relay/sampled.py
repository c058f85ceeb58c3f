"""A sampled request: sent with the audit's fields, and answered as if it had not been."""

import asyncio
import gzip
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from aiohttp import web

from driftgate.audit import Sample
from driftgate.audit.sample import MAX_REQUEST_BYTES
from driftgate.evidence import AuditError, Unauditable
from driftgate.relay.downstream import deliver
from driftgate.relay.headers import identifier
from driftgate.relay.hold import Hold, chain
from driftgate.relay.upstream import Answer, Upstream, UpstreamError
from driftgate.wire import messages, responses
from driftgate.wire.encoding import decoded_body
from driftgate.wire.jsontext import LARGE_BYTES, dump, parse_object
from driftgate.wire.reply import REFUSALS, Opening, error_body, error_status, failure
from driftgate.wire.sse import DONE, Event, EventSplitter, data_event

MAX_EDITED_BYTES = 256 << 20
"""A plain reply or an event past this is passed on as it is, with the audit's fields still in it."""

_LAST_EVENTS = (*responses.LAST_EVENTS, *messages.LAST_EVENTS)


class SampledExchange:
    def __init__(self, request: web.BaseRequest, body: bytes, upstream: Upstream, sample: Sample) -> None:
        self._request = request
        self._body = body
        self._upstream = upstream
        self._sample = sample
        self._open = AsyncExitStack()

    async def serve(self, hold: Hold | None) -> web.StreamResponse:
        sample = self._sample
        sample.record.traceparent = identifier(self._request.headers, "traceparent")
        sample.record.request_id = identifier(self._request.headers, "X-Request-Id")
        if hold:
            sample.withholds = partial(hold.withholds, sample.run.policy)
        try:
            async with self._open:
                observed = self._observed()
                if hold and (refusal := hold.refusal(sample)):
                    return refusal
                answer = await (self._original() if observed is None else self._audited(observed))
                if hold:
                    answer = await hold.wait(answer, sample)
                    if refusal := hold.refusal(sample):
                        return refusal
                return await deliver(self._request, answer)
        except UpstreamError as error:
            self._broke(error)
            raise

    def _observed(self) -> bytes | None:
        encoding = self._request.headers.get("Content-Encoding", "identity").lower()
        try:
            observed = self._sample.observe(decoded_body(self._body, encoding, MAX_REQUEST_BYTES + 1))
        except ValueError as error:
            self._sample.abandon(Unauditable("encoded_request", str(error)))
            return None
        return gzip.compress(observed, compresslevel=1) if observed and encoding != "identity" else observed

    async def _original(self, decoded: bool = False) -> Answer:
        return await self._open.enter_async_context(
            self._upstream.send(self._request, self._body, decoded=decoded)
        )

    async def _audited(self, observed: bytes) -> Answer:
        answer = await self._open.enter_async_context(
            self._upstream.send(self._request, observed, decoded=True)
        )
        record = self._sample.record
        record.request_id = record.request_id or identifier(answer.headers, "X-Request-Id")
        if answer.status in REFUSALS and self._sample.record.evidence != "text":
            return await self._without_fields(b"".join([chunk async for chunk in answer.body]))
        if answer.status != 200:
            self._sample.abandon(failure(answer.status))
            return answer
        answer.headers.popall("Content-Length", None)
        return (
            replace(answer, body=self._events(answer.body)) if answer.streamed else await self._plain(answer)
        )

    async def _without_fields(self, refusal: bytes) -> Answer:
        """The candidate refused, perhaps because of the audit's fields, so the original gets a turn."""
        answer = await self._original(decoded=bool(self._sample.record.traits.streamed))
        if answer.status != 200 or not answer.streamed:
            self._sample.refused(refusal, answer.status)
            return answer

        async def watched(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            opening = Opening()
            async for chunk in chunks:
                if status := opening.feed(chunk):
                    self._sample.refused(refusal, status)
                yield chunk
            self._sample.refused(refusal, 200)

        return replace(answer, body=watched(answer.body))

    async def _plain(self, answer: Answer) -> Answer:
        body = bytearray()
        async for chunk in answer.body:
            body += chunk
            if len(body) > MAX_EDITED_BYTES:
                self._sample.abandon(Unauditable("too_large"))
                return replace(answer, body=chain([bytes(body)], answer.body))
        whole, sample = bytes(body), self._sample
        shown = (
            await asyncio.to_thread(sample.shown, whole) if len(whole) > LARGE_BYTES else sample.shown(whole)
        ) or whole
        sample.keep(whole)
        sample.submit()
        answer.headers["Content-Length"] = str(len(shown))
        return replace(answer, body=chain([shown]))

    async def _events(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        splitter = EventSplitter()
        begun = self._sample.record.evidence == "text"  # then nothing was added that could be refused
        try:
            async for chunk in chunks:
                shown = []
                for event in splitter.feed(chunk):
                    data = event.data
                    if data and not begun and error_status(parse_object(data) or {}) in REFUSALS:
                        async for again in self._stream_without_fields(data):
                            yield again
                        return
                    begun = begun or bool(data)
                    shown.append(self._shown(event, data))
                if len(splitter.rest) > MAX_EDITED_BYTES:
                    self._sample.abandon(Unauditable("too_large"))
                    shown.append(bytes(splitter.rest))
                    splitter.rest.clear()
                if any(shown):
                    yield b"".join(shown)
        except UpstreamError as error:
            self._broke(error)
            raise
        unended = Event(bytes(splitter.rest))
        last = self._shown(unended, unended.data)
        self._sample.submit()
        if last:
            yield last

    def _shown(self, event: Event, data: bytes | None) -> bytes:
        if not data:
            self._sample.charge(len(event.raw))
            return event.raw
        if data.strip() == DONE:
            self._sample.submit()  # now, since clients hang up on reading it
            return event.raw
        self._sample.keep(data)
        edited = self._sample.shown(data)
        if event.name in _LAST_EVENTS:
            self._sample.submit()
        return b"" if edited is None else event.raw if edited is data else event.with_data(edited)

    async def _stream_without_fields(self, refusal: bytes) -> AsyncIterator[bytes]:
        """vLLM refuses a stream with a 200 whose first event is the error. That 200 is already on its way."""
        answer = await self._without_fields(refusal)
        if answer.streamed:
            async for chunk in answer.body:
                yield chunk
        else:
            error = parse_object(b"".join([chunk async for chunk in answer.body]))
            message = f"The model server answered {answer.status}."
            yield data_event(
                dump(error) if error and error_status(error) else error_body("upstream_failed", message)
            )

    def _broke(self, error: UpstreamError) -> None:
        self._sample.abandon(AuditError("candidate_broke_off", str(error)))
