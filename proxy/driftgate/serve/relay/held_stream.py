"""Block mode for a stream whose headers have already gone to the client.

Keep-alives pass at once. The status can no longer change, so a withheld reply ends in an error event.

With `--hold window`, text is also released as the auditor clears it. The rest, and every tool call, waits for
the audit of the whole reply.
"""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from driftgate.audit.collecting.collector import PROGRESS, Collector
from driftgate.audit.windows import WindowAdvice
from driftgate.core.apis import APIS
from driftgate.core.evidence import Reason
from driftgate.core.wire.sse import Event
from driftgate.engines.tasks import cancel_all
from driftgate.serve.http.exchange import chain
from driftgate.serve.relay.hold import Hold, Withheld

FIRST_WINDOW, WINDOW = 20, 64
"""Window sizes in tokens. The first is short, so that the client sees text soon."""
_MARGIN = 4
"""This many last tokens wait for the next window: their text may be unfinished, and so go unchecked."""
_LONGEST_WAIT_SECONDS = 2
"""A slow candidate's window is closed after this long, full or not."""

_CALL = re.compile(rb'"tool_calls": ?\[ ?\{|"function_call": ?\{|"type": ?"(?:\w*tool_use|\w+_call)"')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[([^\]]*)')

_BROKEN_OFF = (Reason.CANDIDATE_ERROR, Reason.CANDIDATE_BROKE_OFF)

Replace = Callable[[], Awaitable[AsyncIterator[bytes] | None]]


class _Mark(NamedTuple):
    """A point in the stream: how many payloads the collector had kept by then, and the tokens in them."""

    payloads: int = 0
    tokens: int = 0


def is_keepalive(event: Event) -> bool:
    return event.raw.startswith(b":") if event.data is None else event.name == "ping"


class HeldStream:
    def __init__(
        self, collector: Collector, hold: Hold, cancel: Callable[[], None], replacement: Replace
    ) -> None:
        """`cancel` ends the candidate's request. `replacement` gives the reference's stream, or None."""
        self._collector, self._hold, self._cancel, self._replacement = collector, hold, cancel, replacement
        self._splitter = collector.splitter()
        self._held: deque[tuple[_Mark, bytes]] = deque()
        self._kept = self._checked = _Mark()
        self._call_at: int | None = None
        """The token count at the first tool call. No window releases anything from there on."""
        self._pending_check: asyncio.Future[WindowAdvice] | None = None
        self._checked_at = time.monotonic()
        self._released = False
        self._advice: WindowAdvice | None = None
        """The auditor's advice on the latest window."""
        collector.on_payload = self._count

    async def events(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        collector, hold = self._collector, self._hold
        reading: asyncio.Future[bytes | None] | None = None
        ended = asyncio.ensure_future(collector.ended.wait())
        try:
            while collector.collecting and hold.should_hold(collector):
                reading = reading or asyncio.ensure_future(anext(chunks, None))
                self._check_window_if_due()
                waiting = [each for each in (reading, self._pending_check, ended) if each]
                await asyncio.wait(
                    waiting, timeout=self._seconds_until_due(), return_when=asyncio.FIRST_COMPLETED
                )
                ready = self._follow_advice()
                if reading.done():
                    chunk, reading = reading.result(), None
                    if chunk is None:
                        break
                    ready += self._take(chunk)
                if ready:
                    yield ready
            if collector.http.cut_by_proxy:
                await cancel_all(reading)
                self._cancel()
            if not (collector.hold_rule and collector.hold_rule.overdue):
                await hold.settle(collector)
            if (
                why := hold.why_withheld(collector, self._advice == "convict")
                or self._why_withheld_after_break()
            ):
                await cancel_all(reading)
                async for piece in await self._replacement_or_error(why.code, why.message):
                    yield piece
                return
            yield self._release(None) + self._splitter.rest
            if reading and (chunk := await reading):
                yield chunk
            async for chunk in chunks:
                yield chunk
        finally:
            collector.on_payload = None
            ended.cancel()
            await cancel_all(reading)

    def _count(self, payload: bytes) -> None:
        """Count a payload's tokens by their ids. With no ids, it is one token if it has text or a logprob."""
        tokens = sum(each.count(b",") + 1 for each in _TOKEN_IDS.findall(payload) if each)
        self._kept = _Mark(
            self._kept.payloads + 1, self._kept.tokens + (tokens or bool(PROGRESS.search(payload)))
        )

    def _take(self, chunk: bytes) -> bytes:
        """Hold the chunk's events, and return its keep-alives. The collector's limits bound what is held."""
        alive = b""
        for event in self._splitter.feed(chunk):
            if is_keepalive(event):
                alive += event.raw
                continue
            if self._call_at is None and _CALL.search(event.raw):
                self._call_at = self._kept.tokens
            self._held.append((self._kept, event.raw))
        return alive

    def _check_window_if_due(self) -> None:
        size = WINDOW if self._checked.tokens else FIRST_WINDOW
        full = self._kept.tokens - self._checked.tokens >= size
        if self._hold.windows and not self._pending_check and (full or self._seconds_until_due() == 0):
            marks = [mark for mark, _ in self._held if mark > self._checked] or [self._kept]
            fitting = (each for each in marks if each.tokens <= self._checked.tokens + size)
            self._checked, self._checked_at = max(fitting, default=marks[0]), time.monotonic()
            self._pending_check = self._hold.audits.judge_window(self._collector, self._checked.payloads)

    def _seconds_until_due(self) -> float | None:
        """The seconds until the pending check is overdue or, without one, until the next window is due."""
        has_text = self._hold.windows and self._kept.tokens - self._checked.tokens > _MARGIN
        wait = self._hold.seconds if self._pending_check else _LONGEST_WAIT_SECONDS if has_text else None
        return wait and max(0.0, self._checked_at + wait - time.monotonic())

    def _follow_advice(self) -> bytes:
        """Act on the pending check of a window, if it is done or overdue. Returns the events to release."""
        collector, pending = self._collector, self._pending_check
        if (
            pending is None
            or not (pending.done() or self._seconds_until_due() == 0)
            or not collector.collecting
        ):
            return b""
        self._advice, self._pending_check = pending.result() if pending.done() else "unfinished", None
        if self._advice == "release":
            cleared = self._checked.tokens - _MARGIN
            return self._release(cleared if self._call_at is None else min(cleared, self._call_at - 1))
        if self._advice == "unfinished":  # what has come is still audited, and may yet be a violation
            rule = self._hold.rule(collector.policy)._replace(overdue=True)
            collector.hold_rule = rule if rule.reject_unfinished else None
        if collector.hold_rule and self._advice in ("convict", "unfinished"):
            collector.cut_short()
        return b""

    def _why_withheld_after_break(self) -> Withheld | None:
        """Withhold a broken-off stream if a window was suspect or it has a tool call.

        Such a stream gets no audit of the whole reply, so nothing could clear what is held.
        """
        record = self._collector.record
        broken = self._collector.ended.is_set() and record.reason in _BROKEN_OFF
        if broken and (self._advice == "suspect" or self._call_at is not None):
            return Withheld(502, "upstream_failed", f"The model server failed mid-reply. Audit {record.id}.")
        return None

    def _release(self, tokens: int | None) -> bytes:
        """Remove and return the held events up to token number `tokens`, or all of them if that is None."""
        parts = []
        while self._held and (tokens is None or self._held[0][0].tokens <= tokens):
            parts.append(self._held.popleft()[1])
        self._released |= bool(parts)
        return b"".join(parts)

    async def _replacement_or_error(self, code: str, message: str) -> AsyncIterator[bytes]:
        theirs = None if self._released else await self._replacement()
        return theirs or chain([APIS[self._collector.api or "chat"].error_event(code, message)])
