"""A relay's link to the auditor. Nothing here waits for the auditor, and traffic goes on without one."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import structlog

from driftgate.audit.collecting.collector import Collector, MemoryBudget
from driftgate.audit.collecting.step_down import Shape, may_blame_fields
from driftgate.audit.windows import WindowAdvice
from driftgate.core.evidence import CONTROL, AuditError, EvidenceLevel, Reason, Record, Traits, Unauditable
from driftgate.engines import Dialect, dialect_of
from driftgate.serve.ipc.channel import Channel
from driftgate.serve.ipc.messages import (
    Captured,
    Collected,
    Counted,
    Ended,
    Judged,
    JudgeWindow,
    Lost,
    Opened,
    Overdue,
    RelayState,
    Report,
    Submitted,
    Sync,
    ToAuditor,
    ToRelay,
    WindowJudged,
)
from driftgate.serve.meter import Meter
from driftgate.settings import MIB

RECONNECT_SECONDS = 0.2
_MAX_UNSENT_BYTES = 32 * MIB
"""No new audit is sent once the unsent bytes exceed the audit queue's by this much: the auditor is stuck."""
MAX_LOST = 10_000
_LOST_AT_ONCE = 200
_NO_AUDITOR = AuditError(Reason.INTERNAL, "the audit process was not running")

log = structlog.get_logger()


class AuditClient:
    def __init__(self, state: RelayState, connect: Callable[[], socket.socket]) -> None:
        """`connect` gives one end of a socket pair whose other end is on its way to the auditor."""
        settings = state.settings
        self.informed = asyncio.Event()
        """Set while an auditor is connected and has sent its state."""
        self.budget = MemoryBudget(
            int(settings.queue_mib * MIB / settings.workers), int(settings.max_reply_mib * MIB)
        )
        self._use_state(state)
        self.meter = Meter()
        self.on_state: Callable[[], None] = lambda: None
        self.gauges: Callable[[], dict[str, int]] = dict
        self.collectors: dict[str, Collector] = {}
        """By audit id, the collectors of the audits that the auditor was told of and has not finished."""
        self._window_checks: WeakValueDictionary[str, asyncio.Future[WindowAdvice]] = WeakValueDictionary()
        self._uncounted: dict[str, Record] = {}
        """Records sent to the auditor and not yet counted in the verdict."""
        self._field_failures: dict[str, Record] = {}
        """The uncounted records in which the candidate failed an edited request."""
        self._lost: deque[Record] = deque()
        """Audits lost to a dead or stuck auditor. They count against a pass, so they are sent later."""
        self._connect = connect
        self._channel: Channel[ToAuditor, ToRelay] | None = None
        self._task = asyncio.create_task(self._listen())

    def open(self, api: str | None, traits: Traits) -> Collector:
        """Begin an audit. The caller must `submit` or `abandon` the collector."""
        record = Record(traits=traits, waived=self.state.waived)
        collector = Collector(api, record, self.candidate, self.state.policy, self.budget, self)
        if self.has_room(0):
            self.collectors[record.id], self._uncounted[record.id] = collector, record
            self.send(Opened(api, record))
        else:
            self._lose(collector)
            self._keep_lost(record)
        return collector

    def evidence_level(self, traits: Traits) -> EvidenceLevel:
        """How much evidence to ask of the candidate for a request like this.

        The audit's fields may be what makes the candidate fail. So failures that the auditor has not counted
        yet lower the level too, to spare the next clients the same failure.
        """
        if CONTROL in traits.drawn:
            return "text"
        failed = [Shape.of(record.traits) for record in self._field_failures.values()]
        return self.state.allowance.level(traits, self.state.settings.evidence, failed)

    def why_no_engine(self) -> str | None:
        return self.state.why_unidentified

    def hand_over_payloads(self, collector: Collector) -> None:
        if self.has_room(0):
            self.send(Collected(collector.record.id), collector.payloads)
            collector.payloads = []
        else:  # the socket is full of parts of dropped replies, which the budget no longer counts
            collector.abandon(Unauditable(Reason.QUEUE_FULL))

    def submit(self, collector: Collector) -> None:
        identity = collector.dialect.identity if collector.dialect else None
        message = Submitted(collector.record, collector.http, identity, collector.hold_rule)
        self.send(message, [collector.request, *collector.payloads])

    def judge_window(self, collector: Collector, payloads: int) -> asyncio.Future[WindowAdvice]:
        """Have the auditor check a stream's first `payloads`. If the audit ends first, no answer comes."""
        self.hand_over_payloads(collector)
        answer: asyncio.Future[WindowAdvice] = asyncio.get_running_loop().create_future()
        if collector.collecting:
            self._window_checks[collector.record.id] = answer
            identity = collector.dialect.identity if collector.dialect else None
            self.send(JudgeWindow(collector.record, collector.http, identity, payloads), [collector.request])
        return answer

    def overdue(self, collector: Collector) -> None:
        if collector.hold_rule:
            self.send(Overdue(collector.record.id, collector.hold_rule._replace(overdue=True)))

    def end(self, collector: Collector) -> None:
        record = collector.record
        if self.collectors.pop(record.id, None):
            self.send(Ended(record))
            if may_blame_fields(record):
                self._field_failures[record.id] = record
        collector.recorded.set()

    def capture(self, api: str, body: bytes, encoding: str) -> None:
        if self.has_room(len(body)):
            self.send(Captured(api, encoding), [body])
        else:
            self.meter["capture_dropped",] += 1

    def send(self, message: ToAuditor, blobs: Sequence[bytes] = ()) -> None:
        if self._channel:
            self._channel.send(message, blobs)

    async def close(self, seconds: float) -> None:
        if self._lost:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.informed.wait()
        channel = self._channel
        while channel and self._lost:
            self._send_lost()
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
            except Exception as error:  # keep reconnecting, or this relay would miss a tripped breaker
                log.error("link failed", error=type(error).__name__)
            self._channel = None
            self.informed.clear()
            for collector in list(self.collectors.values()):
                self._lose(collector)
            for record in self._uncounted.values():
                self._keep_lost(record)
            self._uncounted.clear()
            self._field_failures.clear()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _converse(self, channel: Channel[ToAuditor, ToRelay]) -> None:
        try:
            async for message, _ in channel.messages():
                self._channel = channel
                self._handle(message)
        finally:
            if not (self._task.cancelling() and self._channel):  # otherwise `self.close` still needs it
                await channel.close()

    def _handle(self, message: ToRelay) -> None:
        match message:
            case Sync(number, state):
                if state:
                    self._use_state(state)
                    self.on_state()
                    self.informed.set()
                if self._lost and self.has_room(0):
                    self._send_lost()
                self._report(number)
            case WindowJudged(audit_id, advice) if answer := self._window_checks.pop(audit_id, None):
                answer.set_result(advice)
            case Judged(audit_id, record):
                collector = self.collectors[audit_id] if record else self.collectors.pop(audit_id)
                collector.record = record or collector.record
                collector.release()
                self._uncounted[audit_id] = collector.record
            case Counted(audit_id):
                del self._uncounted[audit_id]
                self._field_failures.pop(audit_id, None)
                if held := self.collectors.pop(audit_id, None):
                    held.recorded.set()

    def _use_state(self, state: RelayState) -> None:
        self.state, self.budget.admitted_share = state, state.admitted_share
        self.candidate: Dialect | None = dialect_of(state.candidate) if state.candidate else None

    def _lose(self, collector: Collector) -> None:
        """The auditor is gone or stuck, so the audit cannot be finished."""
        self.collectors.pop(collector.record.id, None)
        collector.collecting = False
        if not collector.ended.is_set():
            collector.end(_NO_AUDITOR)

    def _keep_lost(self, record: Record) -> None:
        if len(self._lost) < MAX_LOST:
            self._lost.append(record)
        else:
            self.meter["ledger_lost_records",] += 1

    def _send_lost(self) -> None:
        records = [_as_lost(self._lost.popleft()) for _ in range(min(len(self._lost), _LOST_AT_ONCE))]
        self._uncounted.update((record.id, record) for record in records)
        self.send(Lost(records))

    def _report(self, number: int) -> None:
        self.send(Report(number, dict(self.meter), self.gauges() | {"queue_bytes": self.budget.used}))
        self.meter.clear()


def _as_lost(record: Record) -> Record:
    """Drop the findings, because the record joins the current run, which may be another build's."""
    lost = Record(id=record.id, time=record.time, traits=record.traits, withheld=record.withheld)
    lost.traceparent, lost.request_id = record.traceparent, record.request_id
    lost.end_with(_NO_AUDITOR)
    return lost
