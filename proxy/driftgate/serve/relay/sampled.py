"""Relays a sampled request: adds the audit's fields to it, and hides what they add to the reply."""

import gzip
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from driftgate.audit.collecting.collector import Collector
from driftgate.audit.collecting.reply_copier import ReplyCopier
from driftgate.core.apis import APIS
from driftgate.core.evidence import AuditError, Reason, Unauditable, Unavailable
from driftgate.core.evidence.record import identifier
from driftgate.core.wire.encoding import INFLATABLE, MAX_REQUEST_BYTES, decoded_body
from driftgate.core.wire.jsontext import dump, parse_object
from driftgate.core.wire.reply import REFUSALS, error_body, error_status
from driftgate.core.wire.sse import data_event
from driftgate.engines.http.connection import UpstreamError
from driftgate.engines.http.upstream import Answer, Upstream
from driftgate.serve.http.exchange import Exchange, chain
from driftgate.serve.http.websocket import open_tunnel
from driftgate.serve.ipc.editor import Editor
from driftgate.serve.relay.breaker import Breaker
from driftgate.serve.relay.held_stream import HeldStream
from driftgate.serve.relay.hold import Hold
from driftgate.serve.relay.sampled_stream import MAX_EDITED_BYTES, SampledStream
from driftgate.serve.relay.spool import Spool, SpoolMemory

_ERROR_BYTES = 1 << 20


class SampledExchange:
    def __init__(
        self,
        exchange: Exchange,
        body: bytes,
        upstream: Upstream,
        collector: Collector,
        editor: Editor,
        memory: SpoolMemory,
    ) -> None:
        self._exchange = exchange
        self._request = exchange.request
        self._uncompressed = [(b"Accept-Encoding", b"identity")] * (b"accept-encoding" in self._request.named)
        """The header that keeps a server from compressing its reply, if the client would allow that."""
        self._body = self._decoded = body
        self._upstream = upstream
        self._collector = collector
        self._editor = editor
        self._editing, self._held = Spool(memory), Spool(memory)
        self._held_events: AsyncGenerator[bytes] | None = None

    async def serve(self, hold: Hold | None, breaker: Breaker) -> None:
        try:
            await self._exchange.deliver(await self._answer(hold, breaker))
        finally:
            if self._held_events:
                await self._held_events.aclose()
            self._editing.clear()
            self._held.clear()

    async def _answer(self, hold: Hold | None, breaker: Breaker) -> Answer:
        collector = self._collector
        collector.record.traceparent = identifier(self._request.header(b"traceparent"))
        collector.record.request_id = identifier(self._request.header(b"x-request-id"))
        if hold:
            collector.hold_rule = rule = hold.rule(collector.policy)
            collector.record.withheld = collector.ended.is_set() and rule.withholds(collector.record)
        try:
            edited = self._edited()
            hold = hold if hold and hold.should_hold(collector) else None
            answer = hold and hold.refusal(collector)
            if not answer:
                answer = await (
                    self._send_untouched() if edited is None else self._send_edited(edited, bool(hold))
                )
                if hold and hold.should_hold(collector) and answer.status != 101:  # a tunnel cannot be held
                    answer = await self._after_hold(answer, hold, breaker)
        except UpstreamError as error:
            self._broke(error)
            raise
        return answer

    async def _after_hold(self, answer: Answer, hold: Hold, breaker: Breaker) -> Answer:
        collector = self._collector
        in_windows = hold.windows and answer.in_plain_events and collector.collecting
        whole = not in_windows and await hold.read(answer, collector, self._held)
        answer = replace(answer, body=self._held.pieces(then=answer.chunks()))
        if whole:
            await hold.settle(collector)
            return await self._replacement(hold, breaker) or hold.refusal(collector) or answer

        async def replaced() -> AsyncIterator[bytes] | None:
            theirs = await self._replacement(hold, breaker)
            if not (theirs and theirs.in_plain_events):
                return None
            lines = collector.api and APIS[collector.api].streams_lines
            return chain([] if lines else [b": X-Driftgate-Served-By: reference\n\n"], theirs.chunks())

        self._held_events = HeldStream(collector, hold, self._exchange.close, replaced).events(
            answer.chunks()
        )
        answer.set(b"Content-Length", None)
        return replace(answer, body=self._held_events)

    async def _replacement(self, hold: Hold, breaker: Breaker) -> Answer | None:
        """The reference's answer, if it may replace the withheld reply and its status is 200."""
        if not hold.may_replace(self._collector):
            return None
        try:
            answer = await breaker.from_reference(self._exchange, self._body, self._uncompressed)
        except UpstreamError:
            return None
        answer.set(b"X-Driftgate-Audit", self._collector.record.id.encode())
        return answer if answer.status == 200 else None

    def _edited(self) -> bytes | None:
        collector, request = self._collector, self._request
        headers = {name.decode(): request.header(name) for name in request.named}
        if collector.api:
            collector.http.path = request.path
        encoding = request.encoding
        try:
            self._decoded = decoded_body(self._body, encoding, MAX_REQUEST_BYTES + 1)
        except ValueError as error:
            collector.cannot_judge(Unauditable(Reason.ENCODED_REQUEST, str(error)))
        collector.record.traits.request_bytes = len(self._decoded)
        edited = collector.observe(self._decoded, headers)
        return gzip.compress(edited, compresslevel=1) if edited and encoding != "identity" else edited

    async def _send(self, body: bytes, decoded: bool = False) -> Answer:
        plain = self._uncompressed if decoded else None
        answer, record = await self._exchange.send(self._upstream, body, plain), self._collector.record
        record.request_id = record.request_id or identifier(
            answer.named.get(b"x-request-id", b"").decode("latin-1")
        )
        if decoded:
            answer.decompress()
        return answer

    async def _send_untouched(self) -> Answer:
        tunnel = self._request.is_websocket
        answer = await (open_tunnel(self._exchange, self._upstream) if tunnel else self._send(self._body))
        self._collector.answered(answer.status, answer.streamed)
        return self._tapped(answer)

    def _tapped(self, answer: Answer) -> Answer:
        """The client gets the reply byte for byte as it comes, and the collector gets a copy."""
        if answer.encoding not in (b"identity", *INFLATABLE):
            self._collector.abandon(
                Unauditable(Reason.ENCODED_REQUEST, "the reply is compressed, but not by gzip")
            )
        if not self._collector.collecting:
            return answer
        tap = ReplyCopier(self._collector, answer.streamed, compressed=answer.encoding in INFLATABLE)
        return replace(answer, body=self._watched(tap.copying(answer.chunks())))

    async def _send_edited(self, edited: bytes, held: bool) -> Answer:
        answer = await self._send(edited, decoded=True)
        if answer.status in REFUSALS:
            return await self._without_fields(await answer.read(_ERROR_BYTES))
        self._collector.answered(answer.status, answer.streamed)
        if answer.status != 200 or answer.encoding != b"identity":
            return self._tapped(answer)
        answer.set(b"Content-Length", None)
        if not answer.streamed:
            return await self._plain(answer)
        stream = SampledStream(self._exchange, self._decoded, self._collector, self._editor, self._editing)
        events = stream.events(answer.chunks(None if held else stream.pass_on), self._stream_without_fields)
        return replace(answer, body=self._watched(events))

    async def _without_fields(self, refusal: bytes) -> Answer:
        """The candidate refused, perhaps because of the audit's fields, so send the original request."""
        answer = await self._send(self._body, decoded=bool(self._collector.record.traits.streamed))
        self._collector.retried(refusal, answer.status, answer.streamed)
        return self._tapped(answer)

    async def _plain(self, answer: Answer) -> Answer:
        spool, collector = self._editing, self._collector
        async for chunk in answer.chunks():
            await spool.add(chunk)
            if spool.size > MAX_EDITED_BYTES:
                collector.abandon(Unauditable(Reason.TOO_LARGE))
                return replace(answer, body=spool.pieces(then=answer.chunks()))
        async with self._editor.turn(spool.size):
            whole = await spool.take()
            shown = await self._editor.shown(collector, self._decoded, whole) or whole
            collector.keep(whole)
            collector.submit()
            await spool.add(shown)
        answer.set(b"Content-Length", b"%d" % spool.size)
        return replace(answer, body=spool.pieces())

    async def _watched(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield chunk
        except UpstreamError as error:
            self._broke(error)
            raise

    async def _stream_without_fields(self, refusal: bytes) -> AsyncIterator[bytes]:
        """Resend the original request after a refusal that came as the first event of a stream.

        vLLM refuses streams that way. The client already has a 200, so a second error must be an event too.
        """
        answer = await self._without_fields(refusal)
        if answer.streamed:
            async for chunk in answer.chunks():
                yield chunk
        else:
            error = parse_object(await answer.read(_ERROR_BYTES))
            message = f"The model server answered {answer.status}."
            yield data_event(
                dump(error) if error and error_status(error) else error_body("upstream_failed", message)
            )

    def _broke(self, error: UpstreamError) -> None:
        kind = AuditError if self._exchange.connected else Unavailable
        self._collector.abandon(kind(Reason.CANDIDATE_BROKE_OFF, str(error)))
