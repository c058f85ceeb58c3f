"""A sampled stream: each event is kept as evidence, and passed on without the audit's fields."""

from collections.abc import AsyncIterator, Callable

from driftgate.evidence import Unauditable
from driftgate.link import LinkedSample
from driftgate.link.editor import Editor
from driftgate.relay.exchange import Exchange
from driftgate.wire.jsontext import parse_object
from driftgate.wire.reply import REFUSALS, error_status
from driftgate.wire.sse import Event, EventSplitter

MAX_EDITED_BYTES = 256 << 20
"""A plain reply or an event past this is passed on as it is, with the audit's fields still in it."""

_AT_ONCE_BYTES = 16 << 10
"""Editing more than this in a read callback would hold up the other streams."""


class SampledStream:
    def __init__(self, exchange: Exchange, request: bytes, sample: LinkedSample, editor: Editor) -> None:
        self._exchange = exchange
        self._request = request
        self._sample = sample
        self._editor = editor
        self._splitter = EventSplitter()
        self._begun = False

    async def events(
        self, chunks: AsyncIterator[bytes], on_refusal: Callable[[bytes], AsyncIterator[bytes]]
    ) -> AsyncIterator[bytes]:
        """If the first event is a refusal, `on_refusal` gives the stream to send in this one's place."""
        splitter = self._splitter
        async for chunk in chunks:
            shown = []
            for event in splitter.feed(chunk):
                if event.data and not self._begun:
                    if error_status(parse_object(event.data) or {}) in REFUSALS:
                        async for again in on_refusal(event.data):
                            yield again
                        return
                    self._begun = True
                shown.append(await self._shown(event))
            if len(splitter.rest) > MAX_EDITED_BYTES:
                self._sample.abandon(Unauditable("too_large"))
                shown.append(bytes(splitter.rest))
                splitter.rest.clear()
            if any(shown):
                yield b"".join(shown)
        last = await self._shown(Event(bytes(splitter.rest)))
        self._sample.submit()
        if last:
            yield last

    def pass_on(self, chunk: bytes) -> bool:
        """Edit and send `chunk` with no task to wake. False if it is left to `events`, which can wait."""
        splitter, sample = self._splitter, self._sample
        if not self._begun or len(splitter.rest) + len(chunk) > _AT_ONCE_BYTES or self._exchange.behind:
            return False
        shown = b""
        for event in splitter.feed(chunk):
            data = self._sample.keep_event(event)
            shown += event.raw if data is None else _with(event, sample.shown(data))
        self._exchange.write(shown)
        return True

    async def _shown(self, event: Event) -> bytes:
        data = self._sample.keep_event(event)
        if data is None:
            return event.raw
        return _with(event, await self._editor.shown(self._sample, self._request, data))


def _with(event: Event, edited: bytes | None) -> bytes:
    return b"" if edited is None else event.raw if edited is event.data else event.with_data(edited)
