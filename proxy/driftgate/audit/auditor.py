"""Audits samples of live or replayed traffic, and keeps track of both servers and the current run."""

import asyncio
import math
import random
import socket
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from driftgate.audit.baseline.rounds import Baseline, open_baseline
from driftgate.audit.calls.session import ReferenceServer
from driftgate.audit.calls.throttle import Throttle
from driftgate.audit.collecting.collector import MemoryBudget
from driftgate.audit.collecting.step_down import StepDown
from driftgate.audit.live_verdict import live_verdict
from driftgate.audit.outcome import close_record
from driftgate.audit.parse_limiter import ParseLimiter
from driftgate.audit.pipeline import Pipeline
from driftgate.audit.reading import ReadReply, read_reply
from driftgate.audit.refusal import settle_refusal
from driftgate.audit.sample import Sample
from driftgate.audit.stages.examine import Examination
from driftgate.audit.stages.steps import reference_is_gone
from driftgate.audit.windows import WindowAdvice, WindowChecks, advice_on_window
from driftgate.core.apis.conversations import Conversations
from driftgate.core.apis.history import History
from driftgate.core.config import ConfigError
from driftgate.core.evidence import (
    AuditError,
    Binding,
    EvidenceLevel,
    Reason,
    Record,
    Unauditable,
    fingerprint,
)
from driftgate.core.evidence.binding import FLEET, SELF, WITH_BASELINE, same_build
from driftgate.core.policy import Policy
from driftgate.core.verdict import Situation
from driftgate.core.wire.jsontext import parse_object
from driftgate.core.wire.reply import Refusal
from driftgate.engines.server import FIRST_TRY_SECONDS
from driftgate.runs.ledger import Ledger
from driftgate.runs.recorder import Recorder, Writer
from driftgate.runs.run import Run
from driftgate.settings import MIB, AuditSettings, ReplaySettings, ServeSettings

_TEXT: EvidenceLevel = "text"


class Auditor:
    """An async context manager. Leaving it skips the unfinished audits and flushes the ledger."""

    def __init__(
        self,
        settings: AuditSettings,
        policy: Policy,
        *,
        command: str,
        resume: bool,
        inputs: str = "",
    ) -> None:
        self.settings = settings
        self.policy = _usable(policy)
        _require_usable(settings)
        recording = open_baseline(settings.baseline) if settings.baseline else None
        ledger = Ledger(settings.ledger)
        timeout = settings.reference_timeout
        self.candidate = settings.connect("candidate", timeout)
        self.reference = settings.connect("reference", timeout)
        self.candidate.on_change, self.reference.on_change = self._candidate_changed, self._bind
        self.candidate.on_detail = self.reference.on_detail = self._bind
        self.step_down = StepDown()
        self.identified = asyncio.Event()
        """Set once the first attempt to identify both servers has ended, whether or not it succeeded."""
        self.budget = MemoryBudget(int(settings.queue_mib * MIB), int(settings.max_reply_mib * MIB))
        self._parse_limiter = ParseLimiter(self.budget.size)
        self._command = command
        live = settings if isinstance(settings, ServeSettings) else None
        inputs = FLEET + live.fleet if live and live.fleet else inputs
        self._inputs = f"{WITH_BASELINE}{recording.digest[:16]} {inputs}" if recording else inputs
        self.recorder = Recorder(ledger, policy, self._binding(), resume, _writer(settings))
        self.shared_reference = ReferenceServer(
            self.reference, settings, settings.reference_at == settings.candidate
        )
        self._baseline = None
        if recording:
            own = Throttle(math.inf, shares_time=live is not None)
            throttle = self.shared_reference.throttle if settings.audits_itself else own
            self._baseline = Baseline(
                recording, settings, self.candidate, self.recorder, throttle, lambda: self.waived
            )
        self._pipeline = Pipeline(self._examine, self._examined)
        self._conversations = Conversations()
        self._history = History()
        self._turns = asyncio.Semaphore(settings.reference_concurrency)
        """Checks of windows and whole audits share the limit of `--reference-concurrency`."""
        self._rng = random.SystemRandom()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        try:
            self._spawn(self._watch_reference())
            await self.candidate.identify(FIRST_TRY_SECONDS)
            await self.recorder.start()
        except BaseException:
            await self.__aexit__()
            raise
        self._spawn(self.candidate.watch())
        if self._baseline:
            self._spawn(self._baseline.watch())
        self._pipeline.start(self.settings.reference_concurrency)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await self._pipeline.stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.recorder.close()
        await self.candidate.close()
        await self.reference.close()

    async def ready(self) -> None:
        """Wait for the first, short attempt to identify both servers, and retry any that timed out."""
        await self.identified.wait()
        for server in (self.candidate, self.reference):
            if server.problem and server.problem.reason.endswith("_timeout"):
                await server.identify()

    async def baseline_checked(self) -> None:
        if self._baseline:
            await self._baseline.tried()

    def open(self, api: str | None, record: Record) -> Sample:
        """Begin an audit in the current run. The caller must `enqueue` or `end` the sample."""
        run = self.recorder.run
        run.open_audits[record.id] = record.time
        return Sample(api, record, run, self.candidate.engine, self.settings.keep_content)

    @property
    def waived(self) -> tuple[str, ...]:
        return self.policy.waived(self._build(), time.time())

    def use_policy(self, policy: Policy) -> None:
        """A changed policy starts a new run. Audits that have begun finish under the old policy."""
        self.policy = _usable(policy)
        self._bind()

    def enqueue(self, sample: Sample) -> None:
        if sample.http.status == 200 and not (sample.http.unjudgeable or sample.http.client_left):
            self.step_down.answered(sample.record)
        sample.queued = True
        self._pipeline.put(sample)

    async def judge_window(self, sample: Sample, part: Sample) -> WindowAdvice:
        """Judge `part`, a copy of the sample with the start of its stream."""
        window_checks = sample.window_checks = part.window_checks = sample.window_checks or WindowChecks()
        record, why = part.record, None
        record.cost, part.is_window, part.http.client_left = window_checks.cost, True, True
        try:
            async with self._turns:
                await self._audit_start(part, await read_reply(part, self._history))
        except Exception as error:
            why = error
        close_record(record, why)
        given = advice_on_window(record, part.run.policy)
        window_checks.convicted = record if given == "convict" else window_checks.convicted
        return given

    def end(self, sample: Sample, why: Exception | None = None) -> None:
        record = sample.record
        close_record(record, why, sample.hold_rule)
        sample.request, sample.payloads = b"", []
        sample.ended.set()
        # A replayed request that shutdown interrupted is not stored, so a resumed replay sends it again.
        if not (record.item and record.reason == Reason.SHUTDOWN):
            self.file(sample.run, record, sample.recorded)

    def file(self, run: Run, record: Record, recorded: asyncio.Event) -> None:
        """Pass a finished audit's record to the recorder, which stores it and counts it in the verdict."""
        run.open_audits.pop(record.id, None)
        record.by_itself = self.shared_reference.is_candidate
        record.oldest_open = next(iter(run.open_audits.values()), None)
        record.outran = record.outran_in_replica = run.open_before(record.time) if record.findings else 0
        if record.traits.reply_tokens is not None:
            run.durations.append(time.time() - record.time)
        self.step_down.ended(record, time.time())
        # Under load, clean records are written in batches. A write for each would be 1/5 of an audit's cost.
        busy = self._pipeline.waiting and isinstance(self.settings, ServeSettings)
        self.recorder.add(run, record, recorded, at_once=not (busy and record.outcome == "clean"))

    async def finish(self, seconds: float) -> None:
        """Wait for the queued audits, for at most `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._pipeline.emptied()

    @property
    def queue(self) -> dict[str, float]:
        return {
            "waiting": self._pipeline.waiting,
            "bytes": self.budget.used,
            "admitted_share": self.admitted_share,
        }

    @property
    def admitted_share(self) -> float:
        """The share of live sampled requests that is audited. A replay waits for the throttle instead."""
        return self.shared_reference.throttle.admitted_share(self._pipeline.waiting, time.monotonic())

    def verdict(
        self,
        why_no_pass: str | None = None,
        why_undecided: str | None = None,
        unread: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """The current verdict. The arguments are the fields of `Situation` that only the caller knows."""
        situation = Situation(
            time.time(),
            self._build(),
            why_undecided,
            why_no_pass,
            unread=unread,
            has_baseline=self._baseline is not None,
        )
        stated = live_verdict(self.recorder, situation, self.candidate, self.reference, self.step_down)
        return stated | {"queue": self.queue}

    def _bind(self) -> None:
        self.recorder.bind(self._binding(), self.policy)

    def _candidate_changed(self) -> None:
        self.step_down = StepDown()
        self._bind()

    def _build(self) -> tuple[str, ...]:
        engine = self.candidate.engine
        names = (engine.identity.in_full, str(engine.identity), engine.identity.version) if engine else ()
        return self.settings.run, *names

    async def _examine(self, sample: Sample) -> None:
        if window_checks := sample.window_checks:
            sample.record.cost = window_checks.cost
            if window_checks.convicted and sample.http.client_left:
                sample.record = window_checks.convicted
                sample.record.conversation, sample.record.earlier_steps = self._conversations.note(
                    parse_object(sample.request) or {}
                )
        if not sample.record.findings:
            async with self._turns, self._parse_limiter.reserve(sum(map(len, sample.payloads))):
                await self._audit(sample)
        # Check the build again: if the candidate was just replaced, the findings may be the new build's.
        if sample.record.findings:
            await self.candidate.identify(FIRST_TRY_SECONDS)

    def _examined(self, sample: Sample, why: Exception | None) -> None:
        self.shared_reference.throttle.audited(sample.record.cost.tokens)
        sample.record.build_changed = sample.run is not self.recorder.run and not same_build(
            sample.run.binding.candidate, self._binding().candidate
        )
        self.end(sample, why)

    async def _audit(self, sample: Sample) -> None:
        try:
            reply = await read_reply(sample, self._history)
        except Refusal as refusal:
            raise await settle_refusal(sample, refusal.status, self.shared_reference) from None
        if not reply.request.lacks_history:
            step = self._conversations.note(reply.request.sent)
            sample.record.conversation, sample.record.earlier_steps = step
        if reply.whole:
            await Examination(sample, reply, self.shared_reference, self._conversations, self._rng).run()
            return
        # The part of a reply that a client got before it left can convict, but is no evidence for a pass.
        with suppress(Unauditable, *[AuditError] * (not sample.http.cut_by_proxy)):
            await self._audit_start(sample, reply)
        if not sample.record.findings:
            raise sample.http.why_unfinished

    async def _audit_start(self, sample: Sample, reply: ReadReply) -> None:
        """Audit the start of an unfinished stream.

        This falls back to the text alone, since some engines give token ids only at a stream's end.
        """
        examination = partial(
            Examination, sample, reply, self.shared_reference, self._conversations, self._rng
        )
        try:
            await examination().run()
        except (Unauditable, AuditError) as why:
            if sample.record.choices or sample.record.evidence == _TEXT or reference_is_gone([why]):
                raise
            sample.record.evidence = _TEXT
            await examination().run()

    async def _watch_reference(self) -> None:
        await self.reference.identify(FIRST_TRY_SECONDS)
        self.identified.set()
        await self.reference.watch()

    def _binding(self) -> Binding:
        candidate, reference = (
            server.engine.identity.in_full if server.engine else None
            for server in (self.candidate, self.reference)
        )
        urls = self.settings.candidate, self.settings.reference
        return Binding(
            self._command, self.settings.run, self.policy.hash, *urls, candidate, reference, self._inputs
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))


def _writer(settings: AuditSettings) -> Writer:
    if isinstance(settings, ServeSettings):
        replica, place = settings.replica_name, f"{socket.gethostname()} {settings.admin}"
        urls = (settings.candidate, settings.reference) if settings.fleet else None
        return Writer(f"{fingerprint(replica.encode())} {fingerprint(place.encode())}", replica, urls)
    shard = settings.shard if isinstance(settings, ReplaySettings) else None
    return Writer(f"shard {shard.number}" if shard else "")


def _require_usable(settings: AuditSettings) -> None:
    if settings.reference == SELF and settings.model_map:
        raise ConfigError("--reference self takes no --model-map. Give the server's URL as the reference.")
    if settings.reference == SELF and isinstance(settings, ServeSettings) and settings.fails_over:
        raise ConfigError(
            "--on-fail reference and --on-violation reference need a second server, and not self"
        )


def _usable(policy: Policy) -> Policy:
    if policy.action("divergence") != "off":
        raise ConfigError(
            "the divergence check needs 20 logprobs from each side, so it works only in compare"
        )
    return policy
