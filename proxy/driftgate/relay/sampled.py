"""A sampled request: sent with the audit's fields, and answered as if it had not been."""

import gzip
import zlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from driftgate.audit.collector import MAX_REQUEST_BYTES
from driftgate.evidence import AuditError, Unauditable
from driftgate.link import LinkedSample
from driftgate.link.editor import Editor, joined
from driftgate.relay.connection import UpstreamError, failed
from driftgate.relay.exchange import Exchange, chain
from driftgate.relay.headers import identifier
from driftgate.relay.hold import Hold
from driftgate.relay.sampled_stream import MAX_EDITED_BYTES, SampledStream
from driftgate.relay.upstream import Answer, Upstream
from driftgate.wire.encoding import decoded_body
from driftgate.wire.jsontext import LARGE_BYTES, dump, parse_object
from driftgate.wire.reply import REFUSALS, Opening, error_body, error_status, failure
from driftgate.wire.sse import data_event

_ERROR_BYTES = 1 << 20
_INFLATED_AT_ONCE = 64 << 10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class SampledExchange:
    def __init__(
        self, exchange: Exchange, body: bytes, upstream: Upstream, sample: LinkedSample, editor: Editor
    ) -> None:
        self._exchange = exchange
        self._headers = exchange.request.headers
        self._body = self._decoded = body
        self._upstream = upstream
        self._sample = sample
        self._editor = editor

    async def serve(self, hold: Hold | None) -> None:
        sample = self._sample
        sample.record.traceparent = identifier(self._headers.get("traceparent"))
        sample.record.request_id = identifier(self._headers.get("X-Request-Id"))
        if hold:
            sample.withholds = partial(hold.withholds, sample.policy)
            sample.record.withheld = sample.ended.is_set() and sample.withholds(sample.record)
        try:
            observed = self._observed()
            answer = hold and hold.refusal(sample)
            if not answer:
                held = hold is not None
                answer = await (self._send(self._body) if observed is None else self._audited(observed, held))
                if hold:
                    answer = await hold.wait(answer, sample)
                    answer = hold.refusal(sample) or answer
        except UpstreamError as error:
            self._broke(error)
            raise
        await self._exchange.deliver(answer)

    def _observed(self) -> bytes | None:
        encoding = self._headers.get("Content-Encoding", "identity").lower()
        try:
            self._decoded = decoded_body(self._body, encoding, MAX_REQUEST_BYTES + 1)
        except ValueError as error:
            self._sample.abandon(Unauditable("encoded_request", str(error)))
            return None
        observed = self._sample.observed(self._decoded)
        return gzip.compress(observed, compresslevel=1) if observed and encoding != "identity" else observed

    async def _send(self, body: bytes, decoded: bool = False) -> Answer:
        plain = (
            [(b"Accept-Encoding", b"identity")] if decoded and "Accept-Encoding" in self._headers else None
        )
        answer = await self._exchange.send(self._upstream, body, plain)
        if decoded and answer.named.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate"):
            answer.set(b"Content-Encoding", None)
            answer.set(b"Content-Length", None)
            answer.body = _inflated(answer.chunks())
        return answer

    async def _audited(self, observed: bytes, held: bool) -> Answer:
        answer, record = await self._send(observed, decoded=True), self._sample.record
        record.request_id = record.request_id or identifier(
            answer.named.get(b"x-request-id", b"").decode("latin-1")
        )
        if answer.status in REFUSALS and record.evidence != "text":
            return await self._without_fields(await _error_in(answer))
        if answer.status != 200:
            self._sample.abandon(failure(answer.status))
            return answer
        if answer.named.get(b"content-encoding", b"identity").lower() != b"identity":
            self._sample.abandon(Unauditable("encoded_request", "the reply is compressed, but not by gzip"))
            return answer
        answer.set(b"Content-Length", None)
        if answer.streamed:
            return replace(answer, body=self._events(answer, held))
        return await self._plain(answer)

    async def _without_fields(self, refusal: bytes) -> Answer:
        """The candidate refused, perhaps because of the audit's fields, so the original gets a turn."""
        answer = await self._send(self._body, decoded=bool(self._sample.record.traits.streamed))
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

        return replace(answer, body=watched(answer.chunks()))

    async def _plain(self, answer: Answer) -> Answer:
        parts, size, sample = [], 0, self._sample
        async for chunk in answer.chunks():
            parts.append(chunk)
            if (size := size + len(chunk)) > MAX_EDITED_BYTES:
                sample.abandon(Unauditable("too_large"))
                return replace(answer, body=chain(parts, answer.chunks()))
        whole = await joined(parts)
        shown = await self._editor.shown(sample, self._decoded, whole) or whole
        sample.keep(whole)
        sample.submit()
        answer.set(b"Content-Length", b"%d" % len(shown))
        pieces = (shown[start : start + LARGE_BYTES] for start in range(0, len(shown), LARGE_BYTES))
        return replace(answer, body=chain(pieces))

    async def _events(self, answer: Answer, held: bool) -> AsyncIterator[bytes]:
        stream = SampledStream(self._exchange, self._decoded, self._sample, self._editor)
        chunks = answer.chunks(None if held else stream.pass_on)
        try:
            async for events in stream.events(chunks, self._stream_without_fields):
                yield events
        except UpstreamError as error:
            self._broke(error)
            raise

    async def _stream_without_fields(self, refusal: bytes) -> AsyncIterator[bytes]:
        """vLLM refuses a stream with a 200 whose first event is the error. That 200 is already on its way."""
        answer = await self._without_fields(refusal)
        if answer.streamed:
            async for chunk in answer.chunks():
                yield chunk
        else:
            error = parse_object(await _error_in(answer))
            message = f"The model server answered {answer.status}."
            yield data_event(
                dump(error) if error and error_status(error) else error_body("upstream_failed", message)
            )

    def _broke(self, error: UpstreamError) -> None:
        self._sample.abandon(AuditError("candidate_broke_off", str(error)))


async def _error_in(answer: Answer) -> bytes:
    body = bytearray()
    while len(body) < _ERROR_BYTES and (chunk := await anext(answer.chunks(), None)) is not None:
        body += chunk
    return bytes(body)


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        async for chunk in chunks:
            part = b""
            while chunk or len(part) == _INFLATED_AT_ONCE:
                if inflater.eof and chunk:  # gzip may have several members
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                if part := inflater.decompress(chunk, _INFLATED_AT_ONCE):
                    yield part
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise failed() from error
    if not inflater.eof:
        raise failed()
