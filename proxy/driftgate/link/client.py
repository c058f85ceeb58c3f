"""A relay's end of the link. Nothing here waits for the auditor, and traffic goes on without one."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from driftgate.audit.collector import Budget, Collector
from driftgate.audit.step_down import Shape, may_blame_fields
from driftgate.engines import Dialect, dialect_of
from driftgate.evidence import CONTROL, AuditError, EvidenceLevel, Reason, Record, Traits, Unauditable
from driftgate.link.channel import Channel
from driftgate.link.messages import (
    Captured,
    Collected,
    Counted,
    Ended,
    Judged,
    Lost,
    Opened,
    Overdue,
    RelayState,
    Report,
    Submitted,
    Sync,
    Withholds,
)
from driftgate.meter import Meter
from driftgate.settings import MIB

RECONNECT_SECONDS = 0.2
_MAX_UNSENT_BYTES = 32 * MIB
"""Beyond the queue's own budget. A stuck auditor is sent nothing new past this."""
MAX_LOST = 10_000
_LOST_AT_ONCE = 200
_PAYLOADS_AT_ONCE = 256
_NO_AUDITOR = AuditError(Reason.INTERNAL, "the audit process was not running")

log = structlog.get_logger()


class AuditClient:
    def __init__(self, state: RelayState, connect: Callable[[], socket.socket]) -> None:
        """`connect` gives one end of a socket pair whose other end is on its way to the auditor."""
        settings = state.settings
        self._take_up(state)
        self.informed = asyncio.Event()
        """Set once the auditor has told its state, and until it is gone."""
        self.budget = Budget(
            int(settings.queue_mib * MIB / settings.workers), int(settings.max_reply_mib * MIB)
        )
        self.meter = Meter()
        self.on_state: Callable[[], None] = lambda: None
        self.gauges: Callable[[], dict[str, int]] = dict
        self.samples: dict[str, LinkedSample] = {}
        """Those that the auditor has been told of, and has not finished with."""
        self._uncounted: dict[str, Record] = {}
        """Those that it has been told of, and has not said are in the verdict."""
        self._field_failures: dict[str, Record] = {}
        """The uncounted ones in which the candidate failed an edited request."""
        self._lost: deque[Record] = deque()
        """Those that it must yet be told were lost, since they count against a pass."""
        self._connect = connect
        self._channel: Channel | None = None
        self._task = asyncio.create_task(self._listen())

    def open(self, api: str | None, traits: Traits) -> "LinkedSample":
        """Begin an audit. The caller must `submit` or `abandon` the sample."""
        record = Record(traits=traits, waived=self.state.waived)
        sample = LinkedSample(self, api, record)
        if self.has_room(0):
            self.samples[record.id], self._uncounted[record.id] = sample, record
            self.send(Opened(api, record))
        else:
            sample.lose()
            self._keep_lost(record)
        return sample

    def level_for(self, traits: Traits) -> EvidenceLevel:
        """It counts the failures that the auditor has yet to hear of, so that no further client gets one."""
        failed = [Shape.of(record.traits) for record in self._field_failures.values()]
        return self.state.allowance.level(traits, self.state.settings.evidence, failed)

    def end(self, record: Record) -> None:
        """Tell the auditor of an audit that got its outcome here."""
        if self.samples.pop(record.id, None):
            self.send(Ended(record))
            if may_blame_fields(record):
                self._field_failures[record.id] = record

    def capture(self, api: str, body: bytes, encoding: str) -> None:
        if self.has_room(len(body)):
            self.send(Captured(api, encoding), [body])
        else:
            self.meter["capture_dropped",] += 1

    def send(self, message: object, blobs: Sequence[bytes] = ()) -> None:
        if self._channel:
            self._channel.send(message, blobs)

    async def close(self, seconds: float) -> None:
        if self._lost:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.informed.wait(), seconds)
        channel = self._channel
        while channel and self._lost:
            self._tell_lost()
        self._report(0)
        self._task.cancel()
        await asyncio.wait([self._task])
        if channel:
            await channel.close(seconds)

    def has_room(self, size: int) -> bool:
        return (
            self._channel is not None and self._channel.unsent + size < self.budget.used + _MAX_UNSENT_BYTES
        )

    async def _listen(self) -> None:
        while True:
            try:
                await self._converse(await Channel.on(self._connect()))
            except Exception as error:  # without a link, no trip of the breaker would be heard of
                log.error("link failed", error=type(error).__name__)
            self._channel = None
            self.informed.clear()
            for sample in list(self.samples.values()):
                sample.lose()
            for record in self._uncounted.values():
                self._keep_lost(record)
            self._uncounted.clear()
            self._field_failures.clear()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _converse(self, channel: Channel) -> None:
        try:
            async for message, _ in channel.messages():
                self._channel = channel
                self._hear(message)
        finally:
            if not (self._task.cancelling() and self._channel):  # or `close` has more to send
                await channel.close()

    def _hear(self, message: Sync | Judged | Counted) -> None:
        match message:
            case Sync(number, state):
                if state:
                    self._take_up(state)
                    self.on_state()
                    self.informed.set()
                if self._lost and self.has_room(0):
                    self._tell_lost()
                self._report(number)
            case Judged(audit_id, record):
                sample = self.samples[audit_id] if record else self.samples.pop(audit_id)
                sample.judged(record)
                self._uncounted[audit_id] = sample.record
            case Counted(audit_id):
                del self._uncounted[audit_id]
                self._field_failures.pop(audit_id, None)
                if held := self.samples.pop(audit_id, None):
                    held.recorded.set()

    def _take_up(self, state: RelayState) -> None:
        self.state = state
        self.candidate: Dialect | None = dialect_of(state.candidate) if state.candidate else None

    def _keep_lost(self, record: Record) -> None:
        if len(self._lost) < MAX_LOST:
            self._lost.append(record)
        else:
            self.meter["ledger_lost_records",] += 1

    def _tell_lost(self) -> None:
        records = [_as_lost(self._lost.popleft()) for _ in range(min(len(self._lost), _LOST_AT_ONCE))]
        self._uncounted.update((record.id, record) for record in records)
        self.send(Lost(records))

    def _report(self, number: int) -> None:
        self.send(Report(number, dict(self.meter), self.gauges() | {"queue_bytes": self.budget.used}))
        self.meter.clear()


def _as_lost(record: Record) -> Record:
    """Without its findings: it joins whichever run is current, which may be another build's."""
    lost = Record(id=record.id, time=record.time, traits=record.traits, withheld=record.withheld)
    lost.traceparent, lost.request_id = record.traceparent, record.request_id
    lost.end_with(_NO_AUDITOR)
    return lost


class LinkedSample(Collector):
    def __init__(self, audits: AuditClient, api: str | None, record: Record) -> None:
        super().__init__(api, record, audits.candidate, audits.state.policy, audits.budget)
        self._audits = audits

    def keep(self, payload: bytes) -> None:
        super().keep(payload)
        if len(self.payloads) < _PAYLOADS_AT_ONCE:
            return
        if self._audits.has_room(0):
            self._audits.send(Collected(self.record.id), self.payloads)
            self.payloads = []
        else:  # the parts of shed replies, which are not charged any more, fill the link
            self.abandon(Unauditable(Reason.QUEUE_FULL))

    def overdue(self, withholds: Withholds) -> None:
        self._audits.send(Overdue(self.record.id, withholds))

    def judged(self, record: Record | None) -> None:
        self.record = record or self.record
        self._release()

    def lose(self) -> None:
        """The auditor is gone or stuck, so the audit cannot be finished."""
        self._audits.samples.pop(self.record.id, None)
        self.collecting = False
        if not self.ended.is_set():
            self.end(_NO_AUDITOR)

    def _level(self) -> EvidenceLevel:
        return "text" if CONTROL in self.record.traits.drawn else self._audits.level_for(self.record.traits)

    def _why_no_engine(self) -> str | None:
        return self._audits.state.unknown

    def _enqueue(self) -> None:
        identity = self.dialect.identity if self.dialect else None
        self._audits.send(
            Submitted(self.record, self.course, identity, self.withholds), [self.request, *self.payloads]
        )
        self.request, self.payloads = b"", []

    def _file(self) -> None:
        self._audits.end(self.record)
        self.recorded.set()
