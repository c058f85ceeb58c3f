"""A sampled stream: each event is kept as evidence, and passed on without the audit's fields."""

from collections.abc import AsyncIterator, Callable

from driftgate.audit.collecting.collector import Collector
from driftgate.core.evidence import Reason, Unauditable
from driftgate.core.wire.jsontext import LARGE_BYTES, parse_for_editing
from driftgate.core.wire.reply import REFUSALS, error_status
from driftgate.core.wire.sse import Event
from driftgate.serve.http.exchange import Exchange
from driftgate.serve.ipc.editor import Editor
from driftgate.serve.relay.spool import Spool

MAX_EDITED_BYTES = 256 << 20
"""An unstreamed reply or an event over this size is passed on with the audit's fields still in it."""

_AT_ONCE_BYTES = 16 << 10
"""Editing more than this in a read callback would hold up the other streams."""

_BLANK_LINE_START_BYTES = 3
"""An event ends in a blank line of up to 4 bytes. The splitter must keep the last 3, which may start one."""


class _Refused(Exception):
    def __init__(self, refusal: bytes) -> None:
        self.refusal = refusal


class SampledStream:
    def __init__(
        self, exchange: Exchange, request: bytes, collector: Collector, editor: Editor, spool: Spool
    ) -> None:
        self._exchange = exchange
        self._request = request
        self._collector = collector
        self._editor = editor
        self._spool = spool
        """The start of a long event, whose latest bytes are in the splitter."""
        self._splitter = collector.splitter()
        self._begun = False

    async def events(
        self, chunks: AsyncIterator[bytes], on_refusal: Callable[[bytes], AsyncIterator[bytes]]
    ) -> AsyncIterator[bytes]:
        """If the first event is a refusal, `on_refusal` gives the stream to send in this one's place."""
        splitter, spool = self._splitter, self._spool
        try:
            async for chunk in chunks:
                events = splitter.feed(chunk)
                if events and spool.size:
                    await self._edit_spooled(events.pop(0).raw)
                    async for piece in spool.pieces():
                        yield piece
                if shown := b"".join([await self._shown(event) for event in events]):
                    yield shown
                if len(splitter.rest) > LARGE_BYTES:
                    await spool.add(bytes(splitter.rest[:-_BLANK_LINE_START_BYTES]))
                    del splitter.rest[:-_BLANK_LINE_START_BYTES]
                if spool.size > MAX_EDITED_BYTES:
                    self._collector.abandon(Unauditable(Reason.TOO_LARGE))
                    async for piece in spool.pieces():
                        yield piece
        except _Refused as refused:
            async for again in on_refusal(refused.refusal):
                yield again
            return
        self._begun = True  # a stream that ends inside its first event has refused nothing
        if splitter.rest:
            await self._edit_spooled(bytes(splitter.rest))
        self._collector.submit()
        async for piece in spool.pieces():
            yield piece

    def pass_on(self, chunk: bytes) -> bool:
        """A fast path that edits and sends `chunk` in the read callback, without waking a task.

        Returns False to leave the chunk to `events`, which can wait for the editor or for a slow client.
        """
        splitter, collector = self._splitter, self._collector
        unedited = self._spool.size + len(splitter.rest) + len(chunk)
        if not self._begun or unedited > _AT_ONCE_BYTES or self._exchange.behind:
            return False
        shown = b""
        for event in splitter.feed(chunk):
            data = self._collector.keep_event(event)
            shown += event.raw if data is None else _with(event, collector.shown(data))
        self._exchange.write(shown)
        return True

    async def _edit_spooled(self, end: bytes) -> None:
        """Add `end` to the event in the spool, and replace that event with what the client should see."""
        spool = self._spool
        await spool.add(end)
        async with self._editor.turn(spool.size):
            if shown := await self._shown(self._splitter.event(await spool.take())):
                await spool.add(shown)

    async def _shown(self, event: Event) -> bytes:
        if event.data and not self._begun:
            # The first event has the whole prompt's ids, so parsing it twice would delay the first token.
            if b'"error"' in event.data and error_status(parse_for_editing(event.data)[0] or {}) in REFUSALS:
                raise _Refused(event.data)
            self._begun = True
        data = self._collector.keep_event(event)
        if data is None:
            return event.raw
        return _with(event, await self._editor.shown(self._collector, self._request, data))


def _with(event: Event, edited: bytes | None) -> bytes:
    return b"" if edited is None else event.raw if edited is event.data else event.with_data(edited)
