"""This process's copy of a run, synced with the ledger, which other proxies may be writing too."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import structlog

from driftgate.core.evidence import Binding, Record
from driftgate.core.policy import Policy
from driftgate.core.verdict import Fold, Situation, Tally, statement
from driftgate.runs.ledger import Ledger, OtherBuild, RunGone, StoredRun, history
from driftgate.runs.ledger.open_audits import SILENCE_SECONDS, OpenAudits

MAX_BACKLOG = 10_000
CHECKPOINT_RECORDS = 4000
_APPEND_BATCH = 500
_SLOW_SECONDS = 1
_MAX_DURATIONS = 1000

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class Run:
    binding: Binding
    policy: Policy
    resume: bool
    replaces: "Run | None" = None
    """The run that this one succeeds. It is cleared once the ledger has opened this one."""
    revision: str | None = None
    stored: StoredRun | None = None
    """None until the ledger has found or created the run."""
    since: float = field(default_factory=time.time)
    """When this process began or resumed the run."""
    fold: Fold = field(init=False)
    loaded: bool = False
    """Whether the fold includes what the ledger held."""
    has_unstored: bool = False
    """Whether the fold includes records that are not in the ledger yet."""
    synced_at: float = 0
    """When the fold last caught up with the ledger, by the monotonic clock."""
    pending: list[tuple[Record, asyncio.Event]] = field(default_factory=list)
    """Records that await the next sync, each with the event to set once it is counted."""
    backlog: deque[Record] = field(default_factory=lambda: deque(maxlen=MAX_BACKLOG))
    """Records that were logged and counted, but that the ledger failed to store."""
    open_audits: OrderedDict[str, float] = field(default_factory=OrderedDict)
    """The arrival time of each unfinished audit of this process, by record id, oldest first."""
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_DURATIONS))
    """Seconds from arrival to the end of the audit, for this process's latest readable replies."""
    _stored_open: OpenAudits | None = None
    _stored_open_at: float = 0
    """The open audits as last written to the ledger, and when, by the monotonic clock."""
    _checkpointed: int = 0
    _was_tripped: bool = False

    def __post_init__(self) -> None:
        self.fold = Fold(self.policy)

    @property
    def tally(self) -> Tally:
        return self.fold.tally

    @property
    def id(self) -> str | None:
        return self.stored.id if self.stored else None

    @property
    def tripped(self) -> bool:
        """Whether blocking checks have failed the run. The stored flag is known before the history loads."""
        in_ledger = self.stored is not None and self.stored.tripped is not None
        return self.fold.tally.enforced.failed or self._was_tripped or in_ledger

    @property
    def needs_storing(self) -> bool:
        """Whether the ledger lacks the run, its latest binding, or its tripped breaker."""
        stored = self.stored
        return stored is None or self.binding != stored.binding or (self.tripped and stored.tripped is None)

    def open_before(self, moment: float) -> int:
        """How many of the open audits are of requests that arrived before `moment`."""
        return sum(1 for _ in takewhile(lambda arrival: arrival < moment, self.open_audits.values()))

    async def open(self, ledger: Ledger) -> StoredRun:
        if self.stored is None:
            if self.replaces:
                parts = self.replaces.id, self.binding, self.policy, self.revision
                opened = await asyncio.to_thread(ledger.start_successor, *parts)
            else:
                opened = await asyncio.to_thread(ledger.open_run, self.binding, self.policy, self.resume)
            self.stored, self.replaces, self.revision = opened, None, opened.revision
            # A server may have been identified meanwhile. If it is not the run's build, `sync` detects that.
            self.binding = opened.binding.merged(self.binding, self.tripped) or self.binding
            log.info("run", id=opened.id, ledger=ledger.name)
        return self.stored

    async def sync(self, ledger: Ledger, records: Sequence[Record], process: str = "") -> None:
        """Store the backlog and `records`, then fold the ledger's new records.

        `process` names this process among the processes that share the run.
        """
        while True:
            try:
                return await self._sync(ledger, records, process)
            except OtherBuild as error:
                # Keep the breaker tripped if the ledger lost this run, but not if the build changed.
                self._was_tripped = isinstance(error, RunGone) and self.tripped
                self.stored, self.loaded, self.resume, self.fold = None, False, True, Fold(self.policy)
                self._checkpointed = 0

    async def _sync(self, ledger: Ledger, records: Sequence[Record], process: str) -> None:
        first = not self.loaded
        stored = await self.open(ledger)
        if first:
            await self._load(ledger, stored.id)
            self.count_unstored(self.backlog)
        waiting = [*self.backlog, *records]
        only_ours = False
        still_open = OpenAudits.of(
            process, [*(each.time for each, _ in self.pending), *self.open_audits.values()]
        )
        if waiting or first or self.needs_storing or self._should_store_open(still_open):
            mine = replace(stored, binding=self.binding, tripped=time.time() if self.tripped else None)
            added = 0
            for start in range(0, len(waiting) or 1, _APPEND_BATCH):
                stored, new = await asyncio.to_thread(
                    ledger.append, mine, waiting[start : start + _APPEND_BATCH], still_open
                )
                added += new
            only_ours = not (self.has_unstored or first) and stored.size - self.fold.size == added == len(
                records
            )
            self.backlog.clear()
            self._stored_open, self._stored_open_at = still_open, time.monotonic()
        else:
            stored = await asyncio.to_thread(ledger.run, stored.id)
        if (merged := stored.binding.merged(self.binding, self.tripped or bool(stored.tripped))) is None:
            raise OtherBuild
        self.stored, self.binding = stored, merged
        await self._catch_up(ledger, stored, records if only_ours else ())
        self.synced_at = time.monotonic()

    def _should_store_open(self, still_open: OpenAudits) -> bool:
        """Whether to write to the ledger only to publish open audits. That is done only once one is slow."""
        since = time.monotonic() - self._stored_open_at
        slow = bool(still_open.total) and time.time() - still_open.arrivals[0] > _SLOW_SECONDS
        return slow and since > (SILENCE_SECONDS / 3 if still_open == self._stored_open else _SLOW_SECONDS)

    async def _catch_up(self, ledger: Ledger, stored: StoredRun, new_records: Sequence[Record]) -> None:
        """Fold the records that the ledger has gained. A caller that has them all passes `new_records`."""
        for record in new_records:
            self._add(record)
        while not self.has_unstored and self.fold.size < stored.size:
            page = (await asyncio.to_thread(ledger.page, stored.id, self.fold.size))[
                : stored.size - self.fold.size
            ]
            if not page or page[-1][0] != self.fold.size + len(page):  # pruned while this proxy was away
                break
            for _, record in page:
                self._add(record)
        if self.has_unstored or self.fold.size != stored.size:
            await self._load(ledger, stored.id)

    async def _load(self, ledger: Ledger, run_id: str) -> None:
        self._was_tripped = self.tripped
        self.fold = await asyncio.to_thread(history.load, ledger, run_id, self.policy)
        self.loaded, self.has_unstored = True, False

    async def checkpoint(self, ledger: Ledger) -> None:
        if self.id and not self.has_unstored and self.fold.size >= self._checkpointed + CHECKPOINT_RECORDS:
            self._checkpointed = self.fold.size
            await asyncio.to_thread(history.save, ledger, self.id, self.fold, CHECKPOINT_RECORDS)

    def count_unstored(self, records: Sequence[Record]) -> None:
        """Count records that the ledger failed to store. Once it has them, the fold is rebuilt from it."""
        for record in records:
            self.has_unstored = True
            self._add(record)

    def _add(self, record: Record) -> None:
        failed = self.tally.fail.failed
        self.fold.add(record)
        if self.tally.fail.failed and not failed:
            reason = statement(self.tally, Situation(record.time))["reasons"][0]
            log.error("verdict", verdict="fail", **reason, run=self.id)
