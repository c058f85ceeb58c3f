"""Feeds the logs' requests to the candidate and the auditor, at the chosen pace and concurrency."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from driftgate.audit import Auditor, Sample
from driftgate.audit.collecting.collector import Collector
from driftgate.core.apis.conversations import Conversations
from driftgate.core.config import ConfigError
from driftgate.core.evidence import Progress, Record, Traits, fingerprint
from driftgate.core.verdict.coverage import unread_holds_back
from driftgate.core.wire.jsontext import dump
from driftgate.engines.tasks import cancel_all
from driftgate.offline.logs import Entry, Inputs
from driftgate.offline.replay.generate import send
from driftgate.offline.replay.shards import WHOLE, finish, reopen, wait_for_other_shards
from driftgate.runs.conclusion import GIVE_UP_AFTER
from driftgate.settings import ReplaySettings

PACED_CONCURRENCY = 256
"""The concurrency under --speed, unless --concurrency is given. It is high, so that the log's timing sets
the load."""


class Pacer:
    """Keeps the gaps between the logged arrivals, divided by the speed."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._first: tuple[float, float] | None = None

    def delay(self, entry: Entry, now: float) -> float:
        arrival = entry.request.arrival
        if arrival is None and self._first is None:
            raise ConfigError(f"--speed needs arrival times, and {entry.source} has none")
        if arrival is None:
            return 0
        logged_start, start = self._first = self._first or (arrival, now)
        return max(0.0, start + (arrival - logged_start) / self._speed - now)


class Replay:
    def __init__(self, auditor: Auditor, settings: ReplaySettings, inputs: Inputs) -> None:
        self._auditor = auditor
        self._settings = settings
        self._inputs = inputs
        self._pacer = Pacer(settings.speed) if settings.speed else None
        unbounded = self._pacer and "concurrency" not in settings.model_fields_set
        concurrency = PACED_CONCURRENCY if unbounded else settings.concurrency
        self._generating = asyncio.Semaphore(concurrency)
        # A log can wait, unlike a client, so requests are held back instead of being shed.
        self._unrecorded = asyncio.Semaphore(2 * concurrency + settings.reference_concurrency)
        self._tasks: set[asyncio.Task[None]] = set()
        self._conversations = Conversations()
        self._answered: dict[str, asyncio.Event] = {}
        """For each conversation in flight, an event that is set once its latest step is answered."""
        self._load = 0
        self._failures_in_a_row = 0
        self._gave_up = False
        self._resumed = 0
        self._stopped: str | None = None

    async def run(self, report: Callable[[Progress], None]) -> dict[str, Any]:
        """Replay the logs in order, and return the verdict."""
        await self._auditor.ready()
        await self._auditor.baseline_checked()
        try:
            done = await self._auditor.recorder.items_done() if self._settings.resume else Counter()
            done = Counter({item: count for item, count in done.items() if self._in_shard(item)})
            if self._settings.resume:
                await reopen(self._auditor.recorder, self._settings.shard or WHOLE)
            await self._feed(done, report)
            await asyncio.gather(*self._tasks)
            await self._auditor.baseline_checked()  # the first reply may have shown another build
        finally:
            await cancel_all(*self._tasks)
        account = self._inputs.account() | {"resumed": self._resumed, "stopped": self._stopped}
        why_no_pass = f"The replay gave up: {self._stopped}" if self._gave_up else self._inputs.why_no_pass
        if done.total() > self._resumed:
            why_no_pass = (
                "Most of the resumed run's requests are not in these logs. Replay them without --resume."
            )
        # The ledger does not store unreadable log records. If they rule out a pass, leave the run marked as
        # unfinished, so that a verdict made later from the ledger is not a pass either.
        if why_no_pass is None and not self._held_back_by_unread():
            if shard := self._settings.shard:
                why_no_pass = await wait_for_other_shards(
                    self._auditor.recorder, shard, self._settings.shard_wait
                )
            else:
                await finish(self._auditor.recorder, WHOLE)
        return self._auditor.verdict(why_no_pass, unread=self._inputs.unread) | {"input": account}

    def _held_back_by_unread(self) -> bool:
        """Whether unreadable log records would prevent a pass even if every other request were checked."""
        return unread_holds_back(self._auditor.policy.verdict, self._inputs.requests, self._inputs.unread)

    async def _feed(self, done: Counter[str | None], report: Callable[[Progress], None]) -> None:
        entries = iter(self._inputs)
        while (entry := await asyncio.to_thread(next, entries, None)) is not None:
            # --resume matches requests by content and count, not by position, so it works on a grown log.
            item = fingerprint(dump([entry.request.endpoint, entry.request.body, self._settings.model]))
            if not self._in_shard(item):
                continue
            if done[item]:
                done[item] -= 1
                self._resumed += 1
                continue
            if self._pacer:
                await asyncio.sleep(self._pacer.delay(entry, time.monotonic()))
            await self._unrecorded.acquire()
            await self._generating.acquire()
            if await self._should_stop():
                return
            self._tasks.add(task := asyncio.create_task(self._replay(entry, item, report)))
            task.add_done_callback(self._tasks.discard)

    def _in_shard(self, item: str | None) -> bool:
        shard = self._settings.shard
        return shard is None or (item is not None and shard.holds(item))

    async def _should_stop(self) -> bool:
        if self._settings.until_decided and self._decided():
            await asyncio.gather(*self._tasks)  # the audits in flight may take a pass back
            if self._decided():
                self._stopped = "the verdict was decided"
        return self._stopped is not None

    def _decided(self) -> bool:
        tally = self._auditor.recorder.run.tally
        if not (tally.fail.failed or tally.proves_budget()):
            return False
        verdict = self._auditor.verdict(self._inputs.why_no_pass, unread=self._inputs.unread)
        return bool(verdict["verdict"] != "undecided")

    async def _replay(self, entry: Entry, item: str, report: Callable[[Progress], None]) -> None:
        async with self._in_turn(entry):
            sample, collector = await self._generate(entry, item)
        await sample.ended.wait()
        collector.release()
        await sample.recorded.wait()
        self._count_failure(sample.record)
        self._unrecorded.release()
        report(Progress(entry.progress, sample.run.tally.outcomes))

    @asynccontextmanager
    async def _in_turn(self, entry: Entry) -> AsyncIterator[None]:
        """Wait for the conversation's previous step, as the client did, so that the prefix is cached."""
        conversation, answered = self._conversations.note(entry.request.body).conversation, asyncio.Event()
        before, self._answered[conversation] = self._answered.get(conversation), answered
        try:
            if before:
                await before.wait()
            yield
        finally:
            answered.set()
            if self._answered.get(conversation) is answered:
                del self._answered[conversation]

    async def _generate(self, entry: Entry, item: str) -> tuple[Sample, Collector]:
        body = self._body(entry)
        record = Record(
            traits=Traits(entry.request.endpoint, len(body), self._load), source=entry.source, item=item
        )
        self._load += 1
        try:
            return await send(self._auditor, record, body)
        finally:
            self._load -= 1
            self._generating.release()

    def _body(self, entry: Entry) -> bytes:
        """If neither --model nor the log names a model, ask for the candidate's first."""
        body, engine = entry.request.body, self._auditor.candidate.engine
        model = self._settings.model or body.get("model") or (engine and engine.dialect.served_model(None))
        return dump(body | {"model": model} if model else body)

    def _count_failure(self, record: Record) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if record.could_not_finish else 0
        if self._failures_in_a_row >= GIVE_UP_AFTER:
            self._gave_up = True
            self._stopped = f"{GIVE_UP_AFTER} audits in a row could not finish: {record.detail}"
