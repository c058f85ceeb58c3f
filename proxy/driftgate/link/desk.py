"""A relay's end of the link. Nothing here waits for the auditor, and traffic goes on without one."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from driftgate.audit.collector import Budget, Collector
from driftgate.engines import Engine
from driftgate.engines.server import unconnected
from driftgate.evidence import AuditError, Record, Traits
from driftgate.link.channel import Channel
from driftgate.link.messages import (
    Captured,
    Counted,
    Ended,
    Judged,
    Opened,
    Overdue,
    Report,
    Standing,
    Submitted,
    Sync,
    Withholds,
)
from driftgate.meter import Meter
from driftgate.policy import Policy
from driftgate.settings import MIB, ServeSettings
from driftgate.wire.request import Api

RECONNECT_SECONDS = 0.2
_MAX_UNSENT_BYTES = 32 * MIB
"""Beyond the queue's own budget. A stuck auditor is sent nothing new past this."""


class Desk:
    def __init__(self, settings: ServeSettings, policy: Policy, connect: Callable[[], socket.socket]) -> None:
        """`connect` gives one end of a socket pair whose other end is on its way to the auditor."""
        self.standing = Standing(settings, policy)
        self.candidate: Engine | None = None
        self.informed = asyncio.Event()
        """Set once the auditor has told its standing."""
        self.budget = Budget(
            int(settings.queue_mib * MIB / settings.workers), int(settings.max_reply_mib * MIB)
        )
        self.meter = Meter()
        self.on_standing: Callable[[], None] = lambda: None
        self.gauges: Callable[[], dict[str, int]] = dict
        self.samples: dict[str, LinkedSample] = {}
        """Those that the auditor has been told of, and has not finished with."""
        self._connect = connect
        self._channel: Channel | None = None
        self._task = asyncio.create_task(self._listen())

    def open(self, api: Api, traits: Traits) -> "LinkedSample":
        """Begin an audit. The caller must `submit` or `abandon` the sample."""
        record = Record(traits=traits, waived=self.standing.waived)
        sample = LinkedSample(self, api, record)
        if self._has_room(0):
            self.samples[record.id] = sample
            self.send(Opened(api, record))
        else:
            sample.lose()
        return sample

    def capture(self, api: Api, body: bytes, encoding: str) -> None:
        if self._has_room(len(body)):
            self.send(Captured(api, encoding), [body])
        else:
            self.meter["capture_dropped",] += 1

    def send(self, message: object, blobs: Sequence[bytes] = ()) -> None:
        if self._channel:
            self._channel.send(message, blobs)

    async def close(self, seconds: float) -> None:
        channel = self._channel
        self._report(0)
        self._task.cancel()
        await asyncio.wait([self._task])
        if channel:
            await channel.close(seconds)

    def _has_room(self, size: int) -> bool:
        return (
            self._channel is not None and self._channel.unsent + size < self.budget.used + _MAX_UNSENT_BYTES
        )

    async def _listen(self) -> None:
        while True:
            with suppress(OSError):
                channel = await Channel.on(self._connect())
                async for message, _ in channel.messages():
                    self._channel = channel
                    self._hear(message)
                self._channel = None
                await channel.close()
            for sample in list(self.samples.values()):
                sample.lose()
            await asyncio.sleep(RECONNECT_SECONDS)

    def _hear(self, message: Sync | Judged | Counted) -> None:
        match message:
            case Sync(number, standing):
                if standing:
                    self.standing = standing
                    self.candidate = unconnected(standing.candidate) if standing.candidate else None
                    self.on_standing()
                    self.informed.set()
                self._report(number)
            case Judged(audit_id, record):
                sample = self.samples[audit_id] if record else self.samples.pop(audit_id)
                sample.judged(record)
            case Counted(audit_id):
                self.samples.pop(audit_id).recorded.set()

    def _report(self, number: int) -> None:
        self.send(Report(number, dict(self.meter), self.gauges() | {"queue_bytes": self.budget.used}))
        self.meter.clear()


class LinkedSample(Collector):
    def __init__(self, desk: Desk, api: Api, record: Record) -> None:
        super().__init__(api, record, desk.candidate, desk.standing.policy, desk.budget)
        self._desk = desk

    def observed(self, body: bytes) -> bytes | None:
        standing = self._desk.standing
        return self.observe(body, standing.settings.evidence, standing.unknown) if self.collecting else None

    def overdue(self, withholds: Withholds) -> None:
        self._desk.send(Overdue(self.record.id, withholds))

    def judged(self, record: Record | None) -> None:
        self.record = record or self.record
        self._release()

    def lose(self) -> None:
        """The auditor is gone or stuck, so the record cannot be kept."""
        self._desk.samples.pop(self.record.id, None)
        self.collecting = False
        if not self.ended.is_set():
            self._desk.meter["ledger_lost_records",] += 1
            self.end(AuditError("internal", "the audit process is not running"))

    def _enqueue(self) -> None:
        identity = self.engine.identity if self.engine else None
        self._desk.send(Submitted(self.record, identity, self.withholds), [self.request, *self.payloads])
        self.request, self.payloads = b"", []

    def _file(self) -> None:
        if self._desk.samples.pop(self.record.id, None):
            self._desk.send(Ended(self.record))
        self.recorded.set()
