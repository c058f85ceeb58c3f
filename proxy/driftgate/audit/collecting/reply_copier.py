"""Copies a reply into its collector, where the reply needs no editing on its way to the client."""

from collections.abc import AsyncIterator

from driftgate.audit.collecting.collector import Collector
from driftgate.core.evidence import AuditError, Reason
from driftgate.core.wire.encoding import Inflater


class ReplyCopier:
    def __init__(self, collector: Collector, streamed: bool, compressed: bool = False) -> None:
        self._collector = collector
        self._splitter = collector.splitter() if streamed else None
        self._inflater = Inflater() if compressed else None
        self._unended = 0
        """Bytes of an incomplete event that are counted against the memory budget."""

    async def copying(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yields `chunks` as they are, and submits the sample at their end."""
        collector = self._collector
        async for chunk in chunks:
            try:
                for part in self._inflater.feed(chunk) if self._inflater else [chunk]:
                    if not collector.collecting:
                        break
                    self._copy(part)
            except ValueError as error:
                collector.abandon(AuditError(Reason.CANDIDATE_BAD_REPLY, str(error)))
            if not collector.collecting:
                self._splitter = None  # free its buffer, which the budget no longer counts
            yield chunk
        if self._splitter:
            collector.charge(-self._unended)
            collector.keep_event(self._splitter.event(bytes(self._splitter.rest)))
        collector.submit()

    def _copy(self, part: bytes) -> None:
        collector, splitter = self._collector, self._splitter
        if splitter is None:
            collector.keep(part)
            return
        collector.charge(-self._unended)
        for event in splitter.feed(part):
            collector.keep_event(event)
        self._unended = len(splitter.rest)
        collector.charge(self._unended)
