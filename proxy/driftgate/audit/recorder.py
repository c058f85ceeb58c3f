"""Where records go: into the ledger, then the log, then their run's tally.

Storing comes first, so that what was reported survives a crash. But a ledger that fails holds nothing up:
its records are reported all the same, and wait in a bounded backlog until it works again.
"""

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import structlog

from driftgate.audit.events import log_audit
from driftgate.config import ConfigError
from driftgate.evidence import Binding, Record
from driftgate.ledger import Ledger, LedgerError, StoredRun
from driftgate.policy import Policy
from driftgate.verdict import Situation, Tally, statement

MAX_BACKLOG = 10_000
RETRY_SECONDS = 2
START_SECONDS = 1
"""How long starting waits for a resumed run's history. A longer one goes on loading behind the traffic."""

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class Run:
    binding: Binding
    tally: Tally
    resume: bool
    stored: StoredRun | None = None
    """None until the ledger has found or created the run."""
    loaded: bool = False
    """Whether the tally includes what the ledger held."""
    fresh: list[tuple[Record, asyncio.Event]] = field(default_factory=list)
    backlog: deque[Record] = field(default_factory=lambda: deque(maxlen=MAX_BACKLOG))
    """Reported, but not yet stored."""

    @property
    def tripped(self) -> bool:
        """Whether checks that may block have failed the run.

        The ledger knows before the history has loaded.
        """
        return self.tally.enforced.failed or (self.stored is not None and self.stored.tripped is not None)


class Recorder:
    def __init__(self, ledger: Ledger, policy: Policy, binding: Binding, resume: bool) -> None:
        self.run = Run(binding, Tally(policy), resume)
        self.problem: str | None = None
        self.lost = 0
        self._ledger = ledger
        self._policy = policy
        self._resume = resume
        self._known = binding
        self._unsettled: dict[Run, None] = {}
        self._wake = asyncio.Event()
        self._settled = asyncio.Event()
        self._closing = False
        self._writer: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Open the run. A ledger that can never work is the operator's error; a full or locked one is not."""
        try:
            await self._open(self.run)
        except LedgerError as error:
            if not error.passing:
                raise ConfigError(f"the ledger cannot be opened: {error}") from error
        self._writer = asyncio.create_task(self._write())
        await self._settle_soon()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._writer:
            await self._writer
        if unsaved := sum(len(run.backlog) for run in self._unsettled):
            log.error("records lost", count=unsaved, detail=self.problem)
        await asyncio.to_thread(self._ledger.close)

    def bind(self, binding: Binding) -> None:
        """Take note of the servers' identities. Another build means another run."""
        self._known = binding
        if merged := self.run.binding.merged(binding, any_reference=self.run.tripped):
            self.run.binding = merged
        else:
            self.run = Run(binding, Tally(self._policy), self._resume)
        self._touch(self.run)

    def add(self, run: Run, record: Record, recorded: asyncio.Event) -> None:
        run.fresh.append((record, recorded))
        self._touch(run)

    async def start_afresh(self) -> None:
        """Leave the run as it is, and begin a new one that a restart will resume."""
        self.run = Run(self._known, Tally(self._policy), resume=False)
        await self._settle_soon()

    async def items_done(self) -> Counter[str | None]:
        """How often each logged request has been audited in this run."""
        while not self.run.loaded:
            if self.problem:
                raise ConfigError(f"the run cannot be resumed: {self.problem}")
            await self._settle_soon()
        assert self.run.stored is not None
        return await asyncio.to_thread(
            Counter, (record.item for record in self._ledger.records(self.run.stored.id))
        )

    def verdict(self, situation: Situation) -> dict[str, Any]:
        run = self.run
        if run.resume and not run.loaded and self.problem is None:
            situation = replace(situation, unsure="The run's history is still loading from the ledger.")
        elif (run.resume and not run.loaded) or (run.tripped and not run.tally.fail.failed):
            situation = replace(situation, doubt="Part of the run's history cannot be read from the ledger.")
        ledger = {"problem": self.problem, "unsaved": len(run.backlog), "lost": self.lost}
        about = {"id": run.stored.id if run.stored else None, **asdict(run.binding)}
        return statement(run.tally, situation) | {"run": about, "ledger": ledger}

    async def _settle_soon(self) -> None:
        self._touch(self.run)
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while not self.run.loaded and self.problem is None:
                    self._settled.clear()
                    await self._settled.wait()

    def _touch(self, run: Run) -> None:
        self._unsettled[run] = None
        self._wake.set()

    async def _write(self) -> None:
        while True:
            self._wake.clear()
            last = self._closing
            for run in list(self._unsettled):
                del self._unsettled[run]
                if not await self._settle(run):
                    self._unsettled[run] = None
            self._settled.set()
            if last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), RETRY_SECONDS if self._unsettled else None)

    async def _settle(self, run: Run) -> bool:
        """Store and report the run's fresh records. Says whether the ledger took them."""
        fresh, run.fresh = run.fresh, []
        records = [record for record, _ in fresh]
        try:
            await self._store(run, records)
        except Exception as error:
            if self.problem is None:
                log.error("ledger unavailable", detail=str(error))
            self.problem = str(error)
            self.lost += max(0, len(run.backlog) + len(records) - MAX_BACKLOG)
            run.backlog.extend(replace(record, content=None) for record in records)
        else:
            if self.problem is not None:
                log.info("ledger available again")
            self.problem = None
        run_id = run.stored.id if run.stored else None
        for record, recorded in fresh:
            log_audit(record, run_id)
            failed = run.tally.fail.failed
            run.tally.add(record)
            if run.tally.fail.failed and not failed:
                reason = statement(run.tally, Situation(record.time))["reasons"][0]
                log.error("verdict", verdict="fail", **reason, run=run_id)
            recorded.set()
        if run.tripped and run.stored and run.stored.tripped is None:
            run.stored = replace(run.stored, tripped=time.time())
            self._touch(run)
        return self.problem is None

    async def _store(self, run: Run, records: list[Record]) -> None:
        stored = await self._open(run)
        if not run.loaded:
            run.tally = await asyncio.to_thread(self._fold, stored.id, list(run.backlog))
            run.loaded = True
        await asyncio.to_thread(
            self._ledger.append, replace(stored, binding=run.binding), [*run.backlog, *records]
        )
        run.backlog.clear()

    async def _open(self, run: Run) -> StoredRun:
        if run.stored is None:
            run.stored = await asyncio.to_thread(self._ledger.open_run, run.binding, self._policy, run.resume)
            run.binding = run.stored.binding
            log.info("run", id=run.stored.id, ledger=str(self._ledger.path))
            if run is self.run:
                self.bind(self._known)  # a server may have answered meanwhile, or not be the stored one
        return run.stored

    def _fold(self, run_id: str, backlog: list[Record]) -> Tally:
        tally = Tally(self._policy)
        for records in (self._ledger.records(run_id), backlog):
            for record in records:
                tally.add(record)
        return tally
