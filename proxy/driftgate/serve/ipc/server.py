"""The auditor's links to the relays. It receives their sampled replies, and sends them the `RelayState`."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import structlog

from driftgate.audit import Auditor, Sample
from driftgate.audit.windows import WindowChecks
from driftgate.core.evidence import AuditError, Reason, Record, Unauditable
from driftgate.core.policy.traffic import MODEL
from driftgate.core.verdict.culprits import Culprits
from driftgate.engines import Identity
from driftgate.engines.tasks import cancel_all
from driftgate.runs.run import Run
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
from driftgate.settings import ServeSettings

SYNC_SECONDS = 0.25
_PATIENCE_SECONDS = 1

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class _Link:
    channel: Channel[ToRelay, ToAuditor]
    told: RelayState | None = None
    reported: int = 0
    gauges: dict[str, int] = field(default_factory=dict)
    samples: dict[str, Sample] = field(default_factory=dict)
    window_checks: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """The check of the latest window, for each stream that has not ended."""


class AuditServer:
    def __init__(
        self, settings: ServeSettings, auditor: Auditor, inherited: RelayState | None = None
    ) -> None:
        """`inherited` is the last state that the previous auditor sent before it died."""
        self.meter = Meter()
        """The relays' counts, added up."""
        self.on_capture: Callable[[str, bytes, str], None] = lambda api, body, encoding: None
        self.on_state: Callable[[RelayState], None] = lambda state: None
        self.auditor = auditor
        self._state = self._inherited = inherited
        self._first_run = auditor.recorder.run
        self.use(settings)
        self._links: set[_Link] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._syncs = 0
        self._heard = asyncio.Event()
        self._spawn(self._keep_in_step())

    def use(self, settings: ServeSettings) -> None:
        self.settings = settings
        # The reference may now have to answer clients, so audits must not probe in ways that disturb them.
        if settings.mode == "block" and settings.fails_over:
            self.auditor.shared_reference.exclusive = False

    @property
    def tripped(self) -> bool:
        """Whether the breaker stops all of this proxy's generation requests.

        If the previous auditor had tripped it, it stays tripped until the ledger has opened this run, unless
        the candidate build has changed.
        """
        run, engine, before = self.auditor.recorder.run, self.auditor.candidate.engine, self._inherited
        if before and before.tripped and run is self._first_run and run.stored is None:
            return run.tripped or engine is None or before.candidate in (None, engine.identity)
        if run.tripped and (culprits := self._culprits):
            by_replica = self.settings.breaker_scope == "replica"
            return culprits.blames(self.settings.replica_name) if by_replica else culprits.everybody
        return run.tripped

    @property
    def stopped_models(self) -> tuple[str, ...]:
        run, before = self.auditor.recorder.run, self._inherited
        if before and run is self._first_run and run.stored is None:
            return before.stopped_models
        culprits = self._culprits if self.settings.breaker_scope == "model" else None
        return tuple(name.removeprefix(MODEL) for name in culprits.named) if culprits else ()

    @property
    def _culprits(self) -> Culprits | None:
        """The blamed replicas or models. None if the scope is `run`, or the failing audits are unknown."""
        run = self.auditor.recorder.run
        # The ledger's tripped flag can arrive before the audits that caused it have been read.
        catching_up = run.loaded and run.stored is not None and run.fold.size < run.stored.size
        known = run.tally.enforced.failed or catching_up
        return run.tally.culprits.get(self.settings.breaker_scope) if known else None

    @property
    def relays(self) -> int:
        """How many relays have answered a `Sync`."""
        return sum(link.reported > 0 for link in self._links)

    @property
    def gauges(self) -> Counter[str]:
        return sum((Counter(link.gauges) for link in self._links), Counter())

    def accept(self, end: socket.socket) -> None:
        self._spawn(self._serve(end))

    async def sync(self) -> None:
        """Wait, briefly, until each relay knows the state and has reported its counts."""
        number = self._send_state()
        await self._until(lambda: all(link.reported >= number for link in self._links), _PATIENCE_SECONDS)

    async def relays_gone(self, seconds: float) -> None:
        await self._until(lambda: not self._links, seconds)

    async def close(self) -> None:
        await cancel_all(*self._tasks)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._heard.clear()
                    await self._heard.wait()

    async def _keep_in_step(self) -> None:
        while True:
            await self.sync()
            await asyncio.sleep(SYNC_SECONDS)

    @property
    def state(self) -> RelayState:
        auditor = self.auditor
        candidate, reference = (
            each.engine.identity if each.engine else None for each in (auditor.candidate, auditor.reference)
        )
        why_unidentified = None if candidate else auditor.candidate.trouble
        tripped, allowance = self.tripped, auditor.step_down.allowance(time.time())
        return RelayState(
            self.settings,
            auditor.policy,
            auditor.waived,
            tripped,
            candidate,
            reference,
            why_unidentified,
            allowance,
            auditor.admitted_share,
            self.stopped_models,
        )

    def _send_state(self, only_news: bool = False) -> int:
        if (now := self.state) != self._state:
            self._state = now
            self.on_state(now)
        self._syncs += 1
        for link in self._links:
            news, link.told = link.told != now, now
            if news or not only_news:
                link.channel.send(Sync(self._syncs, now if news else None))
        return self._syncs

    async def _serve(self, end: socket.socket) -> None:
        self._links.add(link := _Link(await Channel.on(end)))
        why: Exception = Unauditable(Reason.SHUTDOWN)
        try:
            self._send_state(only_news=True)
            async for message, blobs in link.channel.messages():
                self._handle(link, message, blobs)
                del blobs
            why = AuditError(Reason.INTERNAL, "the relay's process ended before the reply did")
        except Exception as error:  # the relay connects again
            log.error("link failed", error=type(error).__name__)
            why = error
        finally:
            self._links.remove(link)
            self._heard.set()
            for sample in link.samples.values():
                if not (sample.queued or sample.ended.is_set()):
                    self.auditor.end(sample, why)
            await link.channel.close()

    def _handle(self, link: _Link, message: ToAuditor, blobs: list[bytes]) -> None:
        if isinstance(message, Submitted | Ended) and (
            checking := link.window_checks.pop(message.record.id, None)
        ):
            checking.cancel()
        match message:
            case Opened(api, record):
                link.samples[record.id] = self.auditor.open(api, record)
            case Collected(audit_id):
                link.samples[audit_id].payloads += blobs
            case JudgeWindow(record, http, observed_as, payloads):
                sample = link.samples[record.id]
                part = Sample(sample.api, record, sample.run, sample.engine, sample.keep_content, http)
                part.request, part.payloads = blobs[0], sample.payloads[:payloads]
                link.window_checks[record.id] = self._spawn(
                    self._judge_window(link, sample, part, observed_as)
                )
            case Submitted(record, http, observed_as, hold_rule):
                sample = link.samples[record.id]
                sample.record, sample.http, sample.hold_rule = record, http, hold_rule
                sample.request = blobs[0]
                if hold_rule and http.streamed and self.settings.hold == "window":
                    # A reply too short to fill a window must have every position checked too.
                    sample.window_checks = sample.window_checks or WindowChecks()
                sample.payloads += blobs[1:]
                if sample.engine is None or sample.engine.identity != observed_as:
                    record.build_changed = True
                    why = Unauditable(Reason.ENGINE_UNKNOWN, "the candidate had just been replaced")
                    self.auditor.end(sample, why)
                else:
                    self.auditor.enqueue(sample)
                self._spawn(self._answer(link, sample, held=hold_rule is not None))
            case Overdue(audit_id, hold_rule) if audit_id in link.samples:
                link.samples[audit_id].hold_rule = hold_rule
            case Ended(record):
                self._store(link, link.samples.pop(record.id).run, record)
            case Lost(records):
                for record in records:
                    self._store(link, self.auditor.recorder.run, record)
            case Captured(api, encoding):
                self.on_capture(api, blobs[0], encoding)
            case Report(number, counts, gauges):
                link.reported, link.gauges = max(link.reported, number), gauges
                for key, count in counts.items():
                    self.meter[key] += count
                self._heard.set()

    async def _judge_window(
        self, link: _Link, sample: Sample, part: Sample, observed_as: Identity | None
    ) -> None:
        same_build = sample.engine is not None and sample.engine.identity == observed_as
        advice = await self.auditor.judge_window(sample, part) if same_build else "hold"
        link.channel.send(WindowJudged(part.record.id, advice))

    async def _answer(self, link: _Link, sample: Sample, held: bool) -> None:
        await sample.ended.wait()
        record = link.samples.pop(sample.record.id).record
        link.channel.send(Judged(record.id, replace(record, content=None) if held else None))
        await self._confirm(link, record.id, sample.recorded)

    def _store(self, link: _Link, run: Run, record: Record) -> None:
        self.auditor.file(run, record, recorded := asyncio.Event())
        self._spawn(self._confirm(link, record.id, recorded))

    async def _confirm(self, link: _Link, audit_id: str, recorded: asyncio.Event) -> None:
        await recorded.wait()
        self._send_state(only_news=True)
        link.channel.send(Counted(audit_id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
