"""Stores each finished audit's record in the ledger, then counts it in its run's verdict and logs it.

Storing comes first, so that what was reported survives a crash. But a ledger that fails holds nothing up:
its records are reported all the same, and wait in a bounded backlog until it works again.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import structlog

from driftgate.core.config import ConfigError
from driftgate.core.evidence import CONTROL, Binding, Reason, Record
from driftgate.core.policy import Policy
from driftgate.core.verdict import Situation, statement
from driftgate.runs.ledger import Ledger, LedgerError, OtherBuild
from driftgate.runs.run import MAX_BACKLOG, Run

RETRY_SECONDS = 1
POLL_SECONDS = 0.5
"""How often the ledger is asked what other proxies have added."""
SILENCE_SECONDS = 10
"""After this long without a sync, other proxies may have stored violations unseen, so no run passes."""
START_SECONDS = 1
"""How long `settle` waits for a sync. At start-up, a longer history goes on loading while traffic flows."""
_HEADLINES = {"mean_kl": ("kl", "mean"), "mean_drift": ("drift", "mean"), "max_gap": ("agreement", "max_gap")}

log = structlog.get_logger()


class Writer(NamedTuple):
    """Identifies the process that adds records to a run, which other processes may share."""

    process: str = ""
    """The process's name within the run. Processes of one replica have the same first word.

    A restarted process keeps its name, so it overwrites its old row of open audits, and other processes do
    not wait for the audits that it lost.
    """
    replica: str | None = None
    urls: tuple[str, str] | None = None
    """The URLs of the process's candidate and reference, if it is in a fleet."""


class Recorder:
    def __init__(
        self, ledger: Ledger, policy: Policy, binding: Binding, resume: bool, writer: Writer | None = None
    ) -> None:
        self._own = writer or Writer()
        self.ledger = ledger
        self.run = Run(binding, policy, resume)
        self.problem: str | None = None
        self.lost = 0
        self.on_record: Callable[[Record], None] = lambda record: None
        """Called with each of this process's records, once it is counted."""
        self._resume = resume
        self._latest_binding = binding
        self._runs_to_sync: dict[Run, None] = {}
        self._wake = asyncio.Event()
        self._synced = asyncio.Event()
        self._closing = False
        self._writer: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Open the run. Raises `ConfigError` if the ledger can never work, but not for a passing outage."""
        try:
            await self.run.open(self.ledger)
        except LedgerError as error:
            if not error.transient:
                raise ConfigError(f"the ledger cannot be opened: {error}") from error
        self._writer = asyncio.create_task(self._write())
        await self.settle()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._writer:
            await self._writer
        if self.unsaved:
            log.error("records lost", count=self.unsaved, detail=self.problem)
        await asyncio.to_thread(self.ledger.close)

    @property
    def unsaved(self) -> int:
        return sum(len(run.backlog) for run in {self.run, *self._runs_to_sync})

    def bind(self, binding: Binding, policy: Policy) -> None:
        """Take note of the servers' identities and the policy. If either has changed, start a new run."""
        self._latest_binding = binding
        if merged := self.run.binding.merged(binding, any_reference=self.run.tripped):
            self.run.binding = merged
        else:
            self.run = Run(binding, policy, self._resume)
        self._request_sync(self.run)

    def add(self, run: Run, record: Record, recorded: asyncio.Event, at_once: bool = True) -> None:
        """Queue a record to be stored. `recorded` is set once the verdict counts it.

        Unless `at_once`, the record waits to share the next write, for `POLL_SECONDS` at most.
        """
        record.traits.replica, record.urls = self._own.replica, self._own.urls
        run.pending.append((record, recorded))
        self._runs_to_sync[run] = None
        if at_once:
            self._wake.set()

    async def start_afresh(self, revision: str | None = None) -> None:
        """Start a successor to the current run. Other proxies move to it, and a restart resumes it."""
        old = self.run
        self.run = Run(self._latest_binding, old.policy, False, old.replaces or old, revision or old.revision)
        await self.settle()

    async def settle(self) -> None:
        """Wait, briefly, until the run has been synced with the ledger."""
        asked = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while self.run.synced_at < asked:
                    self._synced.clear()
                    self._request_sync(self.run)
                    await self._synced.wait()
                    if self.problem:
                        return

    async def items_done(self) -> Counter[str | None]:
        """How often each logged request has been audited in this run."""
        while not self.run.loaded:
            if self.problem:
                raise ConfigError(f"the run cannot be resumed: {self.problem}")
            await self.settle()
        assert self.run.id is not None
        return await asyncio.to_thread(Counter, (record.item for record in self.ledger.records(self.run.id)))

    def verdict(self, situation: Situation) -> dict[str, Any]:
        run = self.run
        if run.resume and not run.loaded and self.problem is None:
            situation = replace(
                situation, why_undecided="The run's history is still loading from the ledger."
            )
        elif run.resume and not run.loaded:
            situation = replace(
                situation, why_no_pass="Part of the run's history cannot be read from the ledger."
            )
        elif self.problem or time.monotonic() - run.synced_at > SILENCE_SECONDS:
            why_no_pass = "The ledger does not answer, so what other proxies have found is not known."
            situation = replace(situation, why_no_pass=why_no_pass)
        situation = replace(situation, tripped=run.tripped)
        ledger = {"problem": self.problem, "unsaved": self.unsaved, "lost": self.lost}
        about = {"id": run.id, "revision": run.revision, **asdict(run.binding)}
        return statement(run.tally, situation) | {"run": about, "ledger": ledger}

    def _request_sync(self, run: Run) -> None:
        self._runs_to_sync[run] = None
        self._wake.set()

    async def _write(self) -> None:
        while True:
            self._wake.clear()
            last = self._closing
            for run in [*(each for each in self._runs_to_sync if each is not self.run), self.run]:
                await self._sync(run)
                if run.pending or run.backlog or (run.needs_storing and (run.stored or run is self.run)):
                    self._runs_to_sync[run] = None
                else:
                    self._runs_to_sync.pop(run, None)
            await self._follow_successor()
            self._synced.set()
            if last:
                return
            if self.problem or not any(run.backlog or run.needs_storing for run in self._runs_to_sync):
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_SECONDS if self.problem else POLL_SECONDS):
                        await self._wake.wait()

    async def _sync(self, run: Run) -> None:
        """Store and report the run's pending records."""
        pending, run.pending = run.pending, []
        records = [record for record, _ in pending]
        try:
            await run.sync(self.ledger, records, self._own.process)
        except Exception as error:
            if self.problem is None:
                log.error("ledger unavailable", detail=str(error))
            self.problem = str(error)
            self.lost += max(0, len(run.backlog) + len(records) - MAX_BACKLOG)
            run.backlog.extend(replace(record, content=None) for record in records)
            run.count_unstored(records)
        else:
            if self.problem is not None:
                log.info("ledger available again")
            self.problem = None
        for record, recorded in pending:
            log_audit(record, run.id)
            self.on_record(record)
            recorded.set()
        with suppress(LedgerError, OtherBuild):  # a checkpoint only speeds loading up
            await run.checkpoint(self.ledger)

    async def _follow_successor(self) -> None:
        """Move to the run that another proxy has started in this one's place."""
        run = self.run
        if run.stored and run.stored.successor and not self.problem:
            with suppress(LedgerError, OtherBuild):
                stored = await asyncio.to_thread(self.ledger.run, run.stored.successor)
                if self.run is run:
                    self.run = Run(
                        self._latest_binding, run.policy, True, revision=stored.revision, stored=stored
                    )
                    self._request_sync(self.run)
                    log.info("run", id=stored.id, ledger=self.ledger.name)


def headline_measures(record: Record) -> dict[str, float]:
    """The worst choice's value of each headline measure that was taken."""
    taken = {
        label: [choice.measures[check][name] for choice in record.choices if check in choice.measures]
        for label, (check, name) in _HEADLINES.items()
    }
    return {label: float(f"{max(values):.3g}") for label, values in taken.items() if values}


def log_audit(record: Record, run_id: str | None) -> None:
    """Write an audit's log event. It holds numbers and driftgate's own words, never a client's text."""
    first = record.findings[0] if record.findings else None
    fields = {
        "outcome": record.outcome,
        "message": "; ".join(finding.message for finding in record.findings[:4]) or None,
        "reason": record.reason,
        "detail": record.detail,
        **{name: getattr(first, name, None) for name in ("check", "position", "value", "limit")},
        "control": CONTROL in record.traits.drawn or None,
        "withheld": record.withheld or None,
        "prompt_tokens": record.traits.prompt_tokens,
        "reply_tokens": record.traits.reply_tokens,
        "checked_tokens": sum(choice.checked for choice in record.choices) or None,
        **headline_measures(record),
        "source": record.source,
        "traceparent": record.traceparent,
        "request_id": record.request_id,
        "reply_id": record.reply_id,
        "id": record.id,
        "run": run_id,
    }
    routine = record.outcome in ("clean", "skipped") and record.reason != Reason.MODEL_UNMAPPED
    emit = log.info if routine else log.warning
    emit("audit", **{name: value for name, value in fields.items() if value is not None})
