"""Copies a reply into its collector, where the reply needs no editing on its way to the client."""

from collections.abc import AsyncIterator

from driftgate.audit.collector import Collector
from driftgate.core.evidence import AuditError, Reason
from driftgate.core.wire.encoding import Inflater


class ReplyCopier:
    def __init__(self, sample: Collector, streamed: bool, compressed: bool = False) -> None:
        self._sample = sample
        self._splitter = sample.splitter() if streamed else None
        self._inflater = Inflater() if compressed else None
        self._unended = 0
        """Bytes charged for an event whose end has not come."""

    async def copying(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Yields `chunks` as they are, and submits the sample at their end."""
        sample = self._sample
        async for chunk in chunks:
            try:
                for part in self._inflater.feed(chunk) if self._inflater else [chunk]:
                    if not sample.collecting:
                        break
                    self._copy(part)
            except ValueError as error:
                sample.abandon(AuditError(Reason.CANDIDATE_BAD_REPLY, str(error)))
            if not sample.collecting:
                self._splitter = None  # what it holds is not charged any more
            yield chunk
        if self._splitter:
            sample.charge(-self._unended)
            sample.keep_event(self._splitter.event(bytes(self._splitter.rest)))
        sample.submit()

    def _copy(self, part: bytes) -> None:
        sample, splitter = self._sample, self._splitter
        if splitter is None:
            sample.keep(part)
            return
        sample.charge(-self._unended)
        for event in splitter.feed(part):
            sample.keep_event(event)
        self._unended = len(splitter.rest)
        sample.charge(self._unended)
