"""Running the logs' requests through the candidate and the auditor."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from driftgate.audit import Auditor
from driftgate.evidence import Record, Unauditable
from driftgate.replay.generate import generate
from driftgate.replay.inputs import Inputs, Item
from driftgate.settings import ReplaySettings
from driftgate.wire.jsontext import dump

GIVE_UP_AFTER = 100
"""Audits in a row that fail for want of a server. The rest of the log would only do the same."""


@dataclass(slots=True)
class ReplayProgress:
    share: float | None = None
    """How far through the logs the latest finished request was."""
    outcomes: dict[str, int] = field(default_factory=dict)


class Replay:
    def __init__(self, auditor: Auditor, settings: ReplaySettings, inputs: Inputs) -> None:
        self.stopped: str | None = None
        """Why it ended before the logs did."""
        self._auditor = auditor
        self._settings = settings
        self._inputs = inputs
        self._generating = asyncio.Semaphore(settings.concurrency)
        # A log can wait, unlike a client, so requests are held back instead of being shed.
        self._unrecorded = asyncio.Semaphore(2 * settings.concurrency + settings.reference_concurrency)
        self._load = 0
        self._failures_in_a_row = 0

    async def run(self, report: Callable[[ReplayProgress], None] = lambda progress: None) -> dict[str, Any]:
        """Replay the logs in order, and return the verdict."""
        await self._auditor.identified.wait()
        if self._auditor.candidate.engine is None:
            await self._auditor.candidate.identify()
        items = iter(self._inputs)
        tasks: set[asyncio.Task[None]] = set()
        try:
            while await self._unrecorded.acquire() and not self.stopped:
                if (item := await asyncio.to_thread(next, items, None)) is None:
                    break
                await self._generating.acquire()
                tasks.add(task := asyncio.create_task(self._replay(item, report)))
                task.add_done_callback(tasks.discard)
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._auditor.verdict() | {"input": self._inputs.account() | {"stopped": self.stopped}}

    async def _replay(self, item: Item, report: Callable[[ReplayProgress], None]) -> None:
        auditor, body = self._auditor, self._body(item)
        sample = auditor.open(item.request.endpoint, len(body), self._load)
        sample.record.source = item.source
        self._load += 1
        try:
            await generate(auditor.candidate.connection, sample, body, self._settings.candidate_timeout)
        except Exception as error:
            sample.abandon(error)
        finally:
            sample.abandon(Unauditable("shutdown"))
            self._load -= 1
            self._generating.release()
        await sample.recorded.wait()
        self._note(sample.record)
        self._unrecorded.release()
        report(ReplayProgress(item.progress, sample.run.tally.outcomes))

    def _body(self, item: Item) -> bytes:
        """Some logs name no model. The candidate's first then stands in."""
        body, engine = item.request.body, self._auditor.candidate.engine
        if not body.get("model") and engine and (model := engine.served_model(None)):
            body = body | {"model": model}
        return dump(body)

    def _note(self, record: Record) -> None:
        failed = record.outcome == "error" or record.reason == "engine_unknown"
        self._failures_in_a_row = self._failures_in_a_row + 1 if failed else 0
        if self._failures_in_a_row >= GIVE_UP_AFTER:
            self.stopped = f"{GIVE_UP_AFTER} audits in a row could not finish: {record.detail}"
